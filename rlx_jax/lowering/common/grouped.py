"""`y[i] = x[i] @ kernel[experts[i]]`, a tile of one expert's rows at a time.

No row ever meets another expert's weights, so a NaN in either stays where it is. XLA's `ragged_dot`
multiplies every row by every expert on a CPU, and hides the rest behind zeros.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator, wide_index

_LOWEST, _TALLEST = 8, 256


class _Tiles(NamedTuple):
    """Each expert's rows, padded to whole tiles. The tiles that are left over hold only padding."""

    experts: Array
    """`[tiles]`."""
    rows: Array
    """`[tiles, height]`. Padding is out of range."""
    places: Array
    """Where each row is among those of all the tiles. One with no expert is out of range."""

    @classmethod
    def of(cls, experts: Array, count: int) -> "_Tiles":
        (length,), experts = experts.shape, wide_index(experts)
        height, used = 64, count  # For a symbolic length.
        if isinstance(length, int):  # Half an expert's share of rows, so that padding adds little.
            height = min(max(2 ** (length // (4 * count)).bit_length(), _LOWEST), _TALLEST)
            used = min(count, length)
        tiles = (length + used * (height - 1)) // height
        groups = jnp.where((experts >= 0) & (experts < count), experts, count).astype(jnp.int32)
        sizes = jnp.zeros(count + 1, jnp.int32).at[groups].add(1)
        padded = -(-sizes // height) * height
        ends, order = jnp.cumsum(padded), jnp.argsort(groups)
        padding_before = (ends - padded) - (jnp.cumsum(sizes) - sizes)
        places = jnp.argsort(order) + padding_before[groups]
        places = jnp.where(groups < count, places, tiles * height)
        indices = jnp.arange(length, dtype=jnp.int32)
        rows = jnp.full(tiles * height, length, jnp.int32).at[places].set(indices, mode="drop")
        owners = (ends[: count - 1] <= height * jnp.arange(tiles)[:, None]).sum(1, jnp.int32)
        return cls(owners, rows.reshape(tiles, height), places)

    def gathered(self, pieces: Array, fill: float) -> Array:
        """From `[tiles, height, n]` back to the order of the rows."""
        return _take(lax.collapse(pieces, 0, 2), self.places, fill)


def _take(array: Array, rows: Array, fill: float = 0) -> Array:
    return array.at[rows].get(mode="fill", fill_value=fill)


def forward(x: Array, kernel: Array, experts: Array) -> Array:
    if 0 in (*x.shape, *kernel.shape):
        exists = (wide_index(experts) >= 0) & (wide_index(experts) < kernel.shape[0])
        return jnp.where(exists[:, None], x @ kernel[0].astype(x.dtype), jnp.nan)
    tiles = _Tiles.of(experts, kernel.shape[0])

    def multiply(tile: tuple[Array, Array]) -> Array:
        return _take(x, tile[1]) @ kernel[tile[0]].astype(x.dtype)

    return tiles.gathered(lax.map(multiply, tiles[:2]), jnp.nan)


def backward(x: Array, kernel: Array, experts: Array, dy: Array) -> tuple[Any, ...]:
    """Autodiff would add an array as large as all the experts for each tile."""
    wide = accumulator(x, kernel)
    if 0 in (*x.shape, *kernel.shape):
        return jnp.zeros_like(x), jnp.zeros_like(kernel), None
    tiles = _Tiles.of(experts, kernel.shape[0])

    def step(dkernel: Array, tile: tuple[Array, Array]) -> tuple[Array, Array]:
        expert, seed = tile[0], _take(dy, tile[1])
        total = dkernel[expert] + jnp.dot(_take(x, tile[1]).T, seed, preferred_element_type=wide)
        dkernel = lax.dynamic_update_index_in_dim(dkernel, total, expert, 0)
        return dkernel, seed @ kernel[expert].astype(x.dtype).T

    dkernel, dx = lax.scan(step, jnp.zeros(kernel.shape, wide), tiles[:2])
    return tiles.gathered(dx, 0), dkernel, None
