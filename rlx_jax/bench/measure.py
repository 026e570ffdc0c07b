"""Measuring one workload: rlx's native and common lowerings, stock JAX, and PyTorch."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rlx_jax as rlx
from rlx_jax.bench.workloads.workload import PASSES, Workload, telling, training_pass
from rlx_jax.policy.config import Policy
from rlx_jax.policy.targets import default_device
from rlx_jax.tuning.timing import Runner, race, runner, speedup

_POLICIES: dict[str, Policy] = {"native": "force_native", "common": "force_common"}


@dataclasses.dataclass(frozen=True)
class Contender:
    """One pass of one implementation, ready to run."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    temporary_bytes: int | None = None

    def run(self, calls: int) -> None:
        runner(self.call, wait=self.wait)(calls)


def compiled(f: Callable[..., Any], *args: Any) -> Contender:
    executable = jax.jit(f).lower(*args).compile()
    memory = executable.memory_analysis()
    temporary = memory.temp_size_in_bytes if memory else None
    return Contender(lambda: executable(*args), jax.block_until_ready, temporary)


def import_torch() -> Any:
    """PyTorch, or None if it is not installed."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Or its idle threads spin in XLA's turn.
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def torch_passes(workload: Workload, operands: Any, cotangent: Any) -> dict[str, Contender]:
    """Empty unless PyTorch is installed and can do the work on the same device."""
    if (torch := import_torch()) is None:
        return {}
    platform = default_device().platform
    on_gpu = platform == "gpu" and torch.cuda.is_available()
    function = workload.torch
    if function is None or (platform != "cpu" and not on_gpu):
        return {}

    def tensor(array: jax.Array) -> Any:
        values = torch.from_numpy(np.array(array, np.float32))
        return values.to("cuda" if on_gpu else "cpu", getattr(torch, array.dtype.name))

    inputs, seeds = [tensor(a).requires_grad_() for a in operands], jax.tree.map(tensor, cotangent)

    def forward() -> Any:
        with torch.no_grad():
            return function(torch, *inputs)

    def train() -> Any:
        result = function(torch, *inputs)
        return result, torch.autograd.grad(result, inputs, seeds)

    def wait(result: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    try:
        train()
    except torch.OutOfMemoryError:  # It gets only what JAX's pool leaves.
        return {}
    return {"forward": Contender(forward, wait), "forward_backward": Contender(train, wait)}


def _reference(workload: Workload, args: Any) -> list[np.ndarray]:
    """The stock function's result and gradients in float64, which a TPU leaves to its host."""
    device = jax.devices("cpu")[0] if default_device().platform == "tpu" else default_device()
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda a: jax.device_put(a, device).astype(jnp.float64), args)
        return [np.array(a) for a in jax.tree.leaves(jax.jit(training_pass(workload.stock))(*wide))]


def _error(results: Any, reference: list[np.ndarray]) -> float:
    """The worst of ‖got − want‖ / ‖want‖ over the result and the gradients."""
    leaves = (
        a.detach().double().cpu() if hasattr(a, "detach") else a for a in jax.tree.leaves(results)
    )
    errors = [
        np.linalg.norm(np.asarray(got, np.float64) - want) / (np.linalg.norm(want) or 1)
        for got, want in zip(leaves, reference, strict=True)
    ]
    return float(np.max(errors))


def copier(size: int) -> Contender:
    """Moves `size` bytes, half of them read and half written."""
    return compiled(
        lambda x: x + 1, jax.random.normal(jax.random.key(0), (size // 8,), jnp.float32)
    )


def measure(workload: Workload, seconds: float, report: Callable[[float], None]) -> dict[str, Any]:
    """Error, time, memory and bandwidth for each implementation that runs on this device."""
    args = workload.draw()
    figures: dict[str, Any] = {"size": workload.label, "default": {}, "variants": {}}
    with rlx.dispatch("prefer_native"):
        for name, make in PASSES.items():
            entry = telling(rlx.explain(make(workload.ours), *args))
            figures["default"][name] = {"path": entry.path, "reason": entry.reason}

    contenders: dict[str, dict[str, Contender]] = {}
    for variant, policy in _POLICIES.items():
        with rlx.dispatch(policy), contextlib.suppress(rlx.LegalizeError):
            backend = telling(rlx.explain(training_pass(workload.ours), *args)).backend
            contenders[variant] = {n: compiled(p(workload.ours), *args) for n, p in PASSES.items()}
            figures["variants"][variant] = {"backend": backend}
    others = {"stock": workload.stock}
    if figures["variants"].get("native") == {"backend": "cudnn"}:
        others |= workload.beside_cudnn
    for variant, function in others.items():
        contenders[variant] = {n: compiled(p(function), *args) for n, p in PASSES.items()}
    if passes := torch_passes(workload, *args):
        contenders["pytorch"] = passes

    reference = _reference(workload, args)
    for variant, passes in contenders.items():
        error = _error(passes["forward_backward"].call(), reference)
        figures["variants"].setdefault(variant, {})["error"] = error

    for index, name in enumerate(PASSES):
        least_bytes = workload.least_bytes(training=name == "forward_backward")
        runners: dict[str, Runner] = {v: passes[name].run for v, passes in contenders.items()}
        runners["copy"] = copier(least_bytes).run
        times = race(runners, seconds / 2, lambda done, index=index: report((index + done) / 2))
        for variant, passes in contenders.items():
            figures["variants"][variant][name] = {
                "seconds": float(np.median(times[variant])),
                "speedup": speedup(times["stock"], times[variant]),
                "bandwidth_share": speedup(times["copy"], times[variant]),
                "temporary_bytes": passes[name].temporary_bytes,
            }
        figures["copy_bytes_per_second"] = least_bytes / float(np.median(times["copy"]))
    return figures
