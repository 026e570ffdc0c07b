"""The calls that `rlx-jax tune` tunes: those of a benchmark, or of a function in a user's file."""

import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import rlx_jax as rlx
from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.workload import PASSES, Function, training_dtype
from rlx_jax.passes.report import Report
from rlx_jax.policy.targets import default_device, device_target

Call = tuple[Function, Sequence[object]]


def tune_targets(targets: Sequence[str], *, dtype: str | None, small: bool) -> Iterator[Report]:
    """Tunes each target, a benchmark's name or `FILE.py:FUNCTION`, and yields `tune`'s reports."""
    for target in targets:  # A mistake in the last one should not wait for the others' timings.
        if target not in BENCHMARKS and not Path(target.rpartition(":")[0]).is_file():
            raise UsageError(
                f"{target!r} is neither FILE.py:FUNCTION, with a file that exists, nor one of: "
                f"{', '.join(sorted(BENCHMARKS))}"
            )
    for target in targets:
        is_op = target in BENCHMARKS
        for f, args in _benchmark_calls(target, dtype, small) if is_op else [_load_call(target)]:
            with rlx.dispatch("prefer_native"):
                report = rlx.tune(f, *args)
            yield report


def _benchmark_calls(op: str, dtype: str | None, small: bool) -> Iterator[Call]:
    benchmark, device = BENCHMARKS[op], device_target(default_device())
    size = benchmark.sizes.choose(device.platform, small=small)
    workload = benchmark.build(dtype or training_dtype(device), **size)
    for make in PASSES.values():
        yield make(workload.ours), workload.draw()


def _load_call(target: str) -> Call:
    file, _, name = target.rpartition(":")
    sys.path.insert(0, str(Path(file).resolve().parent))  # It may import as a script would.
    make = runpy.run_path(file).get(name)
    call = make() if callable(make) else None
    if not isinstance(call, tuple) or not call or not callable(call[0]):
        raise UsageError(f"{file} must define a function {name}() that returns (f, *args).")
    return call[0], call[1:]
