"""Launching Triton kernels, and reading and writing their tiles.

Kernels get whole arrays and index them with `arange`s under explicit masks: some JAX versions do
not mask a partial block. Grids have one axis, because CUDA limits the others to 65,535.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt  # pyright: ignore[reportAttributeAccessIssue]

from rlx_jax.lowering.common.tile_functions import ARITHMETIC
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import call_with_optionals, unravel

TILE_ELEMENTS = 4096
GENERATED = ARITHMETIC | {"expm1", "sin", "cos", "rounding to float16"}
"""The steps of a chain that Triton can run."""
XLA_IS_MINIMAL = (
    "XLA's version is already one kernel at minimum traffic, and fuses with its neighbours"
)


def warps_for(tile_elements: int) -> int:
    """16 elements a thread: two 16-byte accesses of a 16-bit array."""
    return min(max(tile_elements // 512, 1), 16)


def launch_kernel(
    launch: Launch,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    programs: int,
    warps: int,
    stages: int = 1,
    in_place: int = 0,
) -> Any:
    """Runs `kernel(*input_refs, *output_refs)`. Both sequences hold pytrees, so None may stay.

    The first `in_place` outputs start out as the first inputs.
    """
    params = plt.CompilerParams(num_warps=warps, num_stages=stages)
    options = {"grid": (programs,), "compiler_params": params}
    options["input_output_aliases"] = {index: index for index in range(in_place)}
    return call_with_optionals(launch, kernel, inputs, outputs, name=name, **options)


def fast_exp(x: Array) -> Array:
    """Two instructions, where `exp` is a library routine."""
    return lax.exp2(x * math.log2(math.e))


def dot_precision(launch: Launch, x: Any) -> lax.Precision:
    """As in XLA, float32 products use TF32 unless more is asked for."""
    is_fast = launch.precision in (None, "default", "bfloat16", "high", "tensorfloat32")
    return lax.Precision.DEFAULT if is_fast or x.dtype != jnp.float32 else lax.Precision.HIGHEST


def costly_precision(launch: Launch, x: Any) -> str | None:
    if dot_precision(launch, x) == lax.Precision.HIGHEST:
        return f"at matmul precision {launch.precision!r} it cannot use the tensor cores"
    return None


def costly_product(launch: Launch, x: Any, kernel: Any) -> str | None:
    if kernel.shape[1] % 8 or kernel.shape[0] % 8:
        return f"a kernel of shape {kernel.shape}, no multiple of 8, cannot be read in vectors"
    return costly_precision(launch, x)


def span(block: Any, size: int) -> Array:
    """The indices of the `block`-th run of `size`."""
    return block * size + jnp.arange(size, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The elements at `[*leading, rows, columns]`. Those outside an array read as 0."""

    rows: Array
    columns: Array
    leading: tuple[Array, ...] = ()

    def inside(self, ref: Any) -> Array:
        height, width = ref.shape[-2:]
        return (self.rows < height)[:, None] & (self.columns < width)[None, :]

    def load(self, ref: Any, dtype: Any = jnp.float32) -> Array:
        return plt.load(self._at(ref), mask=self.inside(ref), other=0).astype(dtype)

    def store(self, ref: Any, values: Array) -> None:
        plt.store(self._at(ref), values.astype(ref.dtype), mask=self.inside(ref))

    def load_for_columns(self, ref: Any) -> Array:
        """A vector, repeated for each row.

        Loaded in the tile's shape it gets the tile's layout. Broadcast, it would be rearranged
        through shared memory.
        """
        columns = jnp.broadcast_to(self.columns, (self.rows.size, self.columns.size))
        return load_line(ref, columns)

    def masked(self, ref: Any, values: Array) -> Array:
        """`values`, with zeros where the tile lies outside `ref`."""
        return jnp.where(self.inside(ref), values, 0.0)

    def _at(self, ref: Any) -> Any:
        return ref.at[(*self.leading, self.rows[:, None], self.columns[None, :])]


def load_line(ref: Any, *index: Array, dtype: Any = jnp.float32) -> Array:
    """The elements at `index`, whose last item is an array."""
    return plt.load(ref.at[index], mask=index[-1] < ref.shape[-1], other=0).astype(dtype)


def store_line(ref: Any, *index: Array, values: Array) -> None:
    plt.store(ref.at[index], values.astype(ref.dtype), mask=index[-1] < ref.shape[-1])


def accumulate(count: int, terms: Callable[[Any], Any]) -> Any:
    """`sum(terms(step) for step in range(count))`, for a pytree of tiles."""
    if count == 1:
        return terms(0)

    def add(step: Array, totals: Any) -> Any:
        return jax.tree.map(jnp.add, totals, terms(step))

    shapes = jax.eval_shape(terms, jnp.int32(0))
    return lax.fori_loop(0, count, add, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes))


def product(launch: Launch, tile: Tile, x: Any, kernel: Any) -> Array:
    """That tile of `x @ kernel`, in float32."""
    roomy = launch.target.scratch_bytes >= 160 * 2**10
    depth = (128 if roomy else 64) // max(x.dtype.itemsize, kernel.dtype.itemsize)

    def part(step: Any) -> Array:
        inner = span(step, depth)
        left = Tile(tile.rows, inner).load(x, x.dtype)
        right = Tile(inner, tile.columns).load(kernel, x.dtype)
        return lax.dot(
            left, right, precision=dot_precision(launch, left), preferred_element_type="f4"
        )

    return accumulate(pl.cdiv(kernel.shape[0], depth), part)


def unravel_program(*sizes: int, backwards: bool = False) -> list[Array]:
    """This program's position in a grid of `sizes`, whose last axis varies fastest."""
    index = pl.program_id(0)
    return unravel(math.prod(sizes) - 1 - index if backwards else index, sizes)


def image_tile(pixels: int, channels: int, elements: int) -> tuple[int, int]:
    """The height and width of a tile of `[pixels, channels]` that wastes few lanes."""
    divisor = channels & -channels
    width = min(divisor if divisor >= 64 else min(pl.next_power_of_2(channels), 64), 256)
    return min(elements // width, pl.next_power_of_2(pixels)), width
