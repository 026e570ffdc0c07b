"""The norms of convolutional networks that take no statistic over an image."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import FromParts
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.norms import layer_norm


def _with_statistics(
    x: Array, scale: Array | None, bias: Array | None, mean: Array, var: Array, *, epsilon: float
) -> Array:
    wide = accumulator(x, scale, bias, mean, var)
    gain = lax.rsqrt(var.astype(wide) + epsilon)
    # The mean is not folded into the bias, where it would cancel if it is far from 0.
    y = (x.astype(wide) - mean.astype(wide)) * (
        gain if scale is None else gain * scale.astype(wide)
    )
    return (y if bias is None else y + bias.astype(wide)).astype(x.dtype)


_batch_norm = Kernel(
    OpKind.BATCH_NORM_INFERENCE,
    "... c*, c*, c*, c*, c* -> ... c*",
    forward=_with_statistics,
    backward_kinds=(
        OpKind.BATCH_NORM_INFERENCE_BACKWARD_INPUT,
        OpKind.BATCH_NORM_INFERENCE_BACKWARD_GAMMA,
        OpKind.BATCH_NORM_INFERENCE_BACKWARD_BETA,
    ),
)
_layer_norm_2d = Kernel(
    OpKind.LAYER_NORM_2D, "... c, c, c -> ... c", forward=layer_norm, autodiff=FromParts()
)


@checked_options
def batch_norm_inference(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    epsilon: float = 1e-5,
) -> Array:
    """Applies batch norm with stored statistics: `(x - mean) / sqrt(var + epsilon) * scale + bias`.

    It is Flax's `BatchNorm` with `use_running_average=True`. Every array has a gradient.

    Args:
        x: `[..., C]`.
        scale: `[C]`, or None.
        bias: `[C]`, or None.
        mean: `[C]`.
        var: `[C]`.
        epsilon: Added to the variance.

    Returns:
        An array of the shape and dtype of `x`, computed in float32 or wider.

    Examples:
        >>> mean, var = jnp.array([1.0]), jnp.array([4.0])
        >>> batch_norm_inference(jnp.array([5.0]), None, None, mean, var, epsilon=0).tolist()
        [2.0]
    """
    sizes = Sizes("batch_norm_inference")
    x = sizes.real("x", x, "... C")
    weights = sizes.optional("scale", scale, "C"), sizes.optional("bias", bias, "C")
    statistics = sizes.real("mean", mean, "C"), sizes.real("var", var, "C")
    epsilon = checks.number(sizes.op, "epsilon", epsilon, least=0)
    return _batch_norm(x, *weights, *statistics, epsilon=epsilon)


@checked_options
def layer_norm_2d(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    channel_axis: int = -1,
) -> Array:
    """Applies layer norm over the channels of each pixel, as in ConvNeXt, on `layer_norm`'s kernel.

    Args:
        x: `[batch, height, width, channels]`.
        scale: `[channels]`, or None.
        bias: `[channels]`, or None.
        epsilon: Added to the variance.
        channel_axis: The axis of the channels. Use 1 for NCHW.

    Returns:
        An array of the shape and dtype of `x`.

    Examples:
        >>> x = jnp.array([1.0, 3.0]).reshape(1, 2, 1, 1)
        >>> layer_norm_2d(x, channel_axis=1).round(3).ravel().tolist()
        [-1.0, 1.0]
    """
    op = "layer_norm_2d"
    x = checks.floating(op, "x", x)
    checks.spatial_rank(op, x, "height, width")
    axis = checks.channel_axis(op, channel_axis, x)
    weights = (
        checks.weight(op, *pair, x.shape[axis]) for pair in (("scale", scale), ("bias", bias))
    )
    epsilon = checks.number(op, "epsilon", epsilon, least=0)
    return jnp.moveaxis(
        _layer_norm_2d(jnp.moveaxis(x, axis, -1), *weights, epsilon=epsilon), -1, axis
    )
