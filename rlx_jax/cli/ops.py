"""`rlx-jax ops`: the kernel × backend table."""

import argparse

from rlx_jax.cli import output
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.primitives.factory import KERNELS


def run(options: argparse.Namespace) -> int:
    rows = [
        [kind, "yes", *("yes" if backend in kernel.natives else "-" for backend in BACKENDS)]
        for kind, kernel in sorted(KERNELS.items())
    ]
    title = "Kernels, forward and backward"
    output.console().print(output.table(title, ["kernel", "common", *BACKENDS], rows))
    return 0
