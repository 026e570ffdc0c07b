"""Helpers that launch TPU kernels over blocks that fit in VMEM, a core's on-chip memory."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from rlx_jax.ir import compat
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import ArrayOrType, Index, Ref, call_with_optionals
from rlx_jax.policy.configs import grid

# A TPU stores an array's last two axes in tiles of sublanes by lanes. A 16-bit tile has 16 sublanes
# and a float32 tile has 8, so a multiple of 16 rows suits both.
LANES = 128
SUBLANES = 16

# A block of this size, counted in float32, is long enough for a copy to reach full bandwidth.
_BLOCK_BYTES = 2**20
_FEWEST_ELEMENTS = 2**16  # A v5e reads and writes this many in about a microsecond.
ROW_CONFIGS = grid(block_bytes=(2**19, 2**21))
"""The configs of the natives that size their blocks with `block_rows`."""
# This allows for three arrays, each buffered twice, and as much again for temporaries.
_BLOCKS_IN_VMEM = 12
_DEFAULT_VMEM_BYTES = 16 * 2**20  # No kernel asks for less than this.


@dataclasses.dataclass(frozen=True)
class Blocked:
    """An array, or the type of an output, and the block of it that each grid step sees."""

    array: ArrayOrType
    block: tuple[int | None, ...]
    """The block's shape. An axis with None has size 1, and the kernel does not see it."""
    index: Callable[..., tuple[Index, ...]]
    """Maps a position in the grid to the number of the block along each axis."""


def _padded_bytes(*shape: int) -> int:
    """Returns the bytes of a float32 block whose rows are padded to whole lanes."""
    return 4 * math.prod(shape[:-1]) * pl.cdiv(shape[-1], LANES) * LANES


def block_rows(launch: Launch, rows: int, width: int) -> int:
    """Returns how many rows of a `[rows, width]` array make a block."""
    fitting = (
        launch.config.size("block_bytes", _BLOCK_BYTES) // _padded_bytes(SUBLANES, width) * SUBLANES
    )
    # A block must be whole tiles high, unless it takes all the rows.
    return min(rows, max(fitting, SUBLANES))


def width_unsupported_reason(launch: Launch, width: int) -> str | None:
    """Says why the smallest block of rows of this width does not fit in VMEM, if it does not."""
    needed, capacity = _BLOCKS_IN_VMEM * _padded_bytes(SUBLANES, width), launch.target.scratch_bytes
    if needed > 0.8 * capacity:
        return f"rows of {width:,} need {needed >> 20} MiB of VMEM, out of {capacity >> 20} MiB"
    return None


def dtype_slower_reason(x: ShapeDtypeStruct) -> str | None:
    """Says why the dtype of `x` makes a kernel slow, if it does."""
    if x.dtype == jnp.float16:
        return "a TPU kernel cannot load float16, and converting costs two more passes"
    return None


def floor_slower_reason(x: ShapeDtypeStruct) -> str | None:
    """Says why an array is too small to repay a kernel of its own, if it is."""
    if x.size < _FEWEST_ELEMENTS:
        return f"under {_FEWEST_ELEMENTS:,} elements, XLA's fusions are worth more"
    return None


def size_slower_reason(what: str, size: int, tile: int) -> str | None:
    """Says why an axis that is no multiple of `tile` makes a kernel slow, if it is none.

    XLA lays an array out to avoid padding, so it copies one that a kernel needs padded.
    """
    return (
        f"{what} of {size}, no multiple of {tile}, can cost layout copies" if size % tile else None
    )


def dot_precision(launch: Launch, x: ArrayOrType) -> lax.Precision:
    """Returns the precision for a matmul of `x`."""
    # Mosaic offers one pass in bfloat16, or full float32. Only the second is exact for float16.
    is_fast = launch.precision in (None, "default", "bfloat16") and x.dtype != jnp.float16
    return lax.Precision.DEFAULT if is_fast or x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST


@contextlib.contextmanager
def running_jax_kernels(launch: Launch, x: ArrayOrType) -> Iterator[None]:
    """Enters the settings that JAX's own kernels need, with matmuls as precise as ours."""
    precision = "highest" if dot_precision(launch, x) == lax.Precision.HIGHEST else None
    with jax.default_matmul_precision(precision), compat.without_manual_axis_checks():
        yield


def load(ref: Ref) -> Array:
    """Loads a whole block as float32."""
    return ref[...].astype(jnp.float32)


def load_optional(ref: Ref | None) -> Array | None:
    return None if ref is None else load(ref)


@dataclasses.dataclass(frozen=True)
class Halves:
    """Blocks of rows that are summed in two runs, so that a chip with two cores uses both.

    Such a sum has the grid axes `(half, step)`, and a result for each half.
    """

    rows: int
    height: int

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.rows, self.height)

    @property
    def grid(self) -> tuple[int, int]:
        return min(self.blocks, 2), pl.cdiv(self.blocks, 2)

    def block(self, half: Index, step: Index) -> Array:
        """Returns a step's block. If their number is odd, the last step has the last one again."""
        return jnp.minimum(half * self.grid[1] + step, self.blocks - 1)

    def add_column_sums(self, total_ref: Ref, values: Array, half: Array, step: Array) -> None:
        """Adds the column sums of a step's block to the total of its half."""

        @pl.when(step == 0)
        def start() -> None:
            total_ref[...] = jnp.zeros(total_ref.shape, total_ref.dtype)

        # Rows past the end of the array hold garbage, which may be NaN, or else a block again.
        if self.rows < math.prod(self.grid) * self.height:
            left = self.rows - (half * self.grid[1] + step) * self.height
            values = jnp.where(lax.broadcasted_iota(jnp.int32, values.shape, 0) < left, values, 0.0)
        total_ref[...] += values.sum(0, keepdims=True)


def launch_kernel(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[object],
    outputs: Sequence[object],
    *,
    name: str,
    grid: tuple[int | Array, ...],
    scratch: Sequence[Any] = (),
    accumulates: bool = False,
    scalars: object = None,
    flops: int = 0,
    temporary_bytes: int = 0,
    in_place: int = 0,
) -> list[Any]:
    """Runs `kernel(*input_refs, *output_refs, *scratch_refs)` on pytrees of `Blocked`.

    The steps of the grid must be independent, except along the last axis if the kernel
    `accumulates`. Mosaic cannot load float16, so such arrays cross into and out of the kernel as
    float32.

    `scalars` is a pytree of int32 vectors to keep in SMEM. Its references are the kernel's first
    argument, and every index function's last. In the first `in_place` outputs, a block that no
    step visits keeps the values of the corresponding input.

    `flops` goes into XLA's cost estimate, and `temporary_bytes` is VMEM that the kernel needs
    beyond what its blocks suggest.
    """
    small, scalar_tree = jax.tree.flatten(scalars)
    leading = [] if scalars is None else [scalars]

    def index_of(item: Blocked) -> Callable[..., tuple[Index, ...]]:
        if scalars is None:
            return item.index
        return lambda *args: item.index(
            *args[: len(grid)], scalar_tree.unflatten(args[len(grid) :])
        )

    def loadable_dtype(item: Blocked) -> DTypeLike:
        return jnp.float32 if item.array.dtype == jnp.float16 else item.array.dtype

    def specs(items: Sequence[object]) -> list[pl.BlockSpec]:
        return [pl.BlockSpec(item.block, index_of(item)) for item in jax.tree.leaves(items)]

    leaves = jax.tree.leaves([inputs, outputs])
    largest = max(_padded_bytes(*(size or 1 for size in item.block)) for item in leaves)
    vmem = max(_BLOCKS_IN_VMEM * largest + temporary_bytes, _DEFAULT_VMEM_BYTES)
    vmem = min(vmem, launch.target.scratch_bytes)
    traffic = sum(item.array.size * item.array.dtype.itemsize for item in leaves)
    # Parallel axes may be split between cores. An arbitrary axis runs in order on one core, where
    # an output block stays in VMEM for as long as its index does not change.
    semantics: Any = ("parallel",) * (len(grid) - accumulates) + ("arbitrary",) * accumulates
    results = call_with_optionals(
        launch,
        kernel,
        [*leading, *jax.tree.map(lambda item: item.array.astype(loadable_dtype(item)), inputs)],
        jax.tree.map(
            lambda item: ShapeDtypeStruct(item.array.shape, loadable_dtype(item)), outputs
        ),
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
