"""Matmuls and convolutions from int8 to int8."""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.affine import Convolution
from rlx_jax.lowering.common.quant import integer_products
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.convolutions import checked_convolution
from rlx_jax.primitives.quant.arguments import of_dtype


def _conv_signature(*, geometry: Convolution, **_: object) -> str:
    # With groups, which inputs an output channel reads depends on its index.
    features = "o*" if geometry.groups == 1 else "o"
    return f"b* h w c, kh kw i {features}, {features} -> b* y x {features}"


def _conv_options(*, geometry: Convolution, **others: object) -> dict[str, object]:
    return others | {
        "strides": geometry.strides,
        "padding": geometry.padding,
        "kernel_dilation": geometry.dilation,
        "feature_group_count": geometry.groups,
    }


_matmul = Kernel(OpKind.Q_MATMUL, "... k, k n*, n* -> ... n*", forward=integer_products.matmul)
_conv = Kernel(
    OpKind.Q_CONV_2D,
    _conv_signature,
    forward=integer_products.convolution,
    public_options=_conv_options,
)


def _requantization(op: str, multiplier: float, *zero_points: int) -> dict[str, object]:
    """Checks the options that both ops have, and returns them as a kernel's attributes."""
    if checks.number(op, "multiplier", multiplier) <= 0:
        raise ValueError(
            f"{op}: multiplier must be positive, but got {multiplier!r}. Pass "
            "x_scale * kernel_scale / output_scale."
        )
    for name, value in zip(("x", "kernel", "output"), zero_points, strict=True):
        if not -128 <= value <= 127:
            raise ValueError(
                f"{op}: {name}_zero_point must be from -128 to 127, but got {value}. Subtract 128 "
                "from one that was made for uint8."
            )
    return {"multiplier": multiplier, "zero_points": zero_points}


@checked_options
def q_matmul(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    multiplier: float,
    x_zero_point: int = 0,
    kernel_zero_point: int = 0,
    output_zero_point: int = 0,
) -> Array:
    """Computes an int8 dense layer: `clip(round(multiplier · sum) + output_zero_point, -128, 127)`.

    The sum is `(x - x_zero_point) @ (kernel - kernel_zero_point) + bias`, in int32. The result is
    exactly that of a float64 product with `multiplier`, with ties rounded away from zero.

    Args:
        x: int8, `[..., K]`.
        kernel: int8, `[K, N]`.
        bias: int32, `[N]`, in units of `x_scale · kernel_scale`.
        multiplier: `x_scale · kernel_scale / output_scale`.
        x_zero_point: The level of `x` that stands for 0.
        kernel_zero_point: The same for the kernel.
        output_zero_point: The same for the result.

    Returns:
        int8, `[..., N]`.

    Examples:
        >>> q_matmul(jnp.int8([[1, 2]]), jnp.int8([[1, -1], [2, -2]]), multiplier=0.5).tolist()
        [[3, -3]]
    """
    sizes = Sizes("q_matmul")
    x = of_dtype(sizes, "x", x, "... K", "int8")
    kernel = of_dtype(sizes, "kernel", kernel, "K N", "int8")
    bias = None if bias is None else of_dtype(sizes, "bias", bias, "N", "int32")
    zero_points = x_zero_point, kernel_zero_point, output_zero_point
    return _matmul(x, kernel, bias, **_requantization(sizes.op, multiplier, *zero_points))


@checked_options
def q_conv_2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    multiplier: float,
    x_zero_point: int = 0,
    kernel_zero_point: int = 0,
    output_zero_point: int = 0,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | tuple[int, int]] = "SAME",
    kernel_dilation: int | Sequence[int] = 1,
    feature_group_count: int = 1,
) -> Array:
    """Computes an int8 2D convolution, which sums and rounds exactly as `q_matmul` does.

    The geometry's options are those of Flax's `Conv`. Padding adds nothing to a sum.

    Args:
        x: int8, `[B, H, W, C]`.
        kernel: int8, `[height, width, C // feature_group_count, O]`.
        bias: int32, `[O]`, in units of `x_scale · kernel_scale`.
        multiplier: `x_scale · kernel_scale / output_scale`.
        x_zero_point: The level of `x` that stands for 0.
        kernel_zero_point: The same for the kernel.
        output_zero_point: The same for the result.
        strides: One number, or one each for height and width.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, a number, or a number or `(before, after)`
            each for height and width.
        kernel_dilation: The spacing of the kernel's taps, given like `strides`.
        feature_group_count: How many groups the channels are split into.

    Returns:
        int8, `[B, H', W', O]`.

    Examples:
        >>> x, kernel = jnp.full((1, 1, 3, 1), 5, jnp.int8), jnp.ones((1, 3, 1, 1), jnp.int8)
        >>> q_conv_2d(x, kernel, multiplier=1.0, x_zero_point=1).ravel().tolist()
        [8, 12, 8]
    """
    sizes = Sizes("q_conv_2d")
    x = of_dtype(sizes, "x", x, "B H W C", "int8")
    kernel = of_dtype(sizes, "kernel", kernel, "height width I O", "int8")
    bias = None if bias is None else of_dtype(sizes, "bias", bias, "O", "int32")
    geometry = checked_convolution(sizes, strides, padding, kernel_dilation, feature_group_count)
    zero_points = x_zero_point, kernel_zero_point, output_zero_point
    attrs = _requantization(sizes.op, multiplier, *zero_points)
    return _conv(x, kernel, bias, geometry=geometry, **attrs)
