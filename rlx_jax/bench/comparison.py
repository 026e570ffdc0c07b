"""Measuring several ops on this device, for `rlx-jax compare`."""

import functools
from collections.abc import Callable, Sequence
from typing import TypedDict

import flax
import jax

import rlx_jax
from rlx_jax.bench.measure import Measurement, measure
from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.workload import Size, training_dtype
from rlx_jax.policy.targets import default_device, device_target
from rlx_jax.timing import keep_freed_memory

_TIMING_SECONDS = 70  # By default, all the ops together are timed for this long.


class OpFigures(Measurement):
    op: str


class Comparison(TypedDict):
    """The figures of a whole run, as `compare --json` writes them."""

    device: str
    dtype: str
    versions: dict[str, str]
    allocator_keeps_memory: bool
    ops: list[OpFigures]


def measure_op(
    name: str,
    dtype: str,
    seconds: float,
    *,
    small: bool,
    options: Size | None = None,
    report: Callable[[float], None] = lambda done: None,
    warn: Callable[[str], None] = print,
) -> Measurement:
    """Measures an op at this device's size, or at a CPU's if the device has too little memory."""
    build, sizes = (
        functools.partial(BENCHMARKS[name].build, dtype, **options or {}),
        BENCHMARKS[name].sizes,
    )
    size = sizes.choose(device_target(default_device()).platform, small=small)
    try:
        return measure(build(**size), seconds, report)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or size is not sizes.accelerator:
            raise
        warn(f"{name}: out of memory at full size, so it is made smaller")
        return measure(build(**sizes.cpu), seconds, report)


def compare_ops(
    ops: Sequence[str],
    *,
    dtype: str | None,
    seconds: float | None,
    small: bool,
    report: Callable[[str, float], None],
    warn: Callable[[str], None],
) -> Comparison:
    """Measures each op's native, common and stock code.

    Args:
        ops: Names from `BENCHMARKS`, or none for all of them.
        dtype: None stands for the dtype that the device trains in.
        seconds: The time for which each op is timed, or None for the default.
        small: Whether to use the small sizes.
        report: It is told the op under way, and what fraction of all the work is done.
        warn: It is told when an op had to be made smaller.
    """
    memory_kept = keep_freed_memory()
    target = device_target(default_device())
    dtype = dtype or training_dtype(target)
    seconds = seconds or (1 if small else _TIMING_SECONDS / len(BENCHMARKS))
    names = list(dict.fromkeys(ops or BENCHMARKS))

    def report_on(index: int, done: float) -> None:
        report(names[index], (index + done) / len(names))

    results: list[OpFigures] = []
    for index, name in enumerate(names):
        progress = functools.partial(report_on, index)
        progress(0)
        measured = measure_op(name, dtype, seconds, small=small, report=progress, warn=warn)
        results.append({"op": name, **measured})

    return {
        "device": f"CPU, {target.cores} cores" if target.platform == "cpu" else target.device_kind,
        "dtype": dtype,
        "versions": {module.__name__: module.__version__ for module in (rlx_jax, jax, flax)},
        "allocator_keeps_memory": memory_kept,
        "ops": results,
    }
