"""The parts of a checkup. Each runs in a worker, on the device."""

import contextlib
import importlib.metadata
import io
import platform
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import rlx_jax as rlx
from rlx_jax.bench.case import TOLERANCES, normal
from rlx_jax.bench.checkup.workers import Outcome
from rlx_jax.bench.comparison import measure_op
from rlx_jax.bench.measure import compile_contender
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.bench.steps import STEPS
from rlx_jax.bench.tuning import tune_targets
from rlx_jax.bench.workload import training_dtype, training_pass
from rlx_jax.ir.compat import cudnn_version
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.config import only_backend
from rlx_jax.policy.targets import Target, default_device, device_target
from rlx_jax.timing import keep_freed_memory, race, speedup

_PACKAGES = "rlx-jax jax jaxlib flax libtpu jax-cuda12-plugin jax-cuda13-plugin llvmlite torch"
_SECONDS = 1.0  # Each op or step is timed for this long.


def _target() -> Target:
    return device_target(default_device())


def survey(ops: Sequence[str]) -> Outcome:
    """Describes the device, and lists the natives that it could run."""
    target, installed = (
        _target(),
        {d.name.replace("_", "-"): d for d in importlib.metadata.distributions()},
    )
    versions = {name: installed[name].version for name in _PACKAGES.split() if name in installed}
    cudnn = {"cudnn": ".".join(map(str, version))} if (version := cudnn_version()) else {}
    here = {name: b for name, b in BACKENDS.items() if b.platform == target.platform}
    reasons = {name: backend.unsupported_reason(target) for name, backend in here.items()}
    return {
        "status": "ok",
        "platform": target.platform,
        "device": target.device_kind,
        "cores": target.cores,
        "compute_capability": target.compute_capability / 10,
        "dtype": training_dtype(target),
        "versions": {"python": platform.python_version(), **versions, **cudnn},
        "absent_backends": {name: reason for name, reason in reasons.items() if reason},
        "natives": {
            op: [name for name in spec.kernel.backends() if name in here and not reasons[name]]
            for op, spec in DIFFERENTIABLE.items()
            if op in ops or not ops
        },
    }


def conform(op: str, backend: str, case: str) -> Outcome:
    """Holds one native's result and gradients to the spec's reference in float64."""
    spec = SPECS[op]
    # Those that compile slowly have thresholds or long recurrences, which 16 bits would blur.
    dtype = "float32" if spec.compiles_slowly else training_dtype(_target())
    (ours, reference), operands = spec.functions(case), spec.cases[case].operands(dtype)
    result = jax.eval_shape(ours, *operands)
    args = operands, normal(*result.shape, dtype=result.dtype, seed=99)
    try:
        with rlx.dispatch("force_native"), only_backend(backend):  # noqa: SIM117
            with jax.default_matmul_precision("highest" if dtype == "float32" else None):
                got = jax.device_get(jax.jit(training_pass(ours))(*args))
    except rlx.LegalizeError as error:
        return {"status": "declined", "reason": str(error).splitlines()[1].strip()}
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda array: array.astype(np.float64), args)
        want = jax.device_get(jax.jit(training_pass(reference))(*wide))
    error, bound = _worst_error(got, want), (TOLERANCES | dict(spec.cases[case].tolerances))[dtype]
    if (
        error <= 2 * bound
    ):  # The tests allow that much too: once for an element, once for the array.
        return {"status": "ok", "error": error}
    return {"status": "failed", "error": f"it is off by {error:.1e} of the largest value"}


def _worst_error(got: object, want: object) -> float:
    """Returns the largest difference in any array, as a fraction of that array's largest value."""
    pairs = zip(*(map(np.float64, jax.tree.leaves(tree)) for tree in (got, want)), strict=True)
    return float(np.max([abs(a - b).max() / (abs(b).max() or 1) for a, b in pairs]))


def time_op(op: str, small: bool, options: dict[str, Any]) -> Outcome:
    """Measures an op as `compare` does. `options` are added to its size."""
    keep_freed_memory()
    figures = measure_op(op, training_dtype(_target()), _SECONDS, small=small, options=options)
    return {"status": "ok", "op": op, **figures}


def time_step(name: str, small: bool) -> Outcome:
    """Races a whole training step under the default policy against stock."""
    keep_freed_memory()
    step, target = STEPS[name], _target()
    args = step.draw(
        training_dtype(target), step.small if small or target.platform == "cpu" else None
    )
    sides = {side: compile_contender(f, *args) for side, f in step.sides.items()}
    ours, stock = (np.float64(sides[side].call()[1]) for side in ("ours", "stock"))  # pyright: ignore[reportIndexIssue]
    error = float(np.linalg.norm(ours - stock) / (np.linalg.norm(stock) or 1))
    if not error < 0.1:  # Both round every layer to 16 bits, so only a gross error shows here.
        return {"status": "failed", "error": f"its input's gradient differs by {error:.1e}"}
    times = race({side: contender.run for side, contender in sides.items()}, _SECONDS)
    return {
        "status": "ok",
        "size": list(args[1].shape),
        "error": error,
        "stock_seconds": float(np.median(times["stock"])),
        "speedup": speedup(times["stock"], times["ours"]),
        "temporary_bytes": {side: contender.temporary_bytes for side, contender in sides.items()},
        "explain": str(rlx.explain(step.sides["ours"], *args)),
    }


def tune(op: str, small: bool) -> Outcome:
    """Tunes an op's benchmark, which also stores the winners in the tuning file."""
    with contextlib.redirect_stderr(io.StringIO()) as log:
        reports = list(tune_targets([op], dtype=None, small=small))
    choices = [f"{e.role}: {e.backend} ({e.reason})" for report in reports for e in report]
    return {"status": "ok", "choices": choices, "log": log.getvalue().splitlines()}
