"""`y[i] = x[i] @ kernel[experts[i]]` on JAX's own megablox kernels, which have run on TPUs."""

import importlib
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.numerics import wide_index
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.policy.configs import grid

# The package's attribute of this name is a function, which hides the module.
_megablox = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")
_SIDE = 512


class _Sorted(NamedTuple):
    """The rows in the order of their experts, with those that have none at the end."""

    order: Array
    sizes: Array
    has_expert: Array
    height: int
    """The rows in a tile. Megablox needs whole tiles."""

    @classmethod
    def of(cls, experts: Array, count: int) -> "_Sorted":
        experts = wide_index(experts)
        has_expert = (experts >= 0) & (experts < count)
        groups = jnp.where(has_expert, experts, count).astype(jnp.int32)
        sizes = jnp.zeros(count, jnp.int32).at[groups].add(1, mode="drop")
        # A tile is multiplied once for each expert in it, so it is about an expert's share.
        height = min(max(1 << (len(experts) // count).bit_length() >> 1, blocks.LANES), _SIDE)
        return cls(jnp.argsort(groups), sizes, has_expert, height)

    def sort(self, matrix: Array) -> Array:
        return jnp.pad(_loadable(matrix)[self.order], [(0, -len(matrix) % self.height), (0, 0)])

    def unsort(self, matrix: Array, fill: float) -> Array:
        """Undoes `sort`. Megablox does not write the rows that have no expert."""
        return jnp.where(self.has_expert[:, None], matrix[jnp.argsort(self.order)], fill)

    def options(self, launch: Launch, *sides: int) -> dict[str, object]:
        side = launch.config.size("side", _SIDE)
        tiling = self.height, *(min(size, side) for size in sides)
        return {"tiling": tiling, "interpret": launch.interpret}


def _loadable(array: Array) -> Array:
    return array.astype(jnp.float32) if array.dtype == jnp.float16 else array


def slower_reason(launch: Launch, x: ShapeDtypeStruct, *others: object) -> str | None:
    return blocks.dtype_slower_reason(x)


def note(launch: Launch, *operands: object) -> str:
    return "it runs JAX's megablox"


def forward(launch: Launch, x: Array, kernel: Array, experts: Array) -> Array:
    rows = _Sorted.of(experts, len(kernel))
    left, right = rows.sort(x), _loadable(kernel.astype(x.dtype))
    with blocks.running_jax_kernels(launch, x):
        options = rows.options(launch, *kernel.shape[1:])
        y = _megablox.gmm(left, right, rows.sizes, left.dtype, **options)
    return rows.unsort(y, jnp.nan).astype(x.dtype)


def backward(
    launch: Launch, x: Array, kernel: Array, experts: Array, dy: Array
) -> tuple[Array, Array, None]:
    rows, (_, depth, width) = _Sorted.of(experts, len(kernel)), kernel.shape
    seed, right = rows.sort(dy), _loadable(kernel.astype(x.dtype))
    with blocks.running_jax_kernels(launch, x):
        options = rows.options(launch, width, depth)
        dx = _megablox.gmm(seed, right, rows.sizes, seed.dtype, transpose_rhs=True, **options)
        options = rows.options(launch, depth, width)
        dtype = _loadable(kernel).dtype
        dkernel = _megablox.tgmm(rows.sort(x).T, seed, rows.sizes, dtype, **options)
    return rows.unsort(dx, 0), dkernel, None


LOWERING = Lowering(
    forward, backward, slower_reason=slower_reason, note=note, configs=grid(side=(256, 1024))
)
