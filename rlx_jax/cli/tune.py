"""`rlx-jax tune`: the calls of a user's function, or of a workload."""

import argparse
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rlx_jax as rlx
from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.workloads import FAMILIES, training_dtype
from rlx_jax.bench.workloads.workload import PASSES
from rlx_jax.policy import measurements
from rlx_jax.policy.targets import default_device, device_target


def run(options: argparse.Namespace) -> int:
    for target in options.targets:
        if target not in FAMILIES and not Path(target.rpartition(":")[0]).is_file():
            raise UsageError(
                f"{target!r} is neither FILE.py:FUNCTION, with a file that exists, nor one of: "
                f"{', '.join(sorted(FAMILIES))}"
            )
    for target in options.targets:
        calls = _workload(target, options) if target in FAMILIES else [_from_file(target)]
        for f, *args in calls:
            with rlx.dispatch("prefer_native"):
                print(rlx.tune(f, *args))
    if not measurements.is_saved():
        print(f"The results could not be kept in {measurements.path()}", file=sys.stderr)
        return 1
    print(f"Results are kept in {measurements.path()}")
    return 0


def _workload(op: str, options: argparse.Namespace) -> Iterator[tuple[Any, ...]]:
    family, device = FAMILIES[op], device_target(default_device())
    size = family.size(device.platform, small=options.small)
    workload = family.build(options.dtype or training_dtype(device), **size)
    for make in PASSES.values():
        yield make(workload.ours), *workload.draw()


def _from_file(target: str) -> tuple[Any, ...]:
    file, _, name = target.rpartition(":")
    sys.path.insert(0, str(Path(file).resolve().parent))  # As when it is run as a script.
    make = runpy.run_path(file).get(name)
    call = make() if callable(make) else None
    if not isinstance(call, tuple) or not call or not callable(call[0]):
        raise UsageError(f"{file} must define a function {name}() that returns (f, *args).")
    return call
