"""Nearest-neighbour doubling, which pairs a tile of the small image with four of the large one."""

import dataclasses
import itertools
from collections.abc import Callable

from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu.blocks import Block, Span, Tiling
from rlx_jax.lowering.mosaic_gpu.launching import launch_kernel, unsupported_reason
from rlx_jax.lowering.pallas import Ref, untimed


def _run(
    launch: Launch,
    name: str,
    move: Callable[[Block, list[Block], Ref, Ref], None],
    source: Array,
    result_shape: tuple[int, ...],
) -> Array:
    """Calls `move(small_tile, large_tiles, source_ref, result_ref)` for each tile.

    Either the source or the result may be the small image.
    """
    width, channels = min(source.shape[-2], result_shape[-2]), result_shape[-1]
    result = ShapeDtypeStruct(result_shape, source.dtype)
    lines = min(source.size, result.size) // (width * channels)
    tiling = Tiling.of(launch, (width, channels), [source])

    def view(image: Array | ShapeDtypeStruct) -> tuple[int, ...]:
        """A line of the small image has two of the large one, whose pixels come in pairs."""
        is_small = image.shape[-2] == width
        return (lines, width, channels) if is_small else (lines, 2, width, 2 * channels)

    def kernel(line: Array, i: Array, j: Array, source_ref: Ref, result_ref: Ref) -> None:
        def visit(small: Block) -> None:
            start, size = small.columns.start, small.columns.size
            large = [
                dataclasses.replace(small, columns=Span(start + dx, size), leading=(line, dy))
                for dy, dx in itertools.product((0, 1), (0, channels))
            ]
            move(small, large, source_ref, result_ref)

        tiling.each(i, j, visit, line)

    inputs, outputs = [source.reshape(view(source))], [result.update(shape=view(result))]
    (image,) = launch_kernel(launch, kernel, inputs, outputs, name=name, grid=(lines, *tiling.grid))
    return image.reshape(result_shape)


def forward(launch: Launch, x: Array) -> Array:
    def copy(small: Block, large: list[Block], x_ref: Ref, y_ref: Ref) -> None:
        values = small.load(x_ref, None)
        for block in large:
            block.store(y_ref, values)

    *batch, height, width, channels = x.shape
    return _run(launch, "resize_forward", copy, x, (*batch, 2 * height, 2 * width, channels))


def backward(launch: Launch, dy: Array) -> Array:
    def add(small: Block, large: list[Block], dy_ref: Ref, dx_ref: Ref) -> None:
        a, b, c, d = (block.load(dy_ref) for block in large)
        small.store(dx_ref, (a + b) + (c + d))

    *batch, height, width, channels = dy.shape
    return _run(launch, "resize_backward", add, dy, (*batch, height // 2, width // 2, channels))


LOWERING = Lowering(forward, backward, unsupported_reason=unsupported_reason, slower_reason=untimed)
