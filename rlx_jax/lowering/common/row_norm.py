"""RMS and layer normalisation of the last axis.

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
"""`(rstd,)` for RMS norm and `(rstd, mean)` for layer norm, where rstd is 1 / deviation."""
Gradients = tuple[Array, Array | None, Array | None]
RowMean = Callable[[Callable[[Array], Array]], Array]
"""Given `f`, the mean of `f(x)` over each row, as a column."""


@dataclasses.dataclass(frozen=True)
class RowNorm:
    center: bool
    epsilon: float
    dtype: np.dtype
    scale_offset: float = 0.0

    @property
    def name(self) -> str:
        return "layer_norm" if self.center else "rms_norm"


def statistics(row_mean: RowMean, spec: RowNorm) -> Stats:
    """For backends that hold a row on chip, where a second look at it is cheap."""
    if not spec.center:
        return (lax.rsqrt(row_mean(lambda x: x * x) + spec.epsilon),)
    # A plain mean is off by a few roundings, which a constant row would magnify by 1/√epsilon.
    rough = row_mean(lambda x: x)
    mean = rough + row_mean(lambda x: x - rough)
    return lax.rsqrt(row_mean(lambda x: jnp.square(x - mean)) + spec.epsilon), mean


def centered(x: Array, stats: Sequence[Array]) -> Array:
    return x - stats[1] if len(stats) > 1 else x


def normalized(x: Array, stats: Sequence[Array]) -> Array:
    return centered(x, stats) * stats[0]


def scaled(values: Array, scale: Array | None, spec: RowNorm) -> Array:
    if scale is None:
        return values
    scale = scale.astype(values.dtype)
    return values * (scale + spec.scale_offset if spec.scale_offset else scale)


def output(
    x: Array, stats: Sequence[Array], scale: Array | None, bias: Array | None, spec: RowNorm
) -> Array:
    y = scaled(normalized(x, stats), scale, spec)
    return y if bias is None else y + bias.astype(y.dtype)


def gradient_terms(x_hat: Array, d_hat: Array, spec: RowNorm) -> tuple[Array, ...]:
    """The products whose row means `input_gradient` needs. `d_hat` is the cotangent of `x_hat`."""
    return (d_hat * x_hat, d_hat) if spec.center else (d_hat * x_hat,)


def input_gradient(x_hat: Array, d_hat: Array, rstd: Array, means: Sequence[Array]) -> Array:
    return centered(d_hat - x_hat * means[0], means) * rstd


def forward(
    x: Array, scale: Array | None, bias: Array | None, *, spec: RowNorm
) -> tuple[Array, Stats]:
    wide = x.astype(accumulator(x, scale, bias, spec.dtype))
    if spec.center:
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
    x_hat, dy = normalized(x.astype(stats[0].dtype), columns), dy.astype(stats[0].dtype)
    d_hat = scaled(dy, scale, spec)
    means = [term.mean(-1, keepdims=True) for term in gradient_terms(x_hat, d_hat, spec)]
    rows = tuple(range(x.ndim - 1))
    return (
        input_gradient(x_hat, d_hat, columns[0], means),
        None if scale is None else (dy * x_hat).sum(rows),
        None if bias is None else dy.sum(rows),
    )
