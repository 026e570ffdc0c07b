"""Image resizing."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import Linear
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import resize
from rlx_jax.lowering.natives import mosaic_gpu, mosaic_tpu, triton, xla_cpu
from rlx_jax.policy.options import checked_options

# Each output pixel reads one input pixel, so every axis may be sharded.
_resize = Kernel(
    OpKind.RESIZE_NEAREST_2X,
    "... height* width* channels* -> ... height* width* channels*",
    forward=resize.forward,
    autodiff=Linear(transpose=resize.backward),
    natives=(xla_cpu.resize, mosaic_gpu.resize, triton.resize, mosaic_tpu.resize),
)


@checked_options
def resize_nearest_2x(x: ArrayLike, *, channel_axis: int = -1) -> Array:
    """Doubles the height and width of images by repeating each pixel.

    It is `y[n, i, j, c] = x[n, i // 2, j // 2, c]`, and equals `jax.image.resize(..., "nearest")`.
    The gradient sums each 2×2 block, in float32 or wider.

    Args:
        x: `[batch, height, width, channels]`, of any dtype.
        channel_axis: The axis of the channels. Use 1 for NCHW.

    Returns:
        `[batch, 2 * height, 2 * width, channels]`, with the dtype and the channel axis of `x`.

    Raises:
        ValueError: If `x` does not have four axes.

    Examples:
        >>> resize_nearest_2x(jnp.array([1, 2]).reshape(1, 1, 2, 1))[0, :, :, 0].tolist()
        [[1, 1, 2, 2], [1, 1, 2, 2]]
    """
    op = "resize_nearest_2x"
    x = jnp.asarray(x)
    if x.ndim != 4:
        raise ValueError(
            f"{op}: x must have 4 dimensions (batch, height, width and channels), but has shape "
            f"{x.shape}. Add a batch axis with x[None], or use jax.vmap for further ones."
        )
    axis = checks.channel_axis(op, channel_axis, x)
    return jnp.moveaxis(_resize(jnp.moveaxis(x, axis, -1)), -1, axis)
