"""Descriptions of the devices that kernels are chosen and sized for."""

import contextlib
import dataclasses
import os
import re
from typing import Any

import jax

KIB, MIB = 2**10, 2**20


@dataclasses.dataclass(frozen=True)
class Target:
    """A device, present or not. Figures that are not known are 0."""

    platform: str
    """JAX's lowering platform: "cpu", "cuda", "tpu", or another that has no natives."""
    device_kind: str
    cores: int = 0
    """The number of CPU cores, or of a GPU's multiprocessors."""
    compute_capability: int = 0
    """An NVIDIA GPU's compute capability, where 90 stands for 9.0."""
    scratch_bytes: int = 0
    """The size of one GPU program's shared memory, or of one TPU core's VMEM."""
    absent: bool = False
    """Whether a program is being built for it on a machine that lacks it."""


def _cpu() -> Target:
    affinity = getattr(os, "sched_getaffinity", None)
    return Target("cpu", "CPU", len(affinity(0)) if affinity else os.cpu_count() or 1)


NAMED_TARGETS = {
    "cpu": _cpu(),
    "t4": Target("cuda", "Tesla T4", 40, 75, 64 * KIB),
    "l4": Target("cuda", "NVIDIA L4", 58, 89, 99 * KIB),
    "a100": Target("cuda", "NVIDIA A100-SXM4-40GB", 108, 80, 163 * KIB),
    "h100": Target("cuda", "NVIDIA H100 80GB HBM3", 132, 90, 227 * KIB),
    "b200": Target("cuda", "NVIDIA B200", 148, 100, 227 * KIB),
    "v5e": Target("tpu", "TPU v5 lite", 1, scratch_bytes=128 * MIB),
    "v6e": Target("tpu", "TPU v6 lite", 1, scratch_bytes=128 * MIB),
}

_VMEM_MIB = {
    "TPU v4": 16,
    "TPU v4 lite": 16,
    "TPU v5 lite": 128,
    "TPU v5e": 128,
    "TPU v5": 64,
    "TPU v5p": 64,
    "TPU v6 lite": 128,
    "TPU v6e": 128,
    "TPU7": 64,
    "TPU7x": 64,
}
_LEAST_SHARED_MEMORY = 99 * KIB  # No GPU of compute capability 8.0 or later has less.


def named_target(name: str) -> Target:
    """Returns the target that `explain` and `rlx-jax compile` know by `name`."""
    if name.lower() not in NAMED_TARGETS:
        raise ValueError(f"The device must be one of {tuple(NAMED_TARGETS)}, but got {name!r}.")
    return NAMED_TARGETS[name.lower()]


def platform_of(device: Any) -> str:
    """Returns the lowering platform of a `jax.Device`, which calls both CUDA and ROCm "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def describe(platform: str, device: Any) -> Target:
    """Returns the target for a `jax.Device` or `AbstractDevice`; None stands for an unknown one."""
    if platform == "cpu":
        return NAMED_TARGETS["cpu"]
    if device is None:
        return Target(platform, f"an unknown {platform} device")
    kind = device.device_kind
    if platform == "tpu":
        return Target(platform, kind, 1, scratch_bytes=_VMEM_MIB.get(kind, 0) * MIB)
    if platform != "cuda":
        return Target(platform, kind)
    # An abstract device has only its name, so the named targets fill in what it cannot report.
    words = re.split(r"\W+", kind.lower())
    known = next((NAMED_TARGETS[word] for word in words if word in NAMED_TARGETS), None)
    known = known or Target(platform, kind, scratch_bytes=_LEAST_SHARED_MEMORY)
    capability = getattr(device, "compute_capability", None)
    return Target(
        platform,
        kind,
        getattr(device, "core_count", None) or known.cores,
        round(10 * float(capability)) if capability else known.compute_capability,
        getattr(device, "shared_memory_per_block_optin", None) or known.scratch_bytes,
    )


def default_device() -> Any:
    """Returns the device on which JAX places new arrays."""
    chosen = getattr(jax.config, "jax_default_device", None)
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def device_target(device: Any) -> Target:
    """Returns the target for a `jax.Device` that is present."""
    return describe(platform_of(device), device)


# A user context is part of jit's cache key, so a jitted function is traced again under it.
_assumed = jax.make_user_context(None)


def expected_target() -> Target:
    """Returns where the code that is being traced will most likely run.

    That is certain only at lowering. So it may decide what is fast, but never what is correct.
    """
    return _assumed.value or device_target(default_device())


def expects_gpu() -> bool:
    """Returns whether that is a GPU of any make, whose host has to steer every dynamic loop."""
    return expected_target().platform in ("cuda", "rocm")


def tracing_for(target: Target) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which code is traced as if the default device were `target`."""
    return _assumed(None if target == device_target(default_device()) else target)
