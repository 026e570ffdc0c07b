"""Group norm's two passes, on blocks of pixels that have all their channels."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.group_norm import Formula, Terms, flatten
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.common.tile_functions import ARITHMETIC
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked, load
from rlx_jax.lowering.pallas import ArrayOrType, Ref


class _Pixels:
    """A grid of samples by blocks of pixels, and a pass's inputs cut to it."""

    def __init__(self, launch: Launch, images: Sequence[Array], vectors: Sequence[Array]) -> None:
        images, vectors = flatten(images, vectors)
        samples, self.count, self.channels = self.shape = images[0].shape
        self.height = blocks.block_rows(launch, self.count, self.channels)
        self.halves = blocks.Halves(self.count, self.height)
        self.grid = (samples, *self.halves.grid)
        lines = [Blocked(v, (None, 1, self.channels), lambda n, *_: (n, 0, 0)) for v in vectors]
        self.inputs = [*map(self.image, images), *lines]

    def image(self, array: ArrayOrType) -> Blocked:
        block = None, self.height, self.channels
        return Blocked(array, block, lambda n, *place: (n, self.halves.block(*place), 0))


class _Passes:
    """Implements `common.group_norm.Passes` with a grid step for each block of pixels."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        def kernel(input_refs: Sequence[Ref], sums_ref: Ref) -> None:
            for index, term in enumerate(f(*map(load, input_refs))):
                place = pl.program_id(1), pl.program_id(2)
                pixels.halves.add_column_sums(sums_ref.at[index], term, *place)

        pixels = _Pixels(self.launch, images, vectors)
        # Each half of the pixels is a slab, whose sums stay in VMEM from block to block.
        totals = Blocked(
            ShapeDtypeStruct((2, *pixels.grid[:2], 1, pixels.channels), jnp.float32),
            (2, None, None, 1, pixels.channels),
            lambda n, half, _: (0, n, half, 0, 0),
        )
        (sums,) = blocks.launch_kernel(
            self.launch,
            kernel,
            [pixels.inputs],
            [totals],
            name="group_norm_sums",
            grid=pixels.grid,
            accumulates=True,
        )
        return sums.reshape(2, *vectors[0].shape[:-1], -1, pixels.channels)

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        def kernel(input_refs: Sequence[Ref], result_ref: Ref) -> None:
            result_ref[...] = f(*map(load, input_refs)).astype(result_ref.dtype)

        pixels = _Pixels(self.launch, images, vectors)
        image = pixels.image(ShapeDtypeStruct(pixels.shape, dtype))
        # A half runs in order, since its last step may write a block again.
        options = {"name": "group_norm_map", "grid": pixels.grid, "accumulates": True}
        (result,) = blocks.launch_kernel(self.launch, kernel, [pixels.inputs], [image], **options)
        return result.reshape(images[0].shape)


def unsupported_reason(
    launch: Launch, x: ShapeDtypeStruct, *weights: object, **attrs: object
) -> str | None:
    return blocks.width_unsupported_reason(launch, x.shape[-1])


def slower_reason(
    launch: Launch, x: ShapeDtypeStruct, *weights: object, **attrs: object
) -> str | None:
    if x.shape[-1] < blocks.LANES:
        return f"{x.shape[-1]} channels fill only part of the {blocks.LANES} lanes"
    # An image's width lies along the sublanes, of which a float32 tile has 8.
    width = x.shape[-2] if x.ndim > 2 else 1
    shape = blocks.size_slower_reason("an image width", width, 8)
    return blocks.dtype_slower_reason(x) or shape or blocks.floor_slower_reason(x)


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[group_norm.Outputs, Stats]:
    return group_norm.forward_with(_Passes(launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Gradients:
    return group_norm.backward_with(_Passes(launch), *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=blocks.ROW_CONFIGS,
    inlining=group_norm.inlining(ARITHMETIC),
)
