"""Group norm's two passes, whose programs split the pixels so that one image can fill the GPU."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.group_norm import Formula, Terms, flatten
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu.blocks import USUAL, Span, Tiling
from rlx_jax.lowering.mosaic_gpu.formulas import GENERATED, compute
from rlx_jax.lowering.mosaic_gpu.launching import launch_kernel, unsupported_reason
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Line
from rlx_jax.lowering.pallas import Ref, like, untimed
from rlx_jax.policy.configs import grid

_PROGRAMS_PER_CORE = 4


class _Passes:
    """Implements `common.group_norm.Passes`.

    A program goes down a slab of one sample's pixels. It keeps the same channels throughout, so it
    loads the vectors once, and can sum in registers.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        """Has each slab write its own sums, which XLA adds up, so that no atomics are needed."""
        inputs, tiling = self._cut(images, vectors)
        registers = tiling.registers

        def kernel(sample: Array, slab: Array, piece: Array, refs: Any, sums_ref: Ref) -> None:
            def sweep(columns: Span, _: None) -> None:
                def add(rows: Span, totals: list[Array]) -> list[Array]:
                    block = tiling.block(rows, columns, sample)
                    terms = compute(registers, f, *map(block.load, refs[0]), *lines)
                    pairs = zip(totals, terms, strict=True)
                    return [total + block.without_overlap(term, DOWN) for total, term in pairs]

                first = tiling.block(tiling.down.span(0), columns)
                lines = first.per_column(refs[1], sample, 0)
                for index, total in enumerate(tiling.down.fold(slab, add, [registers.full(0)] * 2)):
                    line = Line(total.sum(DOWN), ACROSS)
                    first.store_line(sums_ref, index, sample, slab, line=line)

            tiling.across.fold(piece, sweep)

        (samples, _, channels), slabs = inputs[0][0].shape, tiling.down.programs
        output = ShapeDtypeStruct((2, samples, slabs, channels), jnp.float32)
        options = {"name": "group_norm_sums", "grid": (samples, *tiling.grid)}
        (sums,) = launch_kernel(self.launch, kernel, [inputs], [output], **options)
        return sums.reshape(2, *vectors[0].shape[:-1], slabs, channels)

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        inputs, tiling = self._cut(images, vectors)

        def kernel(sample: Array, slab: Array, piece: Array, refs: Any, result_ref: Ref) -> None:
            def sweep(columns: Span, _: None) -> None:
                def write(rows: Span, _: None) -> None:
                    block = tiling.block(rows, columns, sample)
                    tiles = map(block.load, refs[0])
                    block.store(result_ref, compute(tiling.registers, f, *tiles, *lines))

                lines = tiling.block(tiling.down.span(0), columns).per_column(refs[1], sample, 0)
                tiling.down.fold(slab, write)

            tiling.across.fold(piece, sweep)

        output = like(inputs[0][0], dtype)
        options = {"name": "group_norm_map", "grid": (output.shape[0], *tiling.grid)}
        (result,) = launch_kernel(self.launch, kernel, [inputs], [output], **options)
        return result.reshape(images[0].shape)

    def _cut(self, images: Sequence[Array], vectors: Sequence[Array]) -> tuple[Any, Tiling]:
        inputs = flatten(images, vectors)
        samples, *shape = inputs[0][0].shape
        # Tiles are narrow, because the backward holds five vectors beside two images.
        tiling = Tiling.of(self.launch, shape, images, USUAL, sums_down=True)
        return inputs, tiling.in_slabs(self.launch.resident_programs(_PROGRAMS_PER_CORE) // samples)


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[group_norm.Outputs, Stats]:
    return group_norm.forward_with(_Passes(launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Gradients:
    return group_norm.backward_with(_Passes(launch), *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=untimed,
    configs=grid(programs_per_core=(2, 8)),
    inlining=group_norm.inlining(GENERATED),
)
