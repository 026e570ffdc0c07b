"""Measuring one workload: rlx's native and common lowerings, stock JAX, and PyTorch."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

import rlx_jax as rlx
from rlx_jax.bench.workload import (
    PASSES,
    Function,
    PassName,
    Tensor,
    Workload,
    main_entry,
    training_pass,
)
from rlx_jax.policy.config import Policy
from rlx_jax.policy.targets import default_device
from rlx_jax.timing import Runner, race, runner, speedup


class Default(TypedDict):
    """The path that the default policy takes for a pass, and its reason."""

    path: str
    reason: str


class Measurement(TypedDict):
    """The figures of one workload, as `compare --json` writes them."""

    size: str
    default: dict[PassName, Default]
    variants: dict[str, dict[str, Any]]
    """Each implementation has an "error", and figures for each pass. Ours name their "backend"."""
    copy_bytes_per_second: float


@dataclasses.dataclass(frozen=True)
class Contender:
    """One pass of one implementation, ready to run."""

    call: Callable[[], object]
    wait: Callable[[object], object]
    temporary_bytes: int | None = None

    def run(self, calls: int) -> None:
        runner(self.call, wait=self.wait)(calls)


def compile_contender(f: Function, *args: object) -> Contender:
    executable = jax.jit(f).lower(*args).compile()
    memory = executable.memory_analysis()
    temporary = memory.temp_size_in_bytes if memory else None
    return Contender(lambda: executable(*args), jax.block_until_ready, temporary)


def import_torch() -> ModuleType | None:
    """Returns PyTorch, or None if it is not installed."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Or its idle threads spin in XLA's turn.
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def torch_passes(
    workload: Workload, operands: Sequence[jax.Array], cotangent: object
) -> dict[PassName, Contender]:
    """Returns PyTorch's passes, or none unless it is installed and can use the same device."""
    if (torch := import_torch()) is None:
        return {}
    platform = default_device().platform
    on_gpu = platform == "gpu" and torch.cuda.is_available()
    function = workload.torch
    if function is None or (platform != "cpu" and not on_gpu):
        return {}

    def tensor(array: jax.Array) -> Tensor:
        values = torch.from_numpy(np.array(array, np.float32))
        return values.to("cuda" if on_gpu else "cpu", getattr(torch, array.dtype.name))

    inputs, seeds = [tensor(a).requires_grad_() for a in operands], jax.tree.map(tensor, cotangent)

    def forward() -> object:
        with torch.no_grad():
            return function(torch, *inputs)

    def train() -> object:
        result = function(torch, *inputs)
        return result, torch.autograd.grad(result, inputs, seeds)

    def wait(result: object) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    try:
        train()
    except torch.OutOfMemoryError:  # It gets only what JAX's pool leaves.
        return {}
    return {"forward": Contender(forward, wait), "forward_backward": Contender(train, wait)}


def _reference(workload: Workload, args: object) -> list[np.ndarray]:
    """Returns the stock result and gradients in float64, which a TPU leaves to its host."""
    device = jax.devices("cpu")[0] if default_device().platform == "tpu" else default_device()
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda a: jax.device_put(a, device).astype(jnp.float64), args)
        return [np.array(a) for a in jax.tree.leaves(jax.jit(training_pass(workload.stock))(*wide))]


def _error(results: object, reference: list[np.ndarray]) -> float:
    """Returns the worst of ‖got − want‖ / ‖want‖ over the result and the gradients."""
    leaves = (
        a.detach().double().cpu() if hasattr(a, "detach") else a for a in jax.tree.leaves(results)
    )
    errors = [
        np.linalg.norm(np.asarray(got, np.float64) - want) / (np.linalg.norm(want) or 1)
        for got, want in zip(leaves, reference, strict=True)
    ]
    return float(np.max(errors))


def copier(size: int) -> Contender:
    """Returns a program that moves `size` bytes, half of them read and half written."""
    return compile_contender(
        lambda x: x + 1, jax.random.normal(jax.random.key(0), (size // 8,), jnp.float32)
    )


def measure(workload: Workload, seconds: float, report: Callable[[float], None]) -> Measurement:
    """Measures each implementation that runs on this device, timing them for `seconds` in all.

    `report` is told what fraction of that time has passed.
    """
    args = workload.draw()
    defaults: dict[PassName, Default] = {}
    with rlx.dispatch("prefer_native"):
        for name, make in PASSES.items():
            entry = main_entry(rlx.explain(make(workload.ours), *args))
            defaults[name] = {"path": entry.path, "reason": entry.reason}

    def compile_passes(f: Function) -> dict[PassName, Contender]:
        return {name: compile_contender(make(f), *args) for name, make in PASSES.items()}

    contenders: dict[str, dict[PassName, Contender]] = {}
    variants: dict[str, dict[str, Any]] = {}

    def add_variant(variant: str, policy: Policy) -> None:
        # An op with no native for this device raises under force_native, and has no such variant.
        with rlx.dispatch(policy), contextlib.suppress(rlx.LegalizeError):
            backend = main_entry(rlx.explain(training_pass(workload.ours), *args)).backend
            contenders[variant] = compile_passes(workload.ours)
            variants[variant] = {"backend": backend}

    add_variant("native", "force_native")
    if not variants and defaults["forward_backward"]["path"] == "native":
        add_variant("native", "prefer_native")  # Only its main part is native, as in `spd.re_eig`.
    add_variant("common", "force_common")
    contenders["stock"] = compile_passes(workload.stock)
    has_cudnn = variants.get("native") == {"backend": "cudnn"}
    for variant, function in workload.beside_cudnn.items() if has_cudnn else ():
        with rlx.dispatch("force_native"), contextlib.suppress(rlx.LegalizeError):
            contenders[variant] = compile_passes(function)
    if passes := torch_passes(workload, *args):
        contenders["pytorch"] = passes

    reference = _reference(workload, args)
    for variant, passes in contenders.items():
        error = _error(passes["forward_backward"].call(), reference)
        variants.setdefault(variant, {})["error"] = error

    copy_rate = 0.0
    for index, name in enumerate(PASSES):
        least_bytes = workload.least_bytes(training=name == "forward_backward")
        runners: dict[str, Runner] = {v: passes[name].run for v, passes in contenders.items()}
        runners["copy"] = copier(least_bytes).run
        times = race(runners, seconds / 2, lambda done, index=index: report((index + done) / 2))
        for variant, passes in contenders.items():
            variants[variant][name] = {
                "seconds": float(np.median(times[variant])),
                "speedup": speedup(times["stock"], times[variant]),
                "bandwidth_share": speedup(times["copy"], times[variant]),
                "temporary_bytes": passes[name].temporary_bytes,
            }
        copy_rate = least_bytes / float(np.median(times["copy"]))
    return {
        "size": workload.label,
        "default": defaults,
        "variants": variants,
        "copy_bytes_per_second": copy_rate,
    }
