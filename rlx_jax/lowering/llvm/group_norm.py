"""Group norm: the two passes over an image that the common formulas ask of a backend."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.elementwise import GENERATED, Formula, on_floats
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    block_length,
    ceil_div,
    fill,
    loop,
    spans,
)
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like

_SLAB_ELEMENTS = 2**17  # A task takes one slab of pixels, which is about 512 KiB in float32.
_SLAB_PIXELS = 64, 1024  # The partial sums stay few, and each stays short enough to be accurate.
_FEW_CHANNELS = 64
_AHEAD = 1024  # Elements are prefetched this far ahead.


def _slab(channels: int) -> int:
    """Returns the number of pixels in a slab."""
    return int(np.clip(_SLAB_ELEMENTS // channels, *_SLAB_PIXELS))


def _results(
    f: Formula, images: list[Ref], vectors: list[Ref], sample: Index, slab: Index
) -> Iterator[tuple[Index, Span, list[Value]]]:
    """Loops over a slab of pixels, and gives the formula's results at each place."""
    _, pixels, channels = images[0].shape
    first = slab * _slab(channels)
    for pixel in loop(first, first + block_length(pixels, first, _slab(channels))):
        for span in spans(channels):
            for image in images:
                image.prefetch(sample, pixel + ceil_div(_AHEAD, channels), span.start)
            own = [image[sample, pixel, span] for image in images]
            yield pixel, span, f(*own, *(vector[sample, 0, span] for vector in vectors))


def _sum(program: Program, images: list[Ref], vectors: list[Ref], sums: Ref, *, f: Formula) -> None:
    for sample, slab in program.tasks(*sums.shape[1:3]):
        # Each slab has sums of its own, so no two tasks add to the same element.
        own = [sums[index, sample, slab] for index in range(2)]
        for total in own:
            fill(total, 0.0)
        for _, span, terms in _results(f, images, vectors, sample, slab):
            for total, term in zip(own, terms, strict=True):
                total[span] += term


def _map(program: Program, images: list[Ref], vectors: list[Ref], y: Ref, *, f: Formula) -> None:
    samples, slabs = len(y), ceil_div(y.shape[1], _slab(y.shape[2]))
    for sample, slab in program.tasks(samples, slabs):
        # It starts where the pass before ended, which may still be in the cache.
        sample, slab = samples - 1 - sample, slabs - 1 - slab
        for pixel, span, (value,) in _results(f, images, vectors, sample, slab):
            y[sample, pixel, span] = value


def _in_lines(images: Sequence[Array], vectors: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Flattens the arrays, with a line of the image for each pixel or for several."""
    images, vectors = group_norm.flatten(images, vectors)
    samples, pixels, channels = images[0].shape
    # Few channels would leave lanes idle. A line of 16 pixels is always whole vectors.
    joined = math.gcd(pixels, 16) if channels < _FEW_CHANNELS else 1
    lines = [image.reshape(samples, -1, joined * channels) for image in images]
    return lines, [jnp.tile(vector, joined) for vector in vectors]


@dataclasses.dataclass(frozen=True)
class _Passes:
    """Implements `common.group_norm.Passes`, with one generated kernel for each pass."""

    launch: Launch

    def sum(self, f: group_norm.Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        operands, (*batch, channels) = _in_lines(images, vectors), vectors[0].shape
        samples, lines, width = operands[0][0].shape
        sums = floats(2, samples, ceil_div(lines, _slab(width)), width)
        # The pixels that share a line come back as further slabs.
        return self._run(_sum, f, operands, sums).reshape(2, *batch, -1, channels)

    def map(
        self,
        f: group_norm.Formula,
        images: Sequence[Array],
        vectors: Sequence[Array],
        dtype: np.dtype,
    ) -> Array:
        operands = _in_lines(images, vectors)
        return self._run(_map, f, operands, like(operands[0][0], dtype)).reshape(images[0].shape)

    def _run(
        self,
        body: Callable[..., None],
        f: Callable[..., object],
        operands: tuple[list[Array], ...],
        result: ShapeDtypeStruct,
    ) -> Array:
        formula, work = on_floats(f, sum(map(len, operands))), sum(a.size for a in operands[0])
        return launch_kernel(self.launch, body, operands, [result], work=work, f=formula)[0]


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[group_norm.Outputs, Stats]:
    return group_norm.forward_with(_Passes(launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Gradients:
    return group_norm.backward_with(_Passes(launch), *inputs, **attrs)


LOWERING = Lowering(forward, backward, inlining=group_norm.inlining(GENERATED))
