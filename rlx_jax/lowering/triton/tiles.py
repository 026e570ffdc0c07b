"""Helpers that launch Triton kernels, and that read and write their tiles.

Kernels get whole arrays and index them with `arange`s under explicit masks, because some JAX
versions do not mask a partial block. Grids have one axis, because CUDA limits the others to 65,535.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt  # pyright: ignore[reportAttributeAccessIssue]
from jax.typing import DTypeLike

from rlx_jax.lowering.common.tile_functions import ARITHMETIC
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import ArrayOrType, Index, Ref, call_with_optionals, unravel

_Tiles = TypeVar("_Tiles")

TILE_ELEMENTS = 4096
"""The usual size of a tile, which gives 16 elements to each thread of 8 warps."""
GENERATED = ARITHMETIC | {"expm1", "sin", "cos", "rounding to float16"}
"""The steps of a chain that Triton can run."""
XLA_IS_MINIMAL = (
    "XLA's version is already one kernel at minimum traffic, and fuses with its neighbours"
)


def warps_for(tile_elements: int) -> int:
    """Returns the number of warps, up to 16, that gives each thread 16 elements of a tile."""
    # A warp is 32 threads, and 16 elements of a 16-bit array are two 16-byte accesses.
    return min(max(tile_elements // 512, 1), 16)


def launch_kernel(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[object],
    outputs: Sequence[object],
    *,
    name: str,
    programs: int,
    warps: int,
    stages: int = 1,
    in_place: int = 0,
) -> list[Any]:
    """Runs `kernel(*input_refs, *output_refs)` in each of `programs` programs.

    Each input and output is a pytree, and so may be None. `stages` is the depth to which Triton
    pipelines a loop's loads. The first `in_place` outputs start out as the first inputs.
    """
    params = plt.CompilerParams(num_warps=warps, num_stages=stages)
    options = {"grid": (programs,), "compiler_params": params}
    options["input_output_aliases"] = {index: index for index in range(in_place)}
    return call_with_optionals(launch, kernel, inputs, outputs, name=name, **options)


def fast_exp(x: Array) -> Array:
    """Returns `exp(x)` in two instructions, where `jnp.exp` would call a library routine."""
    return lax.exp2(x * math.log2(math.e))


def dot_precision(launch: Launch, x: ArrayOrType) -> lax.Precision:
    """Returns the precision for a matmul of `x`. As in XLA, float32 uses TF32 by default."""
    return lax.Precision.HIGHEST if launch.needs_all_bits(x.dtype) else lax.Precision.DEFAULT


def precision_slower_reason(launch: Launch, x: ShapeDtypeStruct) -> str | None:
    """Says why the call's matmul precision makes a kernel slow, if it does."""
    if dot_precision(launch, x) == lax.Precision.HIGHEST:
        return f"at matmul precision {launch.precision!r} it cannot use the tensor cores"
    return None


def matmul_slower_reason(
    launch: Launch, x: ShapeDtypeStruct, kernel: ShapeDtypeStruct
) -> str | None:
    """Says why `matmul` is slow for these operands, if it is."""
    # A vector load takes 16 aligned bytes, which are 8 elements of a 16-bit array.
    if kernel.shape[1] % 8 or kernel.shape[0] % 8:
        return f"a kernel of shape {kernel.shape}, no multiple of 8, cannot be read in vectors"
    return precision_slower_reason(launch, x)


def span(block: Index, size: int) -> Array:
    """Returns the indices in block number `block` of an axis that is cut into blocks of `size`."""
    return block * size + jnp.arange(size, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The elements at `[*leading, rows, columns]` of any array.

    Every access is masked along the rows and the columns: an element outside the array reads as 0,
    and is not written. The leading indices must be in bounds.
    """

    rows: Array
    columns: Array
    leading: tuple[Index, ...] = ()

    def inside(self, ref: Ref) -> Array:
        """Returns which of the tile's elements lie inside `ref`."""
        height, width = ref.shape[-2:]
        return (self.rows < height)[:, None] & (self.columns < width)[None, :]

    def load(self, ref: Ref, dtype: DTypeLike = jnp.float32) -> Array:
        return plt.load(self._at(ref), mask=self.inside(ref), other=0).astype(dtype)

    def store(self, ref: Ref, values: Array) -> None:
        plt.store(self._at(ref), values.astype(ref.dtype), mask=self.inside(ref))

    def load_for_columns(self, ref: Ref) -> Array:
        """Loads a vector that has an entry for each column, repeated for each row of the tile."""
        # Loaded in the tile's shape, the vector gets the tile's layout. If it were broadcast after
        # the load, it would be rearranged through shared memory.
        columns = jnp.broadcast_to(self.columns, (self.rows.size, self.columns.size))
        return load_line(ref, columns)

    def zero_outside(self, ref: Ref, values: Array) -> Array:
        """Returns `values` with zeros where the tile lies outside `ref`."""
        return jnp.where(self.inside(ref), values, 0.0)

    def _at(self, ref: Ref) -> Any:
        return ref.at[(*self.leading, self.rows[:, None], self.columns[None, :])]


def load_line(ref: Ref, *index: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Loads the elements at `index`. Where its last item passes the end, they read as 0."""
    return plt.load(ref.at[index], mask=index[-1] < ref.shape[-1], other=0).astype(dtype)


def store_line(ref: Ref, *index: Array, values: Array) -> None:
    """Stores `values` at `index`, except where its last item passes the end."""
    plt.store(ref.at[index], values.astype(ref.dtype), mask=index[-1] < ref.shape[-1])


def accumulate(count: int, terms: Callable[[Index], _Tiles]) -> _Tiles:
    """Returns `sum(terms(step) for step in range(count))`, where each term is a pytree of tiles.

    If `terms` returns None, this is a plain loop.
    """
    if count == 1:
        return terms(0)

    def add(step: Array, totals: _Tiles) -> _Tiles:
        return jax.tree.map(jnp.add, totals, terms(step))

    # The totals stay whole tiles, so threads need not exchange values until after the loop.
    shapes = jax.eval_shape(terms, jnp.int32(0))
    return lax.fori_loop(0, count, add, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes))


def matmul(launch: Launch, tile: Tile, x: Ref, kernel: Ref) -> Array:
    """Returns one tile of `x @ kernel`, accumulated in float32."""
    # Each pipeline stage keeps a slice of both operands in shared memory. So a slice is 128 bytes
    # deep on a GPU that has as much of that as an A100, and 64 bytes deep on the others.
    roomy = launch.target.scratch_bytes >= 160 * 2**10
    depth = (128 if roomy else 64) // max(x.dtype.itemsize, kernel.dtype.itemsize)

    def part(step: Index) -> Array:
        inner = span(step, depth)
        # Past the end of the contracted axis both slices read as 0, so they add nothing.
        left = Tile(tile.rows, inner).load(x, x.dtype)
        right = Tile(inner, tile.columns).load(kernel, x.dtype)
        return lax.dot(
            left, right, precision=dot_precision(launch, left), preferred_element_type="f4"
        )

    return accumulate(pl.cdiv(kernel.shape[0], depth), part)


def unravel_program(*sizes: int, backwards: bool = False) -> list[Array]:
    """Returns this program's position in a grid of `sizes`, whose last axis varies fastest.

    With `backwards`, the first program gets the last position.
    """
    index = pl.program_id(0)
    return unravel(math.prod(sizes) - 1 - index if backwards else index, sizes)


def image_tile(pixels: int, channels: int, elements: int) -> tuple[int, int]:
    """Returns the height and width of a tile of about `elements` for `[pixels, channels]`."""
    # A tile's sides must be powers of 2, and this is the largest that divides the channels. It
    # wastes no lanes. If it is under 64, a wider tile with a partly masked last strip is used.
    divisor = channels & -channels
    width = min(divisor if divisor >= 64 else min(pl.next_power_of_2(channels), 64), 256)
    return min(elements // width, pl.next_power_of_2(pixels)), width
