"""`rlx-jax ops`: the kernel × backend table, or the status of every kind."""

import argparse
from pathlib import Path

from rlx_jax.bench import claims, status
from rlx_jax.cli import output


def run(options: argparse.Namespace) -> int:
    if options.write_docs:
        written = claims.write_pages(Path())
        print("\n".join(f"Wrote {path}" for path in written) or "The docs are up to date.")
    elif options.markdown:
        print(claims.kinds_page(), end="")
    elif options.all:
        output.console().print(output.table("Kinds", *status.kinds_table()))
    else:
        title = "Kernels; yes is forward and backward"
        output.console().print(output.table(title, *status.kernels_table()))
    return 0
