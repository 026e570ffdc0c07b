"""Rotary position embedding (Su et al., 2021, arXiv:2104.09864).

Each feature is mixed with the other one of its pair. That partner comes from a second load of the
same row, which the L1 cache holds.
"""

import functools

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import rope
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import Ref
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_TILE_ELEMENTS = 1024


def slower_reason(launch: Launch, *operands: object, interleaved: bool) -> str:
    return tiles.XLA_IS_MINIMAL


def forward(launch: Launch, x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    (heads, size), count = x.shape[-2:], cos.shape[-1]
    flat = x.reshape(-1, size)
    width = min(pl.next_power_of_2(size), launch.config.size("tile_elements", _TILE_ELEMENTS))
    height = launch.config.size("tile_elements", _TILE_ELEMENTS) // width
    blocks, pieces = pl.cdiv(len(flat), height), pl.cdiv(size, width)

    def kernel(x_ref: Ref, cos_ref: Ref, sin_ref: Ref, y_ref: Ref) -> None:
        block, piece = tiles.unravel_program(blocks, pieces)
        rows, features = span(block, height), span(piece, width)
        if interleaved:
            pair, is_second = lax.div(features, 2), lax.rem(features, 2) == 1
        else:
            pair, is_second = lax.rem(features, count), features >= count
        stride = 1 if interleaved else count
        # A row is one head at one position, and the heads of a position share a row of the tables.
        tile, table = Tile(rows, features), Tile(lax.div(rows, heads), pair)
        own = tile.load(x_ref)
        partner = Tile(rows, features + jnp.where(is_second, -stride, stride)).load(x_ref)
        mixed = partner * table.load(sin_ref)
        # A pair (a, b) becomes (a·cos - b·sin, b·cos + a·sin).
        turned = own * table.load(cos_ref) + jnp.where(is_second[None, :], mixed, -mixed)
        # The tables may cover only the first features of a head. The rest pass through.
        tile.store(y_ref, jnp.where((features < 2 * count)[None, :], turned, own))

    (y,) = tiles.launch_kernel(
        launch,
        kernel,
        [flat, cos.reshape(-1, count), sin.reshape(-1, count)],
        [ShapeDtypeStruct(flat.shape, x.dtype)],
        name="rope",
        programs=blocks * pieces,
        warps=4,
    )
    return y.reshape(x.shape)


def backward(launch: Launch, *inputs: Array, interleaved: bool) -> tuple[Array, Array, Array]:
    return rope.backward_with(functools.partial(forward, launch), *inputs, interleaved=interleaved)


LOWERING = Lowering(
    forward, backward, slower_reason=slower_reason, configs=grid(tile_elements=(512, 2048))
)
