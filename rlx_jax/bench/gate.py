"""Holds the default policy to stock JAX on whole training steps, compiled for absent GPUs.

Compiling shows no time. It does show what makes a step slow on a GPU: launches, bytes moved, and
waits for the host.
"""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import rlx_jax as rlx
from rlx_jax.bench.steps import STEPS
from rlx_jax.bench.toolchains import cuda, lower_for, stay_on_host
from rlx_jax.bench.workload import training_dtype
from rlx_jax.policy.targets import named_target

CARDS = ("t4", "a100", "h100")
FIGURES = {
    "launches": "launches",
    "moved_bytes": "bytes moved",
    "temporary_bytes": "temporaries",
    "host_syncs": "host syncs",
}
_MOST = 1.1
_LONG = 2048
_ON_H100 = {"moved_bytes": 1 / 3, "temporary_bytes": 1 / 4}
"""At a length of `_LONG`, a step may have at most these fractions of stock's figures."""


class StepFigures(TypedDict):
    """One step on one card, as `compile --json` writes it."""

    step: str
    size: list[int]
    device: str
    dtype: str
    stock: dict[str, int]
    ours: dict[str, int]
    failures: list[str]


def compile_steps(
    devices: Sequence[str], dtype: str | None, report: Callable[[str, float], None]
) -> list[StepFigures]:
    """Compiles every step for each card. `report` is told what is under way, and how far."""
    # Mosaic GPU compiles for only one card in a process.
    context, figures = multiprocessing.get_context("spawn"), []
    workers = min(len(devices), os.cpu_count() or 1)
    with concurrent.futures.ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        futures = [pool.submit(_compile_card, device, dtype) for device in devices]
        for index, (device, future) in enumerate(zip(devices, futures, strict=True)):
            report(f"steps for {device}", index / len(devices))
            figures += future.result()
    return figures


def _compile_card(device: str, dtype: str | None) -> list[StepFigures]:
    stay_on_host()
    devices, dtype = cuda.open_devices(device, 1), dtype or training_dtype(named_target(device))
    results: list[StepFigures] = []
    for name, step in STEPS.items():
        with rlx.dispatch("prefer_native"):
            lowered = {s: lower_for(devices, f, *step.types(dtype)) for s, f in step.sides.items()}
        sides: Any = {side: cuda.run_figures(own.compile()) for side, own in lowered.items()}
        is_long = len(step.shape) == 3 and step.shape[1] >= _LONG
        faults = failures(device, sides["stock"], sides["ours"], is_long=is_long)
        place: Any = {"step": name, "size": list(step.shape), "device": device, "dtype": dtype}
        results.append(
            StepFigures(**place, **sides, failures=[f"{name} on {device}: {f}" for f in faults])
        )
    return results


def failures(
    device: str, stock: dict[str, int], ours: dict[str, int], *, is_long: bool
) -> list[str]:
    """Returns each way in which a step of ours misses its targets."""
    limits = dict.fromkeys(("launches", "moved_bytes", "temporary_bytes"), _MOST)
    if device == "h100" and is_long:
        limits |= _ON_H100
    if device == "t4" and 2 * ours["temporary_bytes"] <= stock["temporary_bytes"]:
        del limits[
            "launches"
        ]  # A T4 has no kernel for attention, and saves memory with more tiles.
    return [f"it has {ours['host_syncs']} host syncs"] * bool(ours["host_syncs"]) + [
        f"{FIGURES[key]} are {ours[key] / stock[key]:.2f} of stock's, and may be {limit:.2f}"
        for key, limit in limits.items()
        if ours[key] > limit * stock[key]
    ]
