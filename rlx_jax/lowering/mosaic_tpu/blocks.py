"""Launching TPU kernels over blocks that fit in VMEM."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import call_with_optionals
from rlx_jax.policy.configs import grid

LANES = 128
SUBLANES = 16  # Of a 16-bit tile, and so a multiple of float32's 8.

_BLOCK_BYTES = 2**20  # In float32. Long enough for a copy to reach the memory's bandwidth.
ROW_CONFIGS = grid(block_bytes=(2**19, 2**21))
"""For the natives that size their blocks with `block_rows`."""
_BLOCKS_IN_VMEM = 12  # Three arrays, each buffered twice, and as much again for temporaries.
_DEFAULT_VMEM_BYTES = 16 * 2**20


@dataclasses.dataclass(frozen=True)
class Blocked:
    """An array, or the type of an output, and the block of it that each grid step sees."""

    array: Any
    block: tuple[int | None, ...]
    index: Callable[..., tuple[Any, ...]]


def _padded_bytes(*shape: int) -> int:
    return 4 * math.prod(shape[:-1]) * pl.cdiv(shape[-1], LANES) * LANES


def block_rows(launch: Launch, rows: int, width: int) -> int:
    """How many rows of `[rows, width]` make a block."""
    fitting = (
        launch.config.size("block_bytes", _BLOCK_BYTES) // _padded_bytes(SUBLANES, width) * SUBLANES
    )
    return min(rows, max(fitting, SUBLANES))


def too_wide(launch: Launch, width: int) -> str | None:
    """Why the smallest block of rows of this width does not fit, if it does not."""
    needed, capacity = _BLOCKS_IN_VMEM * _padded_bytes(SUBLANES, width), launch.target.scratch_bytes
    if needed > 0.8 * capacity:
        return f"rows of {width:,} need {needed >> 20} MiB of VMEM, out of {capacity >> 20} MiB"
    return None


def costly_dtype(x: Any) -> str | None:
    if x.dtype == jnp.float16:
        return "a TPU kernel cannot load float16, and converting costs two more passes"
    return None


def costly_size(what: str, size: int, tile: int) -> str | None:
    """XLA lays an array out to avoid padding, so it copies one that a kernel needs padded."""
    return (
        f"{what} of {size}, no multiple of {tile}, can cost layout copies" if size % tile else None
    )


def dot_precision(launch: Launch, x: Any) -> lax.Precision:
    """Mosaic has one pass of bfloat16, or all of float32. Only the second is exact for float16."""
    is_fast = launch.precision in (None, "default", "bfloat16") and x.dtype != jnp.float16
    return lax.Precision.DEFAULT if is_fast or x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST


def load(ref: Any) -> Array | None:
    return None if ref is None else ref[...].astype(jnp.float32)


def add_column_sums(total_ref: Any, values: Array, block: Array, rows: int) -> None:
    """Adds in the `block`-th block of an array of `rows` rows. Rows past the end hold garbage."""

    @pl.when(block == 0)
    def start() -> None:
        total_ref[...] = jnp.zeros(total_ref.shape, total_ref.dtype)

    height = values.shape[0]
    if rows % height:
        inside = lax.broadcasted_iota(jnp.int32, values.shape, 0) < rows - block * height
        values = jnp.where(inside, values, 0.0)
    total_ref[...] += values.sum(0, keepdims=True)


def launch_kernel(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    grid: tuple[int | Array, ...],
    scratch: Sequence[Any] = (),
    accumulates: bool = False,
    scalars: Any = None,
    flops: int = 0,
    temporary_bytes: int = 0,
    in_place: int = 0,
) -> Any:
    """Runs `kernel(*input_refs, *output_refs, *scratch_refs)` on pytrees of `Blocked`.

    The steps of the grid must be independent, except along the last axis if the kernel
    `accumulates`. Mosaic cannot load float16, so such arrays cross into and out of the kernel as
    float32.

    `scalars` is a pytree of int32 vectors to keep in SMEM. Its references are the kernel's first
    argument, and every index function's last. Of the first `in_place` outputs, the blocks that no
    step visits are those of the first inputs.
    """
    small, scalar_tree = jax.tree.flatten(scalars)
    leading = [] if scalars is None else [scalars]

    def index_of(item: Blocked) -> Callable[..., tuple[Any, ...]]:
        if scalars is None:
            return item.index
        return lambda *args: item.index(
            *args[: len(grid)], scalar_tree.unflatten(args[len(grid) :])
        )

    def loadable(item: Blocked) -> Any:
        return jnp.float32 if item.array.dtype == jnp.float16 else item.array.dtype

    def specs(items: Sequence[Any]) -> list[pl.BlockSpec]:
        return [pl.BlockSpec(item.block, index_of(item)) for item in jax.tree.leaves(items)]

    leaves = jax.tree.leaves([inputs, outputs])
    largest = max(_padded_bytes(*(size or 1 for size in item.block)) for item in leaves)
    vmem = max(_BLOCKS_IN_VMEM * largest + temporary_bytes, _DEFAULT_VMEM_BYTES)
    vmem = min(vmem, launch.target.scratch_bytes)
    traffic = sum(item.array.size * item.array.dtype.itemsize for item in leaves)
    semantics: Any = ("parallel",) * (len(grid) - accumulates) + ("arbitrary",) * accumulates
    results = call_with_optionals(
        launch,
        kernel,
        [*leading, *jax.tree.map(lambda item: item.array.astype(loadable(item)), inputs)],
        jax.tree.map(lambda item: jax.ShapeDtypeStruct(item.array.shape, loadable(item)), outputs),
        name=name,
        input_output_aliases={len(small) + index: index for index in range(in_place)},
        grid_spec=pltpu.PrefetchScalarGridSpec(
            len(small), grid, specs(inputs), specs(outputs), scratch
        ),
        cost_estimate=pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=traffic),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=vmem),
    )
    return jax.tree.map(
        lambda result, item: result.astype(item.array.dtype), results, list(outputs)
    )
