"""`y[i] = x[i] @ kernel[experts[i]]`, a tile of one expert's rows at a time.

No row ever meets another expert's weights, so a NaN in either stays where it is. XLA's `ragged_dot`
multiplies every row by every expert on a CPU, and hides the rest behind zeros.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator, wide_index

_LOWEST, _TALLEST = 8, 256  # These bound the rows in a tile.


class SortedRows(NamedTuple):
    """Each expert's rows, padded to whole tiles. The tiles that are left over hold only padding."""

    experts: Array
    """The expert that owns each tile, as `[tiles]`."""
    rows: Array
    """The rows in each tile, as `[tiles, height]`. Padding has an index that is out of range."""
    places: Array
    """Each row's place among the rows of all the tiles. It is out of range if it has no expert."""
    ends: Array
    """The place at which each expert's tiles end."""

    @classmethod
    def of(cls, experts: Array, count: int, height: int = 0) -> "SortedRows":
        """Sorts the rows into tiles, given each row's expert and the number of experts.

        A `height` of 0 stands for one that suits the common lowering.
        """
        (length,), experts = experts.shape, wide_index(experts)
        usual, used = 64, count  # For a symbolic length.
        if isinstance(length, int):  # Half an expert's share of rows, so that padding adds little.
            usual = min(max(2 ** (length // (4 * count)).bit_length(), _LOWEST), _TALLEST)
            used = min(count, length)
        height = height or usual
        # Shapes are static, so this allows for the worst case: `height - 1` spare rows an expert.
        tiles = (length + used * (height - 1)) // height
        # Rows with no expert form one more group, which sorts last.
        groups = jnp.where((experts >= 0) & (experts < count), experts, count).astype(jnp.int32)
        sizes = jnp.zeros(count + 1, jnp.int32).at[groups].add(1)
        padded = -(-sizes // height) * height
        ends, order = jnp.cumsum(padded), jnp.argsort(groups)
        padding_before = (ends - padded) - (jnp.cumsum(sizes) - sizes)
        # A row's place is its rank in the sorted order, plus the padding of the experts before it.
        places = jnp.argsort(order) + padding_before[groups]
        places = jnp.where(groups < count, places, tiles * height)
        indices = jnp.arange(length, dtype=jnp.int32)
        rows = jnp.full(tiles * height, length, jnp.int32).at[places].set(indices, mode="drop")
        # Tiles that are left over go to the last expert.
        owners = (ends[: count - 1] <= height * jnp.arange(tiles)[:, None]).sum(1, jnp.int32)
        return cls(owners, rows.reshape(tiles, height), places, ends[:count])

    def sort(self, matrix: Array) -> Array:
        """Returns the rows of all the tiles, with zeros as the padding."""
        return take(matrix, self.rows.ravel())

    def unsort(self, tiles: Array, fill: float) -> Array:
        """Puts the tiles' rows back in their own order, with `fill` for those with no expert."""
        return take(lax.collapse(tiles, 0, tiles.ndim - 1), self.places, fill)


def take(array: Array, rows: Array, fill: float = 0) -> Array:
    return array.at[rows].get(mode="fill", fill_value=fill)


def forward(x: Array, kernel: Array, experts: Array) -> Array:
    """Returns each row times its expert's weights, and NaN for a row that has no expert."""
    if 0 in (*x.shape, *kernel.shape):
        exists = (wide_index(experts) >= 0) & (wide_index(experts) < kernel.shape[0])
        return jnp.where(exists[:, None], x @ kernel[0].astype(x.dtype), jnp.nan)
    tiles = SortedRows.of(experts, kernel.shape[0])

    def multiply(tile: tuple[Array, Array]) -> Array:
        return take(x, tile[1]) @ kernel[tile[0]].astype(x.dtype)

    return tiles.unsort(lax.map(multiply, tiles[:2]), jnp.nan)


def backward(x: Array, kernel: Array, experts: Array, dy: Array) -> tuple[Array, Array, None]:
    """Returns the gradients of `x` and the kernel.

    It is written out because autodiff would add an array as large as all the experts for each tile.
    """
    wide = accumulator(x, kernel)
    if 0 in (*x.shape, *kernel.shape):
        return jnp.zeros_like(x), jnp.zeros_like(kernel), None
    tiles = SortedRows.of(experts, kernel.shape[0])

    def step(dkernel: Array, tile: tuple[Array, Array]) -> tuple[Array, Array]:
        expert, seed = tile[0], take(dy, tile[1])
        total = dkernel[expert] + jnp.dot(take(x, tile[1]).T, seed, preferred_element_type=wide)
        dkernel = lax.dynamic_update_index_in_dim(dkernel, total, expert, 0)
        return dkernel, seed @ kernel[expert].astype(x.dtype).T

    dkernel, dx = lax.scan(step, jnp.zeros(kernel.shape, wide), tiles[:2])
    return tiles.unsort(dx, 0), dkernel, None
