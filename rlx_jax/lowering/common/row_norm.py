"""RMS norm (Zhang and Sennrich, 2019) and layer norm (Ba et al., 2016) of the last axis.

The formulas take the means over rows as functions or values, so that each backend can supply its
own way of forming them.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.numerics import (
    SAMPLED_FRACTION,
    accumulator,
    moments,
    shifted_statistics,
)

Stats = tuple[Array, ...]
"""Holds `(rstd,)` for RMS norm and `(rstd, mean)` for layer norm. rstd is 1 / standard
deviation."""
Gradients = tuple[Array, Array | None, Array | None]
"""Holds the gradients of `x`, the scale and the bias."""
RowMean = Callable[[Callable[[Array], Array]], Array]
"""Takes `f`, and returns the mean of `f(x)` over each row, as a column."""


@dataclasses.dataclass(frozen=True)
class RowNorm:
    """The static options of a call. `center` makes it a layer norm, and `dtype` is the output's."""

    center: bool
    epsilon: float
    dtype: np.dtype
    scale_offset: float = 0.0
    """This is added to the scale, for models that store the scale's difference from 1."""

    @property
    def name(self) -> str:
        return "layer_norm" if self.center else "rms_norm"


def statistics(row_mean: RowMean, spec: RowNorm) -> Stats:
    """Returns the statistics in several passes, for backends that hold a row on chip."""
    if not spec.center:
        return (lax.rsqrt(row_mean(lambda x: x * x) + spec.epsilon),)
    # A plain mean is off by a few roundings, which a constant row would magnify by 1/√epsilon.
    rough = row_mean(lambda x: x)
    mean = rough + row_mean(lambda x: x - rough)
    return lax.rsqrt(row_mean(lambda x: jnp.square(x - mean)) + spec.epsilon), mean


def subtract_mean(x: Array, stats: Sequence[Array]) -> Array:
    return x - stats[1] if len(stats) > 1 else x


def standardize(x: Array, stats: Sequence[Array]) -> Array:
    """Returns `x_hat`, which is the output before the scale and the bias."""
    return subtract_mean(x, stats) * stats[0]


def apply_scale(values: Array, scale: Array | None, spec: RowNorm) -> Array:
    """Multiplies by the scale and its offset, if there is a scale."""
    if scale is None:
        return values
    scale = scale.astype(values.dtype)
    return values * (scale + spec.scale_offset if spec.scale_offset else scale)


def output(
    x: Array, stats: Sequence[Array], scale: Array | None, bias: Array | None, spec: RowNorm
) -> Array:
    y = apply_scale(standardize(x, stats), scale, spec)
    return y if bias is None else y + bias.astype(y.dtype)


def gradient_terms(x_hat: Array, d_hat: Array, spec: RowNorm) -> tuple[Array, ...]:
    """Returns the terms whose row means `input_gradient` needs. `d_hat` is `x_hat`'s cotangent."""
    return (d_hat * x_hat, d_hat) if spec.center else (d_hat * x_hat,)


def input_gradient(x_hat: Array, d_hat: Array, rstd: Array, means: Sequence[Array]) -> Array:
    """Returns `(d_hat - x_hat · mean(d_hat · x_hat) - mean(d_hat)) · rstd`.

    RMS norm has no `mean(d_hat)`.
    """
    # `means` has a second entry only for layer norm, just as `Stats` has.
    return subtract_mean(d_hat - x_hat * means[0], means) * rstd


def forward(
    x: Array, scale: Array | None, bias: Array | None, *, spec: RowNorm
) -> tuple[Array, Stats]:
    wide = x.astype(accumulator(x, scale, bias, spec.dtype))
    if spec.center:
        # Both moments come from one pass, about the mean of a sample. See `SAMPLED_FRACTION`.
        sample = x[..., : (x.shape[-1] + SAMPLED_FRACTION - 1) // SAMPLED_FRACTION]
        shift = lax.stop_gradient(sample.astype(wide.dtype).mean(-1, keepdims=True))
        drift, square = (term.mean(-1, keepdims=True) for term in moments(wide, shift))
        stats = shifted_statistics(shift, drift, square, spec.epsilon)
    else:
        stats = statistics(lambda f: f(wide).mean(-1, keepdims=True), spec)
    y = output(wide, stats, scale, bias, spec)
    return y.astype(spec.dtype), tuple(stat[..., 0] for stat in stats)


def recompute(
    x: Array, scale: Array | None, bias: Array | None, stats: Stats, *, spec: RowNorm
) -> Array:
    """Forms the forward's result again from its statistics, which is elementwise work."""
    columns = [stat[..., None] for stat in stats]
    return output(x.astype(stats[0].dtype), columns, scale, bias, spec).astype(spec.dtype)


def backward(
    x: Array, scale: Array | None, bias: Array | None, stats: Stats, dy: Array, *, spec: RowNorm
) -> Gradients:
    columns = [stat[..., None] for stat in stats]
    # `x_hat` is formed again from `x`, so the forward saves only one or two numbers a row.
    x_hat, dy = standardize(x.astype(stats[0].dtype), columns), dy.astype(stats[0].dtype)
    d_hat = apply_scale(dy, scale, spec)
    means = [term.mean(-1, keepdims=True) for term in gradient_terms(x_hat, d_hat, spec)]
    rows = tuple(range(x.ndim - 1))
    return (
        input_gradient(x_hat, d_hat, columns[0], means),
        None if scale is None else (dy * x_hat).sum(rows),
        None if bias is None else dy.sum(rows),
    )
