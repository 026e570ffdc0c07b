"""Group normalisation, channels last.

Forward and backward each make two passes over the image: one sums over pixels for each channel,
and one is elementwise. Groups exist only in the small arrays between the passes, so any number of
channels a group works. A backend supplies the passes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator, activate, activation_gradient
from rlx_jax.lowering.common.row_norm import Gradients, Stats

# Sums are taken about the mean of every 16th line of the image. That mean is within 4 deviations
# of the true one, so the one-pass variance loses at most 4 bits however large the mean is.
_SAMPLE_STRIDE = 16

Terms = Callable[..., tuple[Array, Array]]
Formula = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class GroupNorm:
    groups: int
    spatial_rank: int
    activation: str | None
    epsilon: float
    dtype: np.dtype


class Passes(Protocol):
    """Evaluates `f(*images, *vectors)`, with the images widened to the vectors' dtype.

    Images are `[*batch, *pixels, channels]` and vectors `[*batch, channels]`.
    """

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Sequence[Array]:
        """Both of its results, summed over the pixels."""
        ...

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        """Its result, as an image."""
        ...


class PlainPasses:
    """The passes in jnp."""

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Sequence[Array]:
        pixels = _pixel_axes(images[0], vectors[0])
        return [term.sum(pixels) for term in f(*_broadcast(images, vectors))]

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        return f(*_broadcast(images, vectors)).astype(dtype)


def _pixel_axes(image: Array, vector: Array) -> tuple[int, ...]:
    return tuple(range(vector.ndim - 1, image.ndim - 1))


def _broadcast(images: Sequence[Array], vectors: Sequence[Array]) -> list[Array]:
    pixels = _pixel_axes(images[0], vectors[0])
    wide = [image.astype(vectors[0].dtype) for image in images]
    return wide + [jnp.expand_dims(vector, pixels) for vector in vectors]


def flatten(images: Sequence[Array], vectors: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Images as `[samples, pixels, channels]` and vectors as `[samples, 1, channels]`."""
    samples, channels = math.prod(vectors[0].shape[:-1]), vectors[0].shape[-1]
    return (
        [image.reshape(samples, -1, channels) for image in images],
        [vector.reshape(samples, 1, channels) for vector in vectors],
    )


class _Groups:
    """Moves small arrays between channels and groups."""

    def __init__(self, x: Array, spec: GroupNorm) -> None:
        self.pixel_axes = tuple(range(x.ndim - 1 - spec.spatial_rank, x.ndim - 1))
        self.pixels = math.prod(x.shape[axis] for axis in self.pixel_axes)
        self.shape = (spec.groups, x.shape[-1] // spec.groups)

    def mean(self, per_channel: Array) -> Array:
        return per_channel.reshape(*per_channel.shape[:-1], *self.shape).mean(-1)

    def spread(self, per_group: Array) -> Array:
        *batch, groups = per_group.shape
        per_channel = jnp.broadcast_to(per_group[..., None], (*batch, *self.shape))
        return per_channel.reshape(*batch, groups * self.shape[1])

    def per_pixel(self, total: Array) -> Array:
        return total / jnp.asarray(self.pixels, total.dtype)


def _moments(x: Array, shift: Array) -> tuple[Array, Array]:
    return x - shift, jnp.square(x - shift)


def _statistics(passes: Passes, x: Array, wide: np.dtype, spec: GroupNorm) -> Stats:
    groups = _Groups(x, spec)
    sample = x
    if groups.pixel_axes:
        sample = lax.slice_in_dim(x, None, None, _SAMPLE_STRIDE, groups.pixel_axes[0])
    shift = lax.stop_gradient(sample.astype(wide).mean(groups.pixel_axes))
    drift, square = map(groups.per_pixel, passes.sum(_moments, [x], [shift]))

    rough = groups.mean(shift)
    offset = shift - groups.spread(rough) + drift
    correction = groups.mean(offset)
    within, between = square - drift * drift, jnp.square(offset - groups.spread(correction))
    variance = groups.mean(within + between)
    variance -= lax.stop_gradient(jnp.minimum(variance, 0))
    return lax.rsqrt(variance + spec.epsilon), rough + correction


def _coefficients(
    groups: _Groups, stats: Stats, scale: Array | None, bias: Array | None
) -> tuple[Array, Array, Array]:
    """The vectors for which the value before the activation is `(x - mean) * gain + bias`."""
    rstd, mean = map(groups.spread, stats)
    gain = rstd if scale is None else rstd * scale.astype(rstd.dtype)
    return mean, gain, jnp.broadcast_to(0 if bias is None else bias, gain.shape).astype(gain.dtype)


def forward_with(
    passes: Passes, x: Array, scale: Array | None, bias: Array | None, *, spec: GroupNorm
) -> tuple[Array, Stats]:
    def result(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
        return activate(spec.activation, (x - mean) * gain + bias)

    stats = _statistics(passes, x, accumulator(x, scale, bias, spec.dtype), spec)
    vectors = _coefficients(_Groups(x, spec), stats, scale, bias)
    return passes.map(result, [x], vectors, spec.dtype), stats


def backward_with(
    passes: Passes,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    stats: Stats,
    dy: Array,
    *,
    spec: GroupNorm,
) -> Gradients:
    def before_activation(x: Array, dy: Array, mean: Array, gain: Array, bias: Array) -> Array:
        if spec.activation is None:
            return dy
        return activation_gradient(spec.activation, (x - mean) * gain + bias, dy)

    def terms(x: Array, dy: Array, mean: Array, *affine: Array) -> tuple[Array, Array]:
        dz = before_activation(x, dy, mean, *affine)
        return dz, dz * (x - mean)

    def result(x: Array, dy: Array, *vectors: Array) -> Array:
        mean, gain, bias, slope, level = vectors
        return before_activation(x, dy, mean, gain, bias) * gain - (x - mean) * slope - level

    groups = _Groups(x, spec)
    mean, gain, _ = vectors = _coefficients(groups, stats, scale, bias)
    rstd = groups.spread(stats[0])
    dbias, moment = passes.sum(terms, [x, dy], vectors)
    dscale = moment * rstd
    slope, level = (groups.spread(groups.mean(groups.per_pixel(s * gain))) for s in (dscale, dbias))
    dx = passes.map(result, [x, dy], [*vectors, slope * rstd, level], x.dtype)
    batch = tuple(range(mean.ndim - 1))
    if groups.pixels == 0:  # The statistics of no pixels are NaN.
        dscale = jnp.zeros_like(dscale)
    return (
        dx,
        None if scale is None else dscale.sum(batch),
        None if bias is None else dbias.sum(batch),
    )


forward = functools.partial(forward_with, PlainPasses())
backward = functools.partial(backward_with, PlainPasses())
