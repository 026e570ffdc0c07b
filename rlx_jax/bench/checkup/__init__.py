"""`rlx-jax checkup`: all that we want to know of a device, within a fixed time.

This process never opens the device, since a TPU serves only one. Its workers do.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlx_jax.bench.checkup import tasks
from rlx_jax.bench.checkup.workers import Outcome, Task, Worker, run_all
from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.specs import SPECS
from rlx_jax.bench.steps import STEPS

Checkup = dict[str, Any]
"""The "device", a list of outcomes for each of `PHASES`, and the "goals"."""

PHASES = {"conformance": 0.4, "steps": 0.55, "speed": 0.8, "tuning": 0.95}
"""No task of a phase starts after this fraction of the time. What one leaves goes to the next."""
_ATTENTION = "dot_product_attention"
_FIRST = _ATTENTION, "rms_norm", "layer_norm", "linear_cross_entropy"
_MOST_WORKERS = 6


def check_up(
    ops: Sequence[str], *, minutes: float, small: bool, report: Callable[[Checkup, Outcome], None]
) -> Checkup:
    """Runs the phases in turn. `report` gets everything so far after each task, to save it."""
    start, seconds, workers = time.monotonic(), 60 * minutes, [Worker()]
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [worker.close() for worker in workers])
        device = workers[0].run(Task("survey", tasks.survey, (ops,)), start + max(seconds, 60))
        if device["status"] != "ok":
            raise UsageError(f"JAX could not open the device: {device.get('error', 'no answer')}")
        # Conformance is nearly all compilation, which several processes can do for one GPU at once.
        spare = min((os.cpu_count() or 1) // 2, _MOST_WORKERS) * (device["platform"] == "cuda")
        workers += [Worker() for _ in range(spare - 1)]
        found: Checkup = {"device": device, **{phase: [] for phase in PHASES}, "goals": []}
        for phase, share in PHASES.items():

            def record(outcome: Outcome, phase: str = phase) -> None:
                found[phase].append(outcome)
                found["goals"] = list(_goals(found))
                report(found, outcome)

            plan = _plan(phase, found, small, with_steps=not ops)
            run_all(plan, workers, start + share * seconds, start + seconds, record)
            while len(workers) > 1:  # Timing needs the device to itself.
                workers.pop().close()
    return found


def _plan(phase: str, found: Checkup, small: bool, *, with_steps: bool) -> list[Task]:
    """Returns a phase's tasks, with those that matter most first."""
    natives = found["device"]["natives"]
    ops = sorted(natives, key=lambda op: _FIRST.index(op) if op in _FIRST else len(_FIRST))
    if phase == "conformance":
        calls = [(op, name, case) for op in ops for name in natives[op] for case in SPECS[op].cases]
        # Every native has its hardest case before any has a second.
        calls.sort(key=lambda call: (call[2] != "ragged", call[0] != _ATTENTION))
        return [Task(", ".join(call), tasks.conform, call) for call in calls]
    if phase == "steps":
        return [Task(name, tasks.time_step, (name, small)) for name in STEPS if with_steps]
    wrong = {o["name"].split(",")[0] for o in found["conformance"] if o["status"] == "failed"}
    if phase == "tuning":  # A kernel that has failed must not become anyone's default.
        return [Task(op, tasks.tune, (op, small)) for op in ops if natives[op] and op not in wrong]
    sizes = [(op, op, {}) for op in ops if natives[op] or op == _ATTENTION]
    sizes[1:1] = [(f"{_ATTENTION}, masked", _ATTENTION, {"masked": True})] * (_ATTENTION in ops)
    return [Task(name, tasks.time_op, (op, small, options)) for name, op, options in sizes]


def _goals(found: Checkup) -> Iterator[dict[str, Any]]:
    """Yields each of the goals that were set for an H100, as far as it has been measured."""

    def goal(name: str, value: float, least: float = 0, most: float = 0) -> dict[str, Any]:
        is_met = value >= least if least else value <= most
        return {"name": name, "value": value, "goal": least or most, "met": is_met}

    for outcome in (o for o in found["speed"] if o["status"] == "ok"):
        training = {name: v["forward_backward"] for name, v in outcome["variants"].items()}
        if outcome["op"] in ("rms_norm", "layer_norm") and "native" in training:
            share = training["native"]["bandwidth_share"]
            yield goal(f"{outcome['name']}: share of copy bandwidth", share, least=0.9)
        if {"mosaic_gpu", "stock cudnn"} <= training.keys():
            ratio = training["mosaic_gpu"]["speedup"] / training["stock cudnn"]["speedup"]
            yield goal(f"{outcome['name']}: share of cuDNN's speed", ratio, least=0.8)
    for outcome in (o for o in found["steps"] if (o["name"], o["status"]) == ("Llama", "ok")):
        yield goal("Llama step: speed", outcome["speedup"], least=1.3)
        if (sizes := outcome["temporary_bytes"])["stock"]:
            yield goal("Llama step: temporaries", sizes["ours"] / sizes["stock"], most=0.4)
