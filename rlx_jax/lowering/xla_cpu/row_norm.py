"""RMS and layer norm with their reductions as matrix-vector products, which XLA:CPU runs fast."""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.xla_cpu.chunks import in_chunks


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _layer_statistics(x: Array, spec: RowNorm) -> Stats:
    """One pass, and three more only if a row's mean would cost its variance over 4 bits."""

    def careful() -> Stats:
        wide = x.astype(jnp.float32)
        exact = formulas.statistics(lambda f: f(wide).mean(-1, keepdims=True), spec)
        return tuple(jnp.where(safe, *pair) for pair in zip(quick, exact, strict=True))

    wide = x.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    variance = (wide * wide).mean(-1, keepdims=True) - mean * mean
    safe = (mean * mean <= 16 * variance) & (variance < jnp.inf)
    quick = lax.rsqrt(variance + spec.epsilon), mean
    return lax.cond(safe.all(), lambda: quick, careful)


def forward(
    launch: Launch, x: Array, scale: Array | None, bias: Array | None, *, spec: RowNorm
) -> tuple[Array, Stats]:
    if not spec.center:
        return formulas.forward(x, scale, bias, spec=spec)  # Already one pass.
    stats = _layer_statistics(x, spec)
    y = formulas.output(x.astype(jnp.float32), stats, scale, bias, spec)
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
    gain = formulas.scaled(jnp.ones(width, jnp.float32), scale, spec)

    def reductions(x: Array, dy: Array, *stats: Array) -> tuple[list[Array], list[Array]]:
        dy = dy.astype(jnp.float32)
        centered = formulas.centered(x.astype(jnp.float32), [stat[:, None] for stat in stats])
        product = lax.optimization_barrier(dy * centered)
        means = [_dot(product, gain) * stats[0] / width]
        if spec.center:
            means.append(_dot(dy, gain) / width)
        return [_dot(stats[0], product), dy.sum(0)], means

    rows = [x.reshape(-1, width), dy.reshape(-1, width), *(stat.ravel() for stat in stats)]
    (dscale, dbias), means = in_chunks(reductions, rows, 0, launch.target)

    columns = [stat[..., None] for stat in stats]
    means = [mean.reshape(columns[0].shape) for mean in means]
    x_hat = formulas.normalized(x.astype(jnp.float32), columns)
    dx = formulas.input_gradient(x_hat, dy.astype(jnp.float32) * gain, columns[0], means)
    return dx, None if scale is None else dscale, None if bias is None else dbias
