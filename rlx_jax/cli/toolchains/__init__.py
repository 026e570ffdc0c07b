"""Compiling to machine code for devices that are absent."""

import os
import re
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


class Toolchain(Protocol):
    """A module for one platform."""

    COLUMNS: dict[str, str]
    """The heading for each of the figures that `inspect` adds."""

    def open_device(self, name: str) -> Any:
        """A device that can only be compiled for."""
        ...

    def inspect(self, device: Any, lowered: jax.stages.Lowered) -> dict[str, Any]:
        """Compiles, and returns `kernels`, `temporary_bytes` and the platform's own figures."""
        ...


def stay_on_host() -> None:
    """Keeps JAX from opening a real accelerator, which would lock it or need a driver."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")


def lower_for(device: Any, f: Callable[..., Any], *types: Any) -> jax.stages.Lowered:
    """Lowers `f` for `device`. The mesh is how the device's model reaches the lowering rules."""
    mesh = Mesh([device], ("device",))
    sharding = NamedSharding(mesh, PartitionSpec())
    placed = jax.tree.map(
        lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=sharding), types
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(f).trace(*placed)
        # Mosaic GPU takes the architecture from the default device.
        with jax.default_device(device if device.platform == "gpu" else None):
            return traced.lower()


def entry_computation(compiled: jax.stages.Compiled) -> str:
    """The optimised HLO of the program's top level."""
    return (compiled.as_text() or "").partition("\nENTRY")[2]


def count_kernels(entry: str) -> int:
    """The operations of an HLO computation that do work."""
    opcodes = re.findall(r"^.*? = .*? ([a-z][a-z-]*)\(", entry, re.MULTILINE)
    return sum(
        opcode not in _FREE and not opcode.endswith(("-start", "-done")) for opcode in opcodes
    )
