"""Convolutions of images and of signals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common import partitioned_conv as overlap_save
from rlx_jax.lowering.natives import llvm, xla_cpu
from rlx_jax.policy.options import checked_options, integer

_LARGEST_BLOCK = 8192


def _signature(*, linear_map: affine.Convolution, activation: str | None) -> str:
    # With groups, which inputs an output channel reads depends on its index, so that axis cannot be
    # sharded.
    features = "o*" if linear_map.groups == 1 else "o"
    result = f"b* y x {features}"
    return (
        f"b* h w c, kh kw i {features}, {features}, {result} -> {result}"
        + f" | {result}" * bool(activation)
    )


def _public_options(*, linear_map: affine.Convolution, activation: str | None) -> dict[str, object]:
    return {
        "activation": activation,
        "strides": linear_map.strides,
        "padding": linear_map.padding,
        "kernel_dilation": linear_map.dilation,
        "feature_group_count": linear_map.groups,
    }


# The operands are `(x, kernel, bias, residual)`. With an activation, its input is saved.
_conv = Kernel(
    OpKind.FUSED_CONV_BIAS_ACT,
    _signature,
    forward=affine.forward,
    autodiff=WithResiduals(affine.backward),
    natives=(llvm.convolution, xla_cpu.convolution),
    absorbs=OpCaps.ELEMENTWISE,
    public_options=_public_options,
    backward_kinds=(OpKind.CONV_2D_BACKWARD_INPUT, OpKind.CONV_2D_BACKWARD_WEIGHT),
)
# This is uniformly partitioned overlap-save. JAX differentiates its FFTs.
_partitioned = Kernel(OpKind.PARTITIONED_CONV, "... l, m -> ... n", forward=overlap_save.forward)


def _pair(op: str, name: str, value: Any) -> tuple[int, ...]:
    """Returns an option as one positive integer each for height and width."""
    items = list(value) if np.ndim(value) else [1 if value is None else value] * 2
    if len(items) != 2 or any(integer(op, name, item) < 1 for item in items):
        raise ValueError(
            f"{op}: {name} must be a positive integer, or one each for height and width, but got "
            f"{value!r}."
        )
    return tuple(map(int, items))


def _padding(
    op: str, padding: Any, image: Sequence[int], window: Sequence[int], strides: Sequence[int]
) -> Any:
    """Returns any of Flax's spellings of padding as `(before, after)` for height and width."""
    if isinstance(padding, str) and padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
        return tuple(lax.padtype_to_pads(image, window, strides, padding.upper()))
    padding = padding.tolist() if isinstance(padding, np.ndarray) else padding
    sides = padding if isinstance(padding, Sequence) else [padding] * 2
    pairs = [tuple(side) if isinstance(side, Sequence) else (side, side) for side in sides]
    if isinstance(padding, str) or [len(pair) for pair in pairs] != [2, 2]:
        raise ValueError(
            f"{op}: padding must be 'SAME', 'SAME_LOWER', 'VALID', a number, or a number or "
            f"(before, after) each for height and width, but got {padding!r}. For other modes, use "
            "jnp.pad and 'VALID'."
        )
    return tuple(tuple(integer(op, "padding", n) for n in pair) for pair in pairs)


def checked_convolution(
    sizes: Sizes, strides: Any, padding: Any, kernel_dilation: Any, feature_group_count: int
) -> affine.Convolution:
    """Checks Flax's options against the sizes of an image and a kernel, and notes the result's."""
    op, x, kernel = sizes.op, sizes.shape("B H W C"), sizes.shape("height width I O")
    sizes.require_some("height", "width", "I", "O")
    groups = checks.count(op, "feature_group_count", feature_group_count)
    if groups * sizes["I"] != sizes["C"] or sizes["O"] % groups:
        raise ValueError(
            f"{op}: with feature_group_count={groups}, x must have that many times the kernel's "
            f"input channels, and it must divide the output channels, but x is {x} and the "
            f"kernel {kernel}. Images are [B, H, W, C] and kernels [height, width, in, out]."
        )
    strides, dilation = _pair(op, "strides", strides), _pair(op, "kernel_dilation", kernel_dilation)
    window = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=False)]
    pads = _padding(op, padding, x[1:3], window, strides)
    for name, size, pad, reach, step in zip("YX", x[1:3], pads, window, strides, strict=True):
        count = (size + sum(pad) - reach) // step + 1
        sizes[name] = max(count, 0) if isinstance(count, int) else count
    return affine.Convolution(strides, pads, dilation, groups)


@checked_options
def fused_conv_bias_act(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | tuple[int, int]] = "SAME",
    activation: str | None = None,
    kernel_dilation: int | Sequence[int] = 1,
    feature_group_count: int = 1,
    residual: ArrayLike | None = None,
) -> Array:
    """Computes a 2D convolution with its epilogue, `activation(conv(x, kernel) + bias + residual)`.

    The options are those of Flax's `Conv`, and channels are last.

    Args:
        x: `[B, H, W, C]`.
        kernel: `[height, width, C // feature_group_count, O]`.
        bias: `[O]`.
        strides: One number, or one each for height and width.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, a number, or a number or `(before, after)`
            each for height and width.
        activation: None, or a name that `fused_matmul_bias_act` takes.
        kernel_dilation: The spacing of the kernel's taps, given like `strides`.
        feature_group_count: How many groups the channels are split into.
        residual: An array of the result's shape, which is added before the activation.

    Returns:
        `[B, H', W', O]`, in the dtype of `x`.
    """
    op = "fused_conv_bias_act"
    sizes = Sizes(op)
    x, kernel = sizes.real("x", x, "B H W C"), sizes.real("kernel", kernel, "height width I O")
    linear_map = checked_convolution(sizes, strides, padding, kernel_dilation, feature_group_count)
    return _conv(
        x,
        kernel,
        sizes.optional("bias", bias, "O"),
        sizes.optional("residual", residual, "B Y X O"),
        linear_map=linear_map,
        activation=checks.activation(op, activation),
    )


@checked_options
def partitioned_conv(x: ArrayLike, response: ArrayLike, *, block: int | None = None) -> Array:
    """Convolves signals with a long impulse response, by FFTs of blocks.

    It equals `numpy.convolve(x, response, "full")` along the last axis.

    Args:
        x: `[..., L]`.
        response: `[M]`.
        block: The length of each part of the response, rounded up to a power of two. It changes
            only the cost. By default it is `M`, up to 8,192.

    Returns:
        `[..., L + M - 1]`, in the dtype of `x`.
    """
    op = "partitioned_conv"
    sizes = Sizes(op)
    x, response = sizes.real("x", x, "... L"), sizes.real("response", response, "M")
    sizes.require_some("L", "M")
    block = (
        min(len(response), _LARGEST_BLOCK) if block is None else checks.count(op, "block", block)
    )
    return _partitioned(x, response, block=1 << (block - 1).bit_length())
