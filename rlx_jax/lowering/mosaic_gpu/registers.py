"""How a tile is spread over the registers of a warpgroup, and how it is read and written.

Mosaic GPU gives each value a layout, and infers few of them. So every value that a kernel makes
from nothing, and every broadcast, goes through a `Registers`. The interpreter has no layouts, and
gets the same accesses without them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu.launching import THREADS
from rlx_jax.lowering.pallas import Ref

DOWN, ACROSS = 0, 1
"""The axes of a tile: the one that numbers its rows, and the one that numbers its columns."""
LOWEST = float(jnp.finfo(jnp.float32).min)
"""A running maximum starts from this. Unlike -inf, it can be subtracted from itself."""
_WARP = 32

inline: Callable[..., Callable[..., Any]] = plgpu.inline_mgpu
"""Decorates a function that works on Mosaic's own arrays. Its first argument is not passed."""


@functools.partial(jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["axis"])
@dataclasses.dataclass(frozen=True)
class Line:
    """A number for each row of a tile, or for each column."""

    values: Array
    axis: int
    """`DOWN` for the rows, and `ACROSS` for the columns."""


Value = Array | Line
"""A whole tile, a line of one, or a scalar."""


@functools.cache
def thread_layout(down: int, across: int, vector: int, lanes_across: int = _WARP) -> Any:
    """Returns the layout in which `down` by `across` threads each hold `vector` neighbours.

    A larger tile repeats that pattern. The counts are powers of 2. If there are fewer than 128 in
    all, the other threads hold copies. A warp spans at most `lanes_across` of the columns.
    """
    lanes_across = min(across, lanes_across)
    lanes_down = min(down, _WARP // lanes_across)
    lanes, threads = lanes_down * lanes_across, down * across
    tiles = (down, across * vector), (lanes_down, lanes_across * vector), (vector,)

    def copies(count: int) -> tuple[Any, ...]:
        return (plgpu.Replicated(count),) * (count > 1)

    # The tiles cut the two axes into: warps down and across, lanes down and across, and the vector.
    layout = mgpu.TiledLayout(
        plgpu.Tiling(tiles),
        warp_dims=(*copies(THREADS // _WARP * lanes // threads), -5, -4),
        lane_dims=(*copies(_WARP // lanes), -3, -2),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


@dataclasses.dataclass(frozen=True)
class Registers:
    """The shape and the layout of the tiles that a kernel works on."""

    launch: Launch
    shape: tuple[int, int]
    layout: Any

    def full(self, value: float, axis: int | None = None) -> Any:
        """Returns a float32 tile, or with an `axis` a line. A loop's carry must start as one."""
        return self.broadcast(jnp.float32(value), axis)

    def index(self, axis: int) -> Array:
        """Returns the tile that holds the number of each element's row or column."""
        return self._cast(lax.broadcasted_iota(jnp.int32, self.shape, axis), self.layout)

    def broadcast(self, value: Value, axis: int | None = None) -> Any:
        """Returns a value as a whole tile, or with an `axis` as a line."""
        if isinstance(value, Line) and axis is None:
            tile = lax.broadcast_in_dim(value.values, self.shape, (value.axis,))
            return self._cast(tile, self.layout)
        if isinstance(value, Line) or jnp.ndim(value):
            return value
        if axis is None:
            return self._cast(lax.broadcast(value, self.shape), self.layout)
        return Line(self._cast(lax.broadcast(value, [self.shape[axis]]), self._along(axis)), axis)

    def load(self, window: Ref, dtype: DTypeLike | None = jnp.float32) -> Array:
        """Loads a tile from a view of its shape. A `dtype` of None keeps the view's own."""
        return self._load(window, self.layout, dtype)

    def load_line(self, window: Ref, axis: int, dtype: DTypeLike | None = jnp.float32) -> Line:
        return Line(self._load(window, self._along(axis), dtype), axis)

    def store(self, window: Ref, value: Value) -> None:
        """Stores a tile or a line. No other thread may read it before a barrier."""
        is_line = isinstance(value, Line)
        values = (value.values if is_line else value).astype(window.dtype)
        if self.launch.interpret:
            window[...] = values
            return

        # Pallas's own store has a barrier on either side, and refuses rows of under 32 bytes.
        layout = self._along(value.axis) if is_line else self.layout

        @inline(arg_types=(plgpu.RefType(), layout))
        def store(_: object, memory: Any, array: mgpu.FragmentedArray) -> None:
            array.store_untiled(memory, optimized=False)

        store(window, values)

    def _along(self, axis: int) -> Any:
        return self.layout.reduce(1 - axis)

    def _cast(self, values: Array, layout: Any) -> Array:
        return values if self.launch.interpret else plgpu.layout_cast(values, layout)

    def _load(self, window: Any, layout: Any, dtype: DTypeLike | None) -> Array:
        if self.launch.interpret:
            values = window[...]
        else:
            values = plgpu.load(window, layout=layout, optimized=False)
        return values if dtype is None else values.astype(dtype)
