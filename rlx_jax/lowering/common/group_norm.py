"""Group normalisation (Wu and He, 2018), with channels last.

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

from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.numerics import (
    SAMPLED_FRACTION,
    accumulator,
    activate,
    activation_gradient,
    moments,
    shifted_statistics,
    shifted_variance,
)
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.contract import Inlining
from rlx_jax.policy.targets import expects_gpu

Terms = Callable[..., tuple[Array, Array]]
"""An elementwise function with two results, both of which `Passes.sum` adds up."""
Formula = Callable[..., Array]
Outputs = Array | tuple[Array, Array, Array]
"""The result, and with `returns_moments` the means and the variances too."""


@dataclasses.dataclass(frozen=True)
class GroupNorm:
    """The static options of a call. `dtype` is the output's."""

    groups: int
    spatial_rank: int
    activation: str | None
    epsilon: float
    dtype: np.dtype
    returns_moments: bool = False
    """Whether each group's mean and variance are further outputs, as a batch norm needs."""


class Passes(Protocol):
    """Evaluates `f(*images, *vectors)`, with the images widened to the vectors' dtype.

    Images are `[*batch, *pixels, channels]` and vectors `[*batch, channels]`.
    """

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        """Returns both results, summed over slabs of pixels, as `[2, *batch, slabs, channels]`."""
        ...

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        """Returns the result of `f`, as an image of `dtype`."""
        ...


class PlainPasses:
    """Runs the passes in jnp, with all the pixels as one slab."""

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        pixels = _pixel_axes(images[0], vectors[0])
        sums = jnp.stack([term.sum(pixels) for term in f(*_broadcast(images, vectors))])
        return sums[..., None, :]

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
    """Reshapes images to `[samples, pixels, channels]`, and vectors to `[samples, 1, channels]`."""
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

    def mean(self, sums: Array) -> Array:
        """Returns the mean over each group, from `[..., slabs, channels]` sums over its pixels."""
        total = sums.reshape(*sums.shape[:-1], *self.shape).sum((-3, -1))
        return total / jnp.asarray(self.pixels * self.shape[1], total.dtype)

    def spread(self, per_group: Array) -> Array:
        """Repeats each group's value for each of its channels."""
        *batch, groups = per_group.shape
        per_channel = jnp.broadcast_to(per_group[..., None], (*batch, *self.shape))
        return per_channel.reshape(*batch, groups * self.shape[1])


def _moments(passes: Passes, x: Array, wide: np.dtype, spec: GroupNorm) -> tuple[Array, ...]:
    """Returns a shift for each group, and the means of the `moments` about it, from one pass."""
    groups = _Groups(x, spec)
    # The moments are taken about the mean of a sample. `SAMPLED_FRACTION` says why.
    sample = x
    if groups.pixel_axes:
        sample = lax.slice_in_dim(x, None, None, SAMPLED_FRACTION, groups.pixel_axes[0])
    sample = sample.astype(wide).reshape(*sample.shape[:-1], *groups.shape)
    shift = lax.stop_gradient(sample.mean((*groups.pixel_axes, -1)))
    if spec.returns_moments:  # An infinite shift would turn an infinite mean into NaN.
        shift = jnp.where(jnp.isfinite(shift), shift, 0)
    return shift, *groups.mean(passes.sum(moments, [x], [groups.spread(shift)]))


def coefficients(
    x: Array, stats: Stats, scale: Array | None, bias: Array | None, spec: GroupNorm
) -> tuple[Array, Array, Array]:
    """Returns the vectors `mean`, `gain` and `bias` of the output `(x - mean) * gain + bias`."""
    rstd, mean = map(_Groups(x, spec).spread, stats)
    gain = rstd if scale is None else rstd * scale.astype(rstd.dtype)
    return mean, gain, jnp.broadcast_to(0 if bias is None else bias, gain.shape).astype(gain.dtype)


def before_activation(
    spec: GroupNorm, x: Array, dy: Array, mean: Array, gain: Array, bias: Array
) -> Array:
    """Returns the cotangent of the value before the activation."""
    if spec.activation is None:
        return dy
    return activation_gradient(spec.activation, (x - mean) * gain + bias, dy)


def forward_with(
    passes: Passes,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    spec: GroupNorm,
    epilogue: Attached | None = None,
) -> tuple[Outputs, Stats]:
    """Returns the outputs and the statistics, using a backend's passes."""
    shift, drift, square = _moments(passes, x, accumulator(x, scale, bias, spec.dtype), spec)
    stats = shifted_statistics(shift, drift, square, spec.epsilon)
    y = _output(passes, x, coefficients(x, stats, scale, bias, spec), spec, epilogue)
    return ((y, stats[1], shifted_variance(drift, square)) if spec.returns_moments else y), stats


def _output(
    passes: Passes, x: Array, vectors: Sequence[Array], spec: GroupNorm, epilogue: Attached | None
) -> Array:
    chain, sides = epilogue or (None, ())
    images = [x, *(side for side in sides if side.ndim > 1)]
    lines = [
        jnp.broadcast_to(side.astype(vectors[0].dtype), vectors[0].shape)
        for side in sides
        if side.ndim == 1
    ]

    def result(x: Array, *others: Array) -> Array:
        # A pass gives the images first, so the side inputs have to be put back in their order.
        whole, (mean, gain, bias, *short) = (
            list(others[: len(images) - 1]),
            others[len(images) - 1 :],
        )
        y = activate(spec.activation, (x - mean) * gain + bias)
        tiles = [(short if side.ndim == 1 else whole).pop(0) for side in sides]
        return chain.on_tiles(y, *tiles) if chain else y

    return passes.map(result, images, [*vectors, *lines], (chain or spec).dtype)


def recompute(
    x: Array, scale: Array | None, bias: Array | None, stats: Stats, *, spec: GroupNorm
) -> Array:
    """Forms the forward's result again from its statistics, which is elementwise work."""
    return _output(PlainPasses(), x, coefficients(x, stats, scale, bias, spec), spec, None)


def inlining(steps: frozenset[str]) -> Inlining:
    """Returns what these formulas can inline. A side input's gradient would be a further pass."""
    return Inlining(steps, backward_sides=frozenset())


def backward_with(
    passes: Passes,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    stats: Stats,
    dy: Array,
    *dmoments: Array,
    spec: GroupNorm,
    epilogue: Attached | None = None,
) -> Gradients:
    """Returns the gradients of `x`, the scale and the bias, using a backend's passes."""

    def pull_back(x: Array, dy: Array, mean: Array, gain: Array, bias: Array) -> Array:
        if epilogue:  # `fuse` makes an activation the chain's first step, so there is none.
            return epilogue.chain.gradients_on_tiles(dy, (x - mean) * gain + bias)[0]
        return before_activation(spec, x, dy, mean, gain, bias)

    def terms(x: Array, dy: Array, mean: Array, *affine: Array) -> tuple[Array, Array]:
        dz = pull_back(x, dy, mean, *affine)
        return dz, dz * (x - mean)

    def result(x: Array, dy: Array, *vectors: Array) -> Array:
        mean, gain, bias, slope, level = vectors
        return pull_back(x, dy, mean, gain, bias) * gain - (x - mean) * slope - level

    groups = _Groups(x, spec)
    _, gain, _ = vectors = coefficients(x, stats, scale, bias, spec)
    rstd = groups.spread(stats[0])
    sums = passes.sum(terms, [x, dy], vectors)
    # This makes them `Σ dz` and `Σ dz · x_hat`, the terms of the bias's and the scale's gradients.
    sums *= jnp.stack([jnp.ones_like(rstd), rstd])[..., None, :]
    # Every element moves its group's mean and variance. `level` and `slope` take those two effects
    # out of `dx`, and come from the same sums, so they cost no further pass.
    level, slope = groups.spread(groups.mean(sums * gain[..., None, :]))
    slope *= rstd
    if dmoments:
        # An element moves the mean by `1 / n`, and the variance by `2 (x - mean) / n`.
        count = groups.pixels * groups.shape[1]
        dmean, dvariance = (groups.spread(d) / float(count) for d in dmoments)
        level, slope = level - dmean, slope - 2 * dvariance
    if expects_gpu():  # XLA would store the first pass's `dz` in float32, and not form it again.
        vectors = lax.optimization_barrier(vectors)
    dx = passes.map(result, [x, dy], [*vectors, slope, level], x.dtype)
    if groups.pixels == 0:  # The statistics of no pixels are NaN.
        sums = jnp.zeros_like(sums)
    dbias, dscale = sums.sum(tuple(range(1, sums.ndim - 1)))
    return dx, None if scale is None else dscale, None if bias is None else dbias


forward = functools.partial(forward_with, PlainPasses())
backward = functools.partial(backward_with, PlainPasses())
