"""`rlx-jax tune`: the calls of a user's function, or of a benchmark."""

import argparse
import sys

from rlx_jax.bench.tuning import tune_targets
from rlx_jax.policy import measurements


def run(options: argparse.Namespace) -> int:
    for report in tune_targets(options.targets, dtype=options.dtype, small=options.small):
        print(report)
    if not measurements.is_saved():
        print(f"The results could not be kept in {measurements.path()}", file=sys.stderr)
        return 1
    print(f"Results are kept in {measurements.path()}")
    return 0
