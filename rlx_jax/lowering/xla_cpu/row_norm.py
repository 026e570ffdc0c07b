"""RMS and layer norm with their reductions as matrix-vector products, which XLA:CPU runs fast."""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.norm_variants import with_adaptive_weights, with_residual
from rlx_jax.lowering.common.numerics import moments
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.xla_cpu.chunks import in_chunks
from rlx_jax.lowering.xla_cpu.fusion import disguise
from rlx_jax.policy.configs import grid

_WIDEST_ONE_PASS = 8192  # At worst, a one-pass variance magnifies rounding by half the width.


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _shift(x: Array) -> Array:
    """Returns a rough centre of each row, as the median of three of its values.

    A longer sample would cost a pass of its own.
    """
    a, b, c = (
        x[..., i : i + 1].astype(jnp.float32) for i in (0, x.shape[-1] // 2, x.shape[-1] - 1)
    )
    # The rounding is harmless. It keeps the slices in one loop, out of the fusion that follows.
    return lax.reduce_precision(jnp.clip(c, jnp.minimum(a, b), jnp.maximum(a, b)), 8, 22)


def forward(
    launch: Launch, x: Array, scale: Array | None, bias: Array | None, *, spec: RowNorm
) -> tuple[Array, Stats]:
    if not spec.center:
        return formulas.forward(x, scale, bias, spec=spec)  # Already one pass.
    wide, shift = x.astype(jnp.float32), _shift(x)
    if not launch.training and x.shape[-1] <= _WIDEST_ONE_PASS:
        # With no statistics to return, XLA makes this one loop that reads x once.
        rest, squares = moments(wide, shift)
        drift, square = rest.mean(-1, keepdims=True), squares.mean(-1, keepdims=True)
        rstd = lax.rsqrt(jnp.maximum(square - drift * drift, 0) + spec.epsilon)
        return formulas.output(rest, [rstd, drift], scale, bias, spec).astype(spec.dtype), ()
    # Otherwise the variance takes a second pass, about the true mean.
    mean = shift + (wide - shift).mean(-1, keepdims=True)
    variance = jnp.square(wide - disguise(mean)).mean(-1, keepdims=True)
    stats = lax.rsqrt(variance + spec.epsilon), mean
    y = formulas.output(wide, stats, scale, bias, spec)
    return y.astype(spec.dtype), tuple(stat[..., 0] for stat in stats)


def backward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    stats: Stats,
    dy: Array,
    *,
    spec: RowNorm,
) -> Gradients:
    width = x.shape[-1]
    gain = formulas.apply_scale(jnp.ones(width, jnp.float32), scale, spec)

    def reductions(x: Array, dy: Array, *stats: Array) -> tuple[list[Array], list[Array]]:
        dy = dy.astype(jnp.float32)
        centered = formulas.subtract_mean(x.astype(jnp.float32), [stat[:, None] for stat in stats])
        # This is summed along the rows for `dx`, and down the columns for the scale. rstd is
        # constant in a row, so it can be applied outside the one sum and as the other's weights.
        product = lax.optimization_barrier(dy * centered)
        means = [_dot(product, gain) * stats[0] / width]
        if spec.center:
            means.append(_dot(dy, gain) / width)
        return [_dot(stats[0], product), dy.sum(0)], means

    rows = [x.reshape(-1, width), dy.reshape(-1, width), *(stat.ravel() for stat in stats)]
    (dscale, dbias), means = in_chunks(reductions, rows, 0, launch)

    columns = [stat[..., None] for stat in stats]
    means = [mean.reshape(columns[0].shape) for mean in means]
    x_hat = formulas.standardize(x.astype(jnp.float32), columns)
    dx = formulas.input_gradient(x_hat, dy.astype(jnp.float32) * gain, columns[0], means)
    return dx, None if scale is None else dscale, None if bias is None else dbias


LOWERING = Lowering(forward, backward, configs=grid(elements_per_core=(2**14, 2**16)))
RESIDUAL = with_residual(LOWERING, adds=False)
ADAPTIVE = with_adaptive_weights(LOWERING)
