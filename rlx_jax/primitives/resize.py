"""Resizing of images and volumes."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import Linear
from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import interpolate, resize
from rlx_jax.lowering.natives import mosaic_gpu, mosaic_tpu, triton, xla_cpu
from rlx_jax.policy.options import checked_options, integer

# Each output pixel reads one input pixel, so every axis may be sharded.
_resize = Kernel(
    OpKind.RESIZE_NEAREST_2X,
    "... height* width* channels* -> ... height* width* channels*",
    forward=resize.forward,
    autodiff=Linear(transpose=resize.backward),
    natives=(xla_cpu.resize, mosaic_gpu.resize, triton.resize, mosaic_tpu.resize),
)
_interpolate = Kernel(
    OpKind.INTERPOLATE_3D,
    "... depth height width channels* -> ... z y x channels*",
    forward=interpolate.forward,
    autodiff=Linear(transpose=interpolate.backward),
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
    checks.spatial_rank(op, x, "height, width")
    axis = checks.channel_axis(op, channel_axis, x)
    return jnp.moveaxis(_resize(jnp.moveaxis(x, axis, -1)), -1, axis)


@checked_options
def interpolate_3d(x: ArrayLike, size: Sequence[int], *, channel_axis: int = -1) -> Array:
    """Resizes volumes by taking the nearest voxel, as PyTorch's `interpolate` does.

    Along each axis, output `i` is input `floor(i · old / new)`. `jax.image.resize` samples at the
    centres, and so agrees only where a size grows by a whole factor.

    Args:
        x: `[batch, depth, height, width, channels]`, of any dtype.
        size: The new depth, height and width.
        channel_axis: The axis of the channels. Use 1 for NCDHW.

    Returns:
        `[batch, *size, channels]`, with the dtype and the channel axis of `x`.

    Examples:
        >>> interpolate_3d(jnp.array([1, 2]).reshape(1, 1, 1, 2, 1), (1, 1, 5)).ravel().tolist()
        [1, 1, 1, 2, 2]
    """
    op = "interpolate_3d"
    x = jnp.asarray(x)
    checks.spatial_rank(op, x, "depth, height, width")
    axis = checks.channel_axis(op, channel_axis, x)
    volumes = jnp.moveaxis(x, axis, -1)
    old, new = volumes.shape[1:4], tuple(integer(op, "size", n) for n in np.ravel(size))
    if len(new) != 3 or not all(isinstance(n, int) and n > 0 for n in (*old, *new)):
        raise ValueError(
            f"{op}: both sizes must be three static, positive numbers, but got {old} to {size!r}. "
            "Pass size=(depth, height, width)."
        )
    return jnp.moveaxis(_interpolate(volumes, old=old, new=new), -1, axis)
