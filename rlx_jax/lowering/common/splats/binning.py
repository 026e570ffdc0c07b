"""Listing, for each tile of the image, the Gaussians that touch it, from near to far.

How many entries that takes depends on the scene, and arrays have fixed shapes. So the Gaussians are
taken in depth order, in as many passes of a fixed capacity as they need.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.lowering.common.splats.footprints import LEAST_TRANSMITTANCE, Footprint

Carry = TypeVar("Carry")

_SLACK = 0.01  # In pixels and in d², so that rounding never keeps a Gaussian from a tile.
_TILES_A_GAUSSIAN = 4  # What a pass is sized for. Other scenes take more passes, or emptier ones.
_LEAST_LAYERS = 32  # A pass has room for this many Gaussians that cover the image.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How an image is cut into square tiles."""

    width: int
    height: int
    side: int
    """The side of a tile in pixels, which is a power of 2."""
    entries: int
    """The most entries that a pass should hold. An entry is one Gaussian in one tile's list."""

    @property
    def columns(self) -> int:
        return -(-self.width // self.side)

    @property
    def rows(self) -> int:
        return -(-self.height // self.side)

    @property
    def tiles(self) -> int:
        return self.rows * self.columns

    @property
    def pixels(self) -> int:
        """The number of pixels in a tile."""
        return self.side**2

    def centers(self, tile: Array, pixel: Array, dtype: DTypeLike) -> tuple[Array, Array]:
        """Returns the x and y in the image of the centres of a tile's pixels."""
        columns, shift = np.int32(self.columns), self.side.bit_length() - 1
        x = lax.rem(tile, columns) * self.side + (pixel & (self.side - 1))
        y = lax.div(tile, columns) * self.side + (pixel >> shift)
        return x.astype(dtype) + 0.5, y.astype(dtype) + 0.5

    def split(self, planes: Array) -> Array:
        """Cuts `[C, height, width]` into `[tiles, C, pixels]`, with zeros outside the image."""
        spare = [(0, 0), (0, -self.height % self.side), (0, -self.width % self.side)]
        grid = jnp.pad(planes, spare).reshape(-1, self.rows, self.side, self.columns, self.side)
        return grid.transpose(1, 3, 0, 2, 4).reshape(self.tiles, -1, self.pixels)

    def join(self, tiles: Array) -> Array:
        """Puts tiles together into `[C, height, width]`, which undoes `split`."""
        grid = tiles.reshape(self.rows, self.columns, -1, self.side, self.side)
        planes = grid.transpose(2, 0, 3, 1, 4).reshape(grid.shape[2], self.rows * self.side, -1)
        return planes[:, : self.height, : self.width]

    def pass_size(self, count: int) -> tuple[int, int]:
        """Returns the most Gaussians, and the most entries, in a pass over `count` Gaussians."""
        count = count if isinstance(count, int) else self.entries
        usual = min(_TILES_A_GAUSSIAN * count, self.entries)
        entries = min(max(usual, _LEAST_LAYERS * self.tiles), count * self.tiles)
        # An entry is sorted as one 32-bit key, made of its tile and its place in the pass.
        return min(count, entries, 2**32 // (self.tiles + 1)), entries


class Bins(NamedTuple):
    """The lists of one pass. Tile `t` has the Gaussians `ids[bounds[t] : bounds[t + 1]]`.

    The ids after the last list are past the end of the table.
    """

    ids: Array
    bounds: Array


def depth_order(footprint: Footprint) -> Array:
    """Returns indices from near to far, with ties in the order given and transparent ones last."""
    depth = lax.stop_gradient(jnp.where(footprint.opacity > 0, footprint.depth, jnp.inf))
    # Integers sort faster. A float's bits have its order, once a negative one's are flipped.
    bits = lax.bitcast_convert_type(depth, f"int{8 * depth.dtype.itemsize}")
    keys = jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    return lax.sort_key_val(keys, lax.iota(jnp.int32, keys.shape[0]))[1]


def _sort(keys: Array) -> Array:
    """Sorts the keys. The stable sort is faster on a CPU, but elsewhere carries an index along."""
    return lax.platform_dependent(
        keys, cpu=lax.sort, default=lambda k: lax.sort(k, is_stable=False)
    )


def _boxes(footprint: Footprint, tiling: Tiling) -> tuple[Array, Array, Array]:
    """Returns the first tile, the width in tiles, and the tile count of each Gaussian's box."""

    def tile_range(center: Array, extent: Array, size: int) -> tuple[Array, Array]:
        first = jnp.clip(jnp.ceil(center - extent - (0.5 + _SLACK)), 0, size).astype(jnp.int32)
        last = jnp.clip(jnp.floor(center + extent - (0.5 - _SLACK)), -1, size - 1).astype(jnp.int32)
        tile = first // tiling.side
        return tile, jnp.where(first <= last, last // tiling.side - tile + 1, 0)

    across, down = footprint.extents()
    column, wide = tile_range(footprint.x, across, tiling.width)
    row, tall = tile_range(footprint.y, down, tiling.height)
    count = jnp.where(footprint.opacity > 0, wide * tall, 0)
    return row * tiling.columns + column, jnp.maximum(wide, 1), count


def _touches(f: Footprint, reach: Array, tile: Array, tiling: Tiling) -> Array:
    """Returns whether the ellipse in which a Gaussian is drawn meets the tile."""
    left, top = tiling.centers(tile, jnp.int32(0), f.x.dtype)

    def nearest(offset: Array | int, low: Array) -> Array:
        return jnp.clip(offset, low, low + (tiling.side - 1))

    def distance(dx: Array, dy: Array) -> Array:
        u, v = f.whiten(dx, dy)
        return u * u + v * v

    left, top = left - f.x, top - f.y
    # The tile's nearest point is on a side that faces the centre. Along each of those two sides d²
    # is a parabola, so its least value is at the vertex, clamped to the side.
    dx, dy = nearest(0, left), nearest(0, top)
    on_row = distance(nearest(-f.q / f.p * dy, left), dy)
    on_column = distance(dx, nearest(-f.p * f.q / (f.q * f.q + f.r * f.r) * dx, top))
    return (on_row <= reach + _SLACK) | (on_column <= reach + _SLACK)


def in_passes(
    table: Array,
    tiling: Tiling,
    blend: Callable[[Bins, Array, Carry], tuple[Array, Carry]],
    state: Array,
    other: Carry,
) -> tuple[Array, Carry]:
    """Repeats `state, other = blend(bins, state, other)` until nothing more can show.

    `table` has a footprint in each row, in depth order. `state` is `[tiles, C, pixels]`, and its
    first plane is the transmittance. A tile whose pixels have all stopped gets no more entries.
    """
    table = lax.stop_gradient(table)
    footprint, count = Footprint.of(table), table.shape[0]
    window, capacity = tiling.pass_size(count)
    corners, widths, counts = _boxes(footprint, tiling)
    stop = jnp.where(counts > 0, lax.iota(jnp.int32, count) + 1, 0).max()
    # Each box's first entry. The sum may wrap around, but differences within a window do not.
    offsets = jnp.cumsum(jnp.pad(counts.astype(jnp.uint32), (1, window)), dtype=jnp.uint32)
    boxes = jnp.stack([corners, widths, offsets[:count].astype(jnp.int32)], -1)
    reaches = footprint.reach()

    def is_open(state: Array) -> Array:
        return (state[:, 0] > LEAST_TRANSMITTANCE).any(-1)

    def one_pass(carry: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
        start, state, other = carry
        # The pass takes the next Gaussians whose boxes fit whole. Counting the boxes that end at or
        # before an entry gives the Gaussian that owns it.
        marks = lax.dynamic_slice_in_dim(offsets, start, window + 1)
        ends = jnp.minimum(marks[1:] - marks[0], capacity + 1).astype(jnp.int32)
        taken = (ends <= capacity).sum(dtype=jnp.int32)
        bumps = jnp.zeros(capacity, jnp.int32).at[ends].add(1, mode="drop", indices_are_sorted=True)
        owner = jnp.cumsum(bumps, dtype=jnp.int32)

        # An entry's place in its owner's box gives its tile.
        corner, width, offset = jnp.unstack(take(boxes, start + owner), axis=-1)
        place = lax.iota(jnp.int32, capacity) + marks[0].astype(jnp.int32) - offset
        tile = corner + lax.div(place, width) * tiling.columns + lax.rem(place, width)
        shape = Footprint.of(take(table, start + owner))
        kept = (owner < taken) & take(is_open(state), tile)
        kept &= _touches(shape, take(reaches, start + owner), tile, tiling)

        # One sort groups the entries by tile and keeps each group in depth order. Dropped entries
        # get a key past the last tile.
        firsts = lax.iota(jnp.uint32, tiling.tiles + 1) * window
        keys = tile.astype(jnp.uint32) * window + owner.astype(jnp.uint32)
        keys = _sort(jnp.where(kept, keys, firsts[-1]))
        ids = jnp.where(keys < firsts[-1], start + (keys % window).astype(jnp.int32), count)
        bins = Bins(ids, jnp.searchsorted(keys, firsts).astype(jnp.int32))
        return start + taken, *blend(bins, state, other)

    def goes_on(carry: tuple[Array, Array, Carry]) -> Array:
        return (carry[0] < stop) & is_open(carry[1]).any()

    return lax.while_loop(goes_on, one_pass, (jnp.int32(0), state, other))[1:]


def take(array: Array, index: Array) -> Array:
    """Returns rows of an array. An index past the end gives the last row."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def add_rows(array: Array, index: Array, rows: Array) -> Array:
    """Adds to rows of an array. An index past the end adds nothing."""
    return array.at[index].add(rows, mode="drop", wrap_negative_indices=False)
