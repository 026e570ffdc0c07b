"""Group norm's two passes, whose programs split the pixels so that one image can fill the GPU."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.group_norm import Formula, Terms, flatten
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import Index, Ref, untimed
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

# This is half the usual tile, because the backward holds five vectors beside it.
_TILE_ELEMENTS = 2048
_PROGRAMS_PER_CORE = 8


class _Passes:
    """Implements `common.group_norm.Passes` on tiles of pixels by channels."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        """Gives each program a slab of one sample's pixels to sum, for a strip of channels."""
        flat_images, flat_vectors = flatten(images, vectors)
        samples, pixels, channels = flat_images[0].shape
        height, width = tiles.image_tile(
            pixels, channels, self.launch.config.size("tile_elements", _TILE_ELEMENTS)
        )
        blocks, strips = pl.cdiv(pixels, height), pl.cdiv(channels, width)
        # The pixels are cut into just enough slabs to fill the GPU. Each slab writes its own sums,
        # which XLA adds up, so no atomics are needed.
        wanted = pl.cdiv(self.launch.resident_programs(_PROGRAMS_PER_CORE), samples * strips)
        steps = pl.cdiv(blocks, wanted)
        slabs = pl.cdiv(blocks, steps)

        def kernel(image_refs: Sequence[Ref], vector_refs: Sequence[Ref], sums_ref: Ref) -> None:
            sample, slab, strip = tiles.unravel_program(samples, slabs, strips)
            columns = span(strip, width)
            lines = _load_vectors(vector_refs, sample, columns)

            def terms(step: Index) -> list[Array]:
                tile = Tile(span(slab * steps + step, height), columns, (sample,))
                values = f(*map(tile.load, image_refs), *lines)
                # Padding reads as 0, but `f` subtracts a mean from it.
                return [tile.zero_outside(image_refs[0], value) for value in values]

            for index, total in enumerate(tiles.accumulate(steps, terms)):
                tiles.store_line(
                    sums_ref, index * samples + sample, slab, columns, values=total.sum(0)
                )

        (sums,) = tiles.launch_kernel(
            self.launch,
            kernel,
            [flat_images, flat_vectors],
            [ShapeDtypeStruct((2 * samples, slabs, channels), jnp.float32)],
            name="group_norm_sums",
            programs=samples * slabs * strips,
            warps=tiles.warps_for(height * width),
        )
        return sums.reshape(2, *vectors[0].shape[:-1], slabs, channels)

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        """Gives each program one tile of one sample."""
        flat_images, flat_vectors = flatten(images, vectors)
        samples, pixels, channels = shape = flat_images[0].shape
        height, width = tiles.image_tile(
            pixels, channels, 2 * self.launch.config.size("tile_elements", _TILE_ELEMENTS)
        )
        blocks, strips = pl.cdiv(pixels, height), pl.cdiv(channels, width)

        def kernel(image_refs: Sequence[Ref], vector_refs: Sequence[Ref], result_ref: Ref) -> None:
            # Running backwards starts on what the sums read last, which is still in the L2 cache.
            sample, block, strip = tiles.unravel_program(samples, blocks, strips, backwards=True)
            tile = Tile(span(block, height), span(strip, width), (sample,))
            lines = _load_vectors(vector_refs, sample, tile.columns)
            tile.store(result_ref, f(*map(tile.load, image_refs), *lines))

        (result,) = tiles.launch_kernel(
            self.launch,
            kernel,
            [flat_images, flat_vectors],
            [ShapeDtypeStruct(shape, dtype)],
            name="group_norm_map",
            programs=samples * blocks * strips,
            warps=tiles.warps_for(height * width // 2),
        )
        return result.reshape(images[0].shape)


def _load_vectors(refs: Sequence[Ref], sample: Array, columns: Array) -> list[Array]:
    """Loads one sample's entries of `[samples, 1, channels]` vectors, as rows."""
    return [tiles.load_line(ref, sample, jnp.int32(0), columns)[None, :] for ref in refs]


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[group_norm.Outputs, Stats]:
    return group_norm.forward_with(_Passes(launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Gradients:
    return group_norm.backward_with(_Passes(launch), *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    slower_reason=untimed,
    configs=grid(tile_elements=(1024, 4096), programs_per_core=(4, 16)),
    inlining=group_norm.inlining(tiles.GENERATED),
)
