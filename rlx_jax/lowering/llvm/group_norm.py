"""Group norm, as one kernel each way. `common.group_norm` has the formulas.

A kernel sums over slabs of pixels, works out a few vectors for each sample, and goes over the
slabs again. The small steps in the middle are generated too, because XLA would compile a dozen
loops of them for every layer.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.group_norm import GroupNorm
from rlx_jax.lowering.common.numerics import shifted_statistics, shifted_variance
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm import chains
from rlx_jax.lowering.llvm.elementwise import GENERATED, Formula, on_floats
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Variable,
    block_length,
    ceil_div,
    fill,
    fma,
    loop,
    spans,
    splat,
    where,
)
from rlx_jax.lowering.llvm.language.values import FLOAT, as_value
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like

_SLAB_ELEMENTS = 2**17  # A task takes one slab of lines, which is about 512 KiB in float32.
_SLAB_LINES = 64, 1024  # The partial sums stay few, and each stays short enough to be accurate.
_FEW_CHANNELS = 64
_AHEAD = 1024  # Elements are prefetched this far ahead.
_SAMPLED = 8  # A slab's moments are taken about the mean of one line in this many.


@dataclasses.dataclass(frozen=True)
class _Image:
    """The sizes of an image as `[samples, lines, width]`, where a line is one or more pixels."""

    samples: int
    lines: int
    width: int
    channels: int
    groups: int

    @classmethod
    def of(cls, x: Array, spec: GroupNorm) -> "_Image":
        channels, pixels = x.shape[-1], math.prod(x.shape[x.ndim - 1 - spec.spatial_rank : -1])
        # Few channels would leave lanes idle. A line of 16 pixels is always whole vectors.
        joined = math.gcd(pixels, 16) if channels < _FEW_CHANNELS else 1
        samples = x.size // (pixels * channels)
        return cls(samples, pixels // joined, joined * channels, channels, spec.groups)

    def flatten(self, array: Array) -> Array:
        """Reshapes an image to these sizes, or repeats a vector for each pixel of a line."""
        if array.size < self.samples * self.lines * self.width:
            return jnp.tile(array, self.width // self.channels)
        return array.reshape(self.samples, self.lines, self.width)

    @property
    def height(self) -> int:
        """The number of lines in a slab."""
        return int(np.clip(_SLAB_ELEMENTS // self.width, *_SLAB_LINES))

    @property
    def slabs(self) -> int:
        return ceil_div(self.lines, self.height)

    @property
    def count(self) -> int:
        """The number of elements in a group."""
        return self.lines * self.width // self.groups

    def lines_in(self, slab: Index) -> Index:
        return block_length(self.lines, slab * self.height, self.height)

    def places(self, slab: Index, *images: Ref, step: int = 1) -> Iterator[tuple[Index, Span]]:
        """Loops over a slab of one sample, and fetches ahead in some of its images."""
        first = slab * self.height
        for line in loop(first, first + self.lines_in(slab), step):
            for span in spans(self.width):
                for image in images:
                    image.prefetch(line + step * ceil_div(_AHEAD, self.width), span.start)
                yield line, span

    def last_first(self, program: Program) -> Iterator[tuple[Index, Index]]:
        """Starts a second pass where the first ended, which may still be in the cache."""
        program.barrier()
        for sample, slab in program.tasks(self.samples, self.slabs):
            yield self.samples - 1 - sample, self.slabs - 1 - slab

    def columns(self) -> Iterator[tuple[Index, Index, Index]]:
        """Loops over the columns of a line, and gives each with its channel and its group."""
        for column in loop(self.width):
            channel = column % self.channels
            yield column, channel, channel // (self.channels // self.groups)

    def coefficients(self, target: Ref, stats: Sequence[Ref], weights: Sequence[Any]) -> None:
        """Writes the lines `mean`, `gain` and `bias` of the output `(x - mean) * gain + bias`."""
        (rstd, mean), (scale, bias) = stats, weights
        for column, channel, group in self.columns():
            target[0, column] = mean[group]
            target[1, column] = rstd[group] * scale[channel] if scale else rstd[group]
            target[2, column] = bias[channel] if bias else 0.0


def _as_float(count: Index) -> Any:
    return float(count) if isinstance(count, int) else as_value(count).cast("sitofp", FLOAT)


def _slab_moments(image: _Image, x: Ref, slab: Index, sums: Ref) -> None:
    """Writes a shift for each column, and the sums of the deviations from it and their squares."""
    fill(sums, 0.0)
    for line, span in image.places(slab, x, step=_SAMPLED):
        sums[0, span] += x[line, span]
    for span in spans(image.width):
        shift = sums[0, span] / _as_float(ceil_div(image.lines_in(slab), _SAMPLED))
        sums[0, span] = where(abs(shift) < math.inf, shift, 0.0)  # Or an infinite mean gives NaN.
    for line, span in image.places(slab, x):
        deviation = x[line, span] - sums[0, span]
        sums[1, span] += deviation
        sums[2, span] = fma(deviation, deviation, sums[2, span])


def _group_moments(program: Program, image: _Image, sums: Ref) -> Ref:
    """Returns a shift for each group, and the mean deviation from it and mean squared one."""
    columns, groups = program.private(3, image.width), program.private(3, image.groups)
    fill(columns, 0.0)
    fill(groups, 0.0)
    share = image.groups / (image.slabs * image.width)
    for slab in loop(image.slabs):
        for span in spans(image.width):
            columns[0, span] = fma(sums[slab, 0, span], share, columns[0, span])
    for column, _, group in image.columns():
        groups[0, group] += columns[0, column]
    for column, _, group in image.columns():
        columns[0, column] = groups[0, group]
    # Each slab's sums move from its own shift to the group's (Chan, Golub and LeVeque, 1983).
    for slab in loop(image.slabs):
        for span in spans(image.width):
            gap, total = sums[slab, 0, span] - columns[0, span], sums[slab, 1, span]
            moved = fma(gap, _as_float(image.lines_in(slab)), total)
            columns[1, span] += moved
            columns[2, span] += fma(gap, total + moved, sums[slab, 2, span])
    for column, _, group in image.columns():
        for index in (1, 2):
            groups[index, group] += columns[index, column] * (1 / image.count)
    return groups


@functools.cache
def _statistics(epsilon: float) -> Formula:
    def from_moments(shift: Array, drift: Array, square: Array) -> tuple[Array, ...]:
        return *shifted_statistics(shift, drift, square, epsilon), shifted_variance(drift, square)

    return on_floats(from_moments, 3)


def _normalize(
    program: Program,
    x: Ref,
    weights: tuple[Ref | None, ...],
    sides: list[Ref],
    y: Ref,
    stats: list[Ref],
    *,
    image: _Image,
    statistics: Formula,
    activation: Formula | None,
) -> None:
    """Generates the forward. `stats` are each group's inverse deviation, mean and variance."""
    sums = program.shared(image.samples, image.slabs, 3, image.width)
    for sample, slab in program.tasks(image.samples, image.slabs):
        _slab_moments(image, x[sample], slab, sums[sample, slab])
    program.barrier()
    for sample in program.tasks(image.samples):
        moments = _group_moments(program, image, sums[sample])
        for span in spans(image.groups):
            values = statistics(*(moments[index, span] for index in range(3)))
            for ref, value in zip(stats, values, strict=True):
                ref[sample, span] = value
        # The first slab's sums are no longer needed, and the coefficients take their place.
        image.coefficients(sums[sample, 0], [ref[sample] for ref in stats[:2]], weights)
    for sample, slab in image.last_first(program):
        own = [side if len(side.shape) == 1 else side[sample] for side in sides]
        for line, span in image.places(slab, x[sample]):
            mean, gain, bias = (sums[sample, 0, index, span] for index in range(3))
            value = (x[sample, line, span] - mean) * gain + bias
            if activation:
                (value,) = activation(value, *chains.load_sides(own, line, span))
            y[sample, line, span] = value


def forward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    spec: GroupNorm,
    epilogue: Attached | None = None,
) -> tuple[group_norm.Outputs, Stats]:
    image, sides = _Image.of(x, spec), epilogue.sides if epilogue else ()
    lines, dtype = image.flatten(x), (epilogue.chain if epilogue else spec).dtype
    y, stats = launch_kernel(
        launch,
        _normalize,
        (lines, (scale, bias), list(map(image.flatten, sides))),
        (like(lines, dtype), [floats(image.samples, spec.groups)] * 3),
        work=2 * x.size,
        image=image,
        statistics=_statistics(spec.epsilon),
        activation=chains.formula(epilogue) or chains.named_activation(spec.activation),
    )
    rstd, mean, variance = (s.reshape(*x.shape[: -1 - spec.spatial_rank], -1) for s in stats)
    y = y.reshape(x.shape)
    return ((y, mean, variance) if spec.returns_moments else y), (rstd, mean)


def _corrections(
    program: Program, image: _Image, sums: Ref, lines: Ref, rstd: Ref, dmoments: list[Ref]
) -> None:
    """Writes the `level` and `slope` of one sample, after the three coefficients in `lines`.

    The first slab's sums become the sample's own, `Σ dz` and `Σ dz · x_hat`.
    """
    groups = program.private(2, image.groups)
    fill(groups, 0.0)
    totals = sums[0].reshape(-1)
    for slab in loop(1, image.slabs):
        for span in spans(len(totals)):
            totals[span] += sums[slab].reshape(-1)[span]
    for column, _, group in image.columns():
        sums[0, 1, column] *= rstd[group]
        for index in range(2):
            groups[index, group] += sums[0, index, column] * lines[1, column]
    for column, _, group in image.columns():
        level, slope = groups[0, group], groups[1, group] * rstd[group]
        if dmoments:  # An element moves the mean by `1 / n`, the variance by `2 (x - mean) / n`.
            level, slope = level - dmoments[0][group], slope - 2.0 * dmoments[1][group]
        lines[3, column], lines[4, column] = level / float(image.count), slope / float(image.count)


def _differentiate(
    program: Program,
    x: Ref,
    weights: tuple[Ref | None, ...],
    stats: list[Ref],
    dy: Ref,
    dmoments: list[Ref],
    dx: Ref,
    dweights: list[Ref],
    *,
    image: _Image,
    pull_back: Formula | None,
) -> None:
    """Generates the backward. `dweights` are the gradients of the bias and of the scale."""
    lines = program.shared(image.samples, 5, image.width)
    sums = program.shared(image.samples, image.slabs, 2, image.width)

    def elements(sample: Index, slab: Index) -> Iterator[tuple[Index, Span, Any, Any]]:
        """Loops over a slab, with `x - mean` and the cotangent from before the activation."""
        for line, span in image.places(slab, x[sample], dy[sample]):
            centred, dz = x[sample, line, span] - lines[sample, 0, span], dy[sample, line, span]
            if pull_back:
                dz = pull_back(dz, centred * lines[sample, 1, span] + lines[sample, 2, span])[0]
            yield line, span, centred, dz

    for sample in program.tasks(image.samples):
        image.coefficients(lines[sample], [ref[sample] for ref in stats], weights)
    program.barrier()
    for sample, slab in program.tasks(image.samples, image.slabs):
        own = sums[sample, slab]
        fill(own, 0.0)
        for _, span, centred, dz in elements(sample, slab):
            own[0, span] += dz
            own[1, span] = fma(dz, centred, own[1, span])
    program.barrier()
    for sample in program.tasks(image.samples):
        own = [ref[sample] for ref in dmoments]
        _corrections(program, image, sums[sample], lines[sample], stats[0][sample], own)
    for sample, slab in image.last_first(program):
        for line, span, centred, dz in elements(sample, slab):
            gain, level, slope = (lines[sample, index, span] for index in (1, 3, 4))
            dx[sample, line, span] = dz * gain - centred * slope - level
    for _ in program.tasks(1):
        for span in spans(image.channels):
            totals = [Variable(splat(0.0)) for _ in dweights]
            for sample in loop(image.samples):
                for first in loop(0, image.width, image.channels):
                    for index, total in enumerate(totals):
                        total.value += sums[sample, 0, index, span + first]
            for gradient, total in zip(dweights, totals, strict=True):
                gradient[span] = total.value


def backward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    stats: Stats,
    dy: Array,
    *dmoments: Array,
    spec: GroupNorm,
    epilogue: Attached | None = None,
) -> Gradients:
    image = _Image.of(x, spec)
    stats_of, dmoments_of = (
        [a.reshape(-1, spec.groups) for a in each] for each in (stats, dmoments)
    )
    lines = image.flatten(x)
    dx, (dbias, dscale) = launch_kernel(
        launch,
        _differentiate,
        (lines, (scale, bias), stats_of, image.flatten(dy), dmoments_of),
        (like(lines), [floats(image.channels)] * 2),
        work=4 * x.size,
        image=image,
        pull_back=chains.formula(epilogue, gradient=True)
        or chains.named_activation(spec.activation, gradient=True),
    )
    return dx.reshape(x.shape), None if scale is None else dscale, None if bias is None else dbias


LOWERING = Lowering(forward, backward, inlining=group_norm.inlining(GENERATED))
