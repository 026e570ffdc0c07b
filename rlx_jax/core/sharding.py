"""Runs a call on a mesh, as far as its dimension signature allows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from rlx_jax.core.call import Call
from rlx_jax.core.programs import Program
from rlx_jax.core.signature import Dims, is_parallel

Axes = tuple[str, ...]


def mesh_axes(entry: str | Axes | None) -> Axes:
    """Returns the names of the mesh axes in one entry of a `PartitionSpec`."""
    return entry if isinstance(entry, tuple) else (entry,) if entry else ()


@dataclasses.dataclass(frozen=True)
class Placement:
    """The explicit mesh axes that split each named dimension of a call."""

    mesh: AbstractMesh
    axes: dict[str, Axes]
    inputs: list[Dims]
    outputs: list[Dims]

    @classmethod
    def of(cls, call: Call, avals: Sequence[ShapedArray]) -> "Placement":
        """Returns the placement that splits each dimension as the first input that has it does."""
        inputs, outputs = call.dims()
        meshes: list[Any] = [aval.sharding.mesh for aval in avals]
        mesh = next((mesh for mesh in [*meshes, call.mesh] if not mesh.empty), meshes[0])
        axes: dict[str, Axes] = {}
        for dims, aval in zip(inputs, avals, strict=True):
            for dim, entry in zip(dims, aval.sharding.spec.partitions, strict=True):
                names = mesh_axes(entry)
                # A mesh axis can split only one dimension, so a later claim to it is dropped.
                taken = {name for used in axes.values() for name in used}
                axes.setdefault(dim, () if taken.intersection(names) else names)
        return cls(mesh, axes, inputs, outputs)

    def spec(self, dims: Dims) -> PartitionSpec:
        """Returns the `PartitionSpec` of an array with these dimensions."""
        return PartitionSpec(*(self.axes.get(dim) or None for dim in dims))

    def shard_shape(self, dims: Dims, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of one device's part of an array."""
        return tuple(size // self._parts(dim) for dim, size in zip(dims, shape, strict=True))

    def obstacle(self, device_count: int) -> str | None:
        """Returns why the devices cannot each run a kernel on their own shard, if they cannot."""
        if auto := [name for name in self.mesh.auto_axes if self.mesh.shape[name] > 1]:
            return (
                f"mesh axes {auto} are Auto, and XLA partitions only the common body "
                "(use Explicit axes or shard_map)"
            )
        if self.mesh.empty and device_count > 1:
            return (
                f"XLA shards this program over {device_count} devices, and partitions only the "
                "common body (use Explicit axes or shard_map)"
            )
        for dim, names in self.axes.items():
            if not is_parallel(dim) and self._parts(dim) > 1:
                return f"dimension {dim!r}, which the kernel needs whole, is sharded over {names}"
        return None

    def distribute(self, program: Program, device_count: int) -> Program:
        """Makes `program`, which knows nothing of meshes, a function of global arrays."""
        mesh = self.mesh
        inner: Any
        if not self.obstacle(device_count) and (mesh.explicit_axes or mesh.auto_axes):
            inner = self._on_each_shard(program)
        elif mesh.explicit_axes:
            # The devices cannot work apart, so XLA partitions the common body as it sees fit.
            specs = [self.spec(dims) for dims in self.outputs]
            inner = jax.sharding.auto_axes(program, axes=mesh.explicit_axes, out_sharding=specs)
        else:
            return program

        def on_mesh(*inputs: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(mesh):
                specs = tuple(self.spec(dims) for dims in self.inputs)
                return inner(*(jax.reshard(inputs, specs) if mesh.explicit_axes else inputs))

        return on_mesh

    def _parts(self, dim: str) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes.get(dim, ()))

    def _on_each_shard(self, program: Program) -> Program:
        def local(*shards: Array) -> list[Array]:
            # An output that lacks a split dimension, like a weight's gradient, is a sum over it.
            summed = [
                tuple(name for dim, names in self.axes.items() if dim not in dims for name in names)
                for dims in self.outputs
            ]
            pairs = zip(program(*shards), summed, strict=True)
            return [lax.psum(part, names) if names else part for part, names in pairs]

        return jax.shard_map(
            local,
            mesh=self.mesh,
            in_specs=tuple(self.spec(dims) for dims in self.inputs),
            out_specs=[self.spec(dims) for dims in self.outputs],
            axis_names={*self.mesh.explicit_axes, *self.mesh.auto_axes},
            check_vma=False,
        )


def vary_together(arrays: Sequence[Array]) -> list[Array]:
    """Makes arrays vary over the same axes of a `shard_map`. The transpose sums gradients."""
    varying = [jax.typeof(array).mat.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(sorted(union - own)), to="varying") if union - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def shard_like(array: Array, aval: ShapedArray) -> Array:
    """Gives `array` the explicit sharding of `aval`, as a cotangent must have."""
    sharding = aval.sharding
    if not sharding.mesh.explicit_axes or jax.typeof(array).sharding.spec == sharding.spec:
        return array
    return jax.reshard(array, NamedSharding(sharding.mesh, sharding.spec))


def broadcast_over_batch(array: Array, shape: tuple[int, ...], x: Array, batch_rank: int) -> Array:
    """Broadcasts `array`, with its first `batch_rank` axes sharded as those of `x` are.

    If it were broadcast to a replicated array, its gradient would be gathered before it is summed.
    """
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes or jax.sharding.get_abstract_mesh().empty:
        return jnp.broadcast_to(array, shape)
    entries = (*sharding.spec.partitions[:batch_rank], *[None] * (len(shape) - batch_rank))
    pairs = zip(array.shape, entries[len(shape) - array.ndim :], strict=True)
    own = PartitionSpec(*(None if size == 1 else entry for size, entry in pairs))
    array = jax.reshard(array, NamedSharding(sharding.mesh, own))
    whole = NamedSharding(sharding.mesh, PartitionSpec(*entries))
    return jnp.broadcast_to(array, shape, out_sharding=whole)
