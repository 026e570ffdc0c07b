"""Compiling to machine code for devices that are absent."""

import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from rlx_jax.bench.workload import Function
from rlx_jax.ir.compat import mosaic_gpu_shared_memory
from rlx_jax.policy.targets import device_target, platform_of, tracing_for

FOUR_CHIPS = AbstractMesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


class Toolchain(Protocol):
    """What the module of each platform provides."""

    COLUMNS: dict[str, str]
    """This gives a heading for each of the figures that `inspect` adds."""

    def open_devices(self, name: str, count: int) -> list[Any]:
        """Returns one device or four, which can only be compiled for."""
        ...

    def inspect(self, device: Any, lowered: jax.stages.Lowered) -> dict[str, int]:
        """Compiles, and returns the `shared_figures` and the platform's own."""
        ...


def stay_on_host() -> None:
    """Keeps JAX from opening a real accelerator, which would lock it or need a driver."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")


def lower_for(devices: Sequence[Any], f: Function, *types: object) -> jax.stages.Lowered:
    """Lowers `f` for one device, or for four and types on `FOUR_CHIPS`.

    The mesh is how the devices' model reaches the lowering rules.
    """
    device, mesh = devices[0], Mesh(devices, ("device",))
    if len(devices) > 1:
        grid = np.reshape(devices, FOUR_CHIPS.axis_sizes)
        mesh = Mesh(grid, FOUR_CHIPS.axis_names, FOUR_CHIPS.axis_types)

    def place(t: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = t.sharding.spec if t.sharding else PartitionSpec()
        return jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=NamedSharding(mesh, spec))

    placed = jax.tree.map(place, types)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        with tracing_for(target := device_target(device)):
            traced = jax.jit(f).trace(*placed)
        # Mosaic GPU takes the architecture from the default device.
        is_gpu = device.platform == "gpu"
        limit = mosaic_gpu_shared_memory(target.scratch_bytes) if is_gpu else nullcontext()
        with jax.default_device(device if is_gpu else None), limit:
            return traced.lower(lowering_platforms=(platform_of(device),))


def entry_computation(compiled: jax.stages.Compiled) -> str:
    """Returns the optimised HLO of the program's top level."""
    return (compiled.as_text() or "").partition("\nENTRY")[2]


def shared_figures(compiled: jax.stages.Compiled) -> dict[str, int]:
    """Returns the figures that every platform has."""
    memory: Any = compiled.memory_analysis()
    return {
        "kernels": count_kernels(entry_computation(compiled)),
        "temporary_bytes": memory.temp_size_in_bytes,
        "all_gathers": len(re.findall(r" all-gather(?:-start)?\(", compiled.as_text() or "")),
    }


def count_kernels(entry: str) -> int:
    """Counts the operations of an HLO computation that do work."""
    opcodes = re.findall(r"^.*? = .*? ([a-z][a-z-]*)\(", entry, re.MULTILINE)
    return sum(
        opcode not in _FREE and not opcode.endswith(("-start", "-done")) for opcode in opcodes
    )
