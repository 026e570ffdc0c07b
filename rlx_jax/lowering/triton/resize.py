"""Nearest-neighbour doubling, which pairs a tile of the small image with four of the large one."""

import math
from collections.abc import Callable

from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import Ref
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_TILE_ELEMENTS = 2048


def slower_reason(launch: Launch, x: ShapeDtypeStruct) -> str:
    return tiles.XLA_IS_MINIMAL


def _run(
    launch: Launch,
    name: str,
    move: Callable[[Tile, list[Tile], Ref, Ref], None],
    source: Array,
    shape: tuple[int, ...],
) -> Array:
    """Calls `move(small_tile, large_tiles, source_ref, result_ref)` for each tile.

    Either the source or the result, whose `shape` is given, may be the small image.
    """
    channels, line = shape[-1], min(shape[-2], source.shape[-2])
    pixels = min(source.size, math.prod(shape)) // channels
    height, width = tiles.image_tile(
        pixels, channels, launch.config.size("tile_elements", _TILE_ELEMENTS)
    )
    blocks, strips = pl.cdiv(pixels, height), pl.cdiv(channels, width)

    def kernel(source_ref: Ref, result_ref: Ref) -> None:
        block, strip = tiles.unravel_program(blocks, strips)
        small = Tile(span(block, height), span(strip, width))
        # Both images are flattened to `[pixels, channels]`, and `line` is the small one's width.
        # Its pixel `y * line + x` has its first copy at `4 * y * line + 2 * x`. The other three are
        # to the right of that, and one line of the large image down.
        corner = 4 * small.rows - 2 * lax.rem(small.rows, line)
        large = [Tile(corner + step, small.columns) for step in (0, 1, 2 * line, 2 * line + 1)]
        move(small, large, source_ref, result_ref)

    (flat,) = tiles.launch_kernel(
        launch,
        kernel,
        [source.reshape(-1, channels)],
        [ShapeDtypeStruct((math.prod(shape[:-1]), channels), source.dtype)],
        name=name,
        programs=blocks * strips,
        warps=tiles.warps_for(height * width),
    )
    return flat.reshape(shape)


def forward(launch: Launch, x: Array) -> Array:
    def copy(small: Tile, large: list[Tile], x_ref: Ref, y_ref: Ref) -> None:
        values = small.load(x_ref)
        for tile in large:
            tile.store(y_ref, values)

    *batch, height, width, channels = x.shape
    return _run(launch, "resize_forward", copy, x, (*batch, 2 * height, 2 * width, channels))


def backward(launch: Launch, dy: Array) -> Array:
    def add(small: Tile, large: list[Tile], dy_ref: Ref, dx_ref: Ref) -> None:
        a, b, c, d = (tile.load(dy_ref) for tile in large)
        small.store(dx_ref, (a + b) + (c + d))

    *batch, height, width, channels = dy.shape
    return _run(launch, "resize_backward", add, dy, (*batch, height // 2, width // 2, channels))


LOWERING = Lowering(
    forward, backward, slower_reason=slower_reason, configs=grid(tile_elements=(1024, 4096))
)
