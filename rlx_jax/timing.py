"""Times several functions against each other, on a machine whose speed drifts."""

import ctypes
import gc
import math
import random
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

Name = TypeVar("Name")
Runner = Callable[[int], object]
"""Makes a number of calls, and waits for the last to finish."""

_LEAST_ROUNDS = 5
_LEAST_SAMPLE_SECONDS = 2e-3  # Shorter calls are repeated, to hide the cost of waiting for them.
_SLOW_SECONDS = 1.0  # Longer calls are warmed up only once.


def keep_freed_memory() -> bool:
    """Stops glibc from returning large buffers, whose page faults would outweigh the work.

    It lasts for the whole process, and must precede JAX's threads. Returns whether it worked.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    # These are the numbers of `M_TRIM_THRESHOLD`, `M_MMAP_MAX` and `M_ARENA_MAX` in glibc's
    # malloc.h.
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    settings = ((mmap_max, 0), (arena_max, 1), (trim_threshold, -1))
    return mallopt is not None and all(mallopt(*setting) for setting in settings)


def runner(
    call: Callable[..., object],
    *args: object,
    wait: Callable[[Any], object] = jax.block_until_ready,
) -> Runner:
    """Returns a `Runner` of `call(*args)`, which waits for a result with `wait`."""

    def run(calls: int) -> None:
        for _ in range(calls - 1):
            call(*args)
        wait(call(*args))

    return run


def cold_seconds(f: Callable[[], object]) -> float:
    """Returns the time of one call, with nothing in JAX's caches."""
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    f()
    return time.perf_counter() - start


def race(
    runners: Mapping[Name, Runner], seconds: float, report: Callable[[float], None] | None = None
) -> dict[Name, np.ndarray]:
    """Returns, for each runner, the seconds that one call took in each round.

    A round runs each once, in a new order, since a call pays for what the last left in the cache.
    `report` is told what fraction of the time has passed.
    """

    def timed(run: Runner, calls: int) -> float:
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls

    def warmed(run: Runner) -> float:
        first = timed(run, 1)
        return first if first > _SLOW_SECONDS else min(first, timed(run, 2))

    fastest = min(warmed(run) for run in runners.values())
    calls = min(math.ceil(_LEAST_SAMPLE_SECONDS / fastest), 100)
    samples: dict[Name, list[float]] = {name: [] for name in runners}
    order, start, rounds = random.Random(0), time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or rounds < _LEAST_ROUNDS:
        for name in order.sample(list(runners), len(runners)):
            samples[name].append(timed(runners[name], calls))
        rounds += 1
        if report:
            report(min(elapsed / seconds, 1.0))
    return {name: np.array(times) for name, times in samples.items()}


def speedup(baseline: np.ndarray, times: np.ndarray) -> float:
    """Returns the median, over rounds, of the ratio within a round."""
    return float(np.median(baseline / times))
