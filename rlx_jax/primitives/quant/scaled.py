"""Floating-point codes of at most 8 bits, with scales."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import FromParts
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator, wide_index
from rlx_jax.lowering.common.quant import minifloats, scaled
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.matmuls import grouped_matmul
from rlx_jax.primitives.quant.arguments import one_of
from rlx_jax.primitives.quant.narrowing import narrow, widest

Layout = Literal["per_tensor", "mx", "nvfp4"]


def _scale_signature(*, rank: int, format: str, layout: str) -> str:
    # One scale for the tensor needs every axis whole, which `...` would not say.
    whole = " ".join(f"d{axis}" for axis in range(rank))
    return "... k -> ... b" if scaled.BLOCKS[layout] else f"{whole} -> "


def _codes_signature(*, layout: str, **_: object) -> str:
    return "... k, ... b -> ... k" if scaled.BLOCKS[layout] else "..., -> ..."


def _grouped_signature(*, layout: str) -> str:
    scales = "m* b, e n* b" if scaled.BLOCKS[layout] else ","
    return f"m* k, e n* k, {scales}, m*, e n* -> m* n*"


def _grouped_body(
    x: Array,
    kernel: Array,
    x_scale: Array,
    kernel_scale: Array,
    experts: Array,
    bias: Array | None,
    *,
    layout: str,
) -> Array:
    wide = accumulator(x, kernel, x_scale, kernel_scale)
    rows = _dequantize(x, x_scale, layout=layout).astype(wide)
    y = grouped_matmul(rows, _dequantize(kernel, kernel_scale, layout=layout).mT, experts)
    if bias is None:
        return y
    # A negative expert must not wrap around, and add to the gradient of the last one's bias.
    chosen = bias.astype(wide).at[wide_index(experts)]
    return y + chosen.get(mode="fill", fill_value=0, wrap_negative_indices=False)


_choose_scale = Kernel(OpKind.SCALED_QUANT_SCALE, _scale_signature, forward=scaled.choose_scale)
_quantize = Kernel(OpKind.SCALED_QUANTIZE, _codes_signature, forward=scaled.quantize)
_dequantize = Kernel(OpKind.SCALED_DEQUANTIZE, _codes_signature, forward=scaled.dequantize)
_grouped = Kernel(
    OpKind.SCALED_GROUPED_MATMUL, _grouped_signature, forward=_grouped_body, autodiff=FromParts()
)


def _format(op: str, name: str, value: str) -> minifloats.Minifloat:
    try:
        return minifloats.named(value)
    except (KeyError, TypeError):
        raise ValueError(
            f"{op}: {name} must be one of {tuple(minifloats.FLOAT8)}, or 'eXmY' with X >= 1 and "
            f"X + Y <= 7, but got {value!r}. Pass a name such as 'e4m3' or 'e2m1'."
        ) from None


def _data(op: str, name: str, value: ArrayLike, layout: str) -> Array:
    """Checks the layout, and returns an array that has a last axis if the layout needs one."""
    block = scaled.BLOCKS[one_of(op, "layout", layout, scaled.BLOCKS)]
    return checks.floating(op, name, value, least_rank=1 if block else 0)


def _scale(op: str, name: str, value: ArrayLike, data: Array, layout: str) -> Array:
    """Checks and returns the scales of `data`."""
    is_python = isinstance(value, int | float)
    scale = checks.floating(op, name, jnp.asarray(value, accumulator(data) if is_python else None))
    shape = scaled.scale_shape(data.shape, layout)
    if not shape and scale.shape == (1,):
        scale = scale.reshape(())
    if scale.shape != shape:
        raise ValueError(
            f"{op}: in the layout {layout!r}, {name} must have shape {shape} for data of shape "
            f"{data.shape}, but has shape {scale.shape}. Pass the layout that made it."
        )
    # An 8-bit scale could hold no useful gradient, and e8m0 not even a zero.
    return lax.stop_gradient(scale) if scale.dtype.itemsize == 1 else scale


def _operand(
    op: str, prefix: str, codes: ArrayLike, scale: ArrayLike, format: str, layout: str
) -> tuple[Array, Array]:
    """Checks and returns codes and their scales, whose arguments' names start with `prefix`."""
    # `jnp.asarray` may return a new tracer, and `widest` knows codes by their identity.
    codes = codes if isinstance(codes, Array) else jnp.asarray(codes)
    name, values = f"{prefix}codes", _format(op, f"{prefix}format", format)
    if not jnp.issubdtype(codes.dtype, jnp.floating) or not values.fits(codes.dtype):
        raise TypeError(
            f"{op}: {name} must have a float dtype that holds {format!r}, such as {values.dtype}, "
            f"but have {codes.dtype}. Pass the format that made them, and view raw bytes as floats."
        )
    scale = _scale(op, f"{prefix}scale", scale, _data(op, name, codes, layout), layout)
    return widest(op, name, codes), scale


@checked_options
def scaled_quant_scale(x: ArrayLike, *, format: str, layout: Layout) -> Array:
    """Returns the scales that `scaled_quantize` uses: `max|x|` over the format's largest value.

    The maximum leaves out NaN and infinities. Where it is 0, the scale is 1. There is no gradient.

    Args:
        x: `[..., K]`. The last block may be partial.
        format: A name that `scaled_quantize` takes.
        layout: `"per_tensor"` gives one float32, or a float64 for float64 data. `"mx"` gives a
            `float8_e8m0fnu` for every 32 elements, rounded up to a power of two. `"nvfp4"` gives a
            `float8_e4m3fn` for every 16, rounded to the nearest and kept from 2⁻⁹ to 448.

    Returns:
        A scalar, or `[..., ceil(K / block)]`.

    Examples:
        >>> scaled_quant_scale(jnp.array([1.0, -18.0]), format="e2m1", layout="mx").tolist()
        [4.0]
    """
    op = "scaled_quant_scale"
    _format(op, "format", format)
    x = lax.stop_gradient(_data(op, "x", x, layout))
    return _choose_scale(x, rank=x.ndim, format=format, layout=layout)


@checked_options
def scaled_quantize(
    x: ArrayLike,
    *,
    format: str,
    layout: Layout,
    scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Rounds `x / scale` to the nearest value of a small floating-point format.

    Ties go to the even code, overflow saturates, and NaN becomes 0.

    The gradient is straight-through: that of `scaled_dequantize(*scaled_quantize(x))` is the
    cotangent itself. For that, hand the codes on as they are. If they are to be reshaped, or to
    cross the edge of a `jit` or a `scan` first, pass `dtype=jnp.float32`, since JAX would round
    their cotangent to their own dtype. The ops that read codes raise an error rather than let it.

    Args:
        x: `[..., K]`. The last block may be partial.
        format: `"e4m3"`, `"e5m2"`, `"e4m3fnuz"` or `"e5m2fnuz"`; or any other `"eXmY"` of at most
            8 bits with its sign, such as `"e2m3"`, `"e3m2"` or `"e2m1"`, all of whose codes are
            finite.
        layout: `"per_tensor"`, `"mx"` or `"nvfp4"`, as in `scaled_quant_scale`.
        scale: Scales to use in place of those of `scaled_quant_scale`. They get no gradient.
        dtype: The dtype of the codes. By default the four 8-bit formats above have
            `float8_e4m3fn`, `float8_e5m2`, `float8_e4m3fnuz` and `float8_e5m2fnuz`, and `"e2m1"`
            has `float4_e2m1fn`. XLA cannot compute with 6-bit floats on a CPU, so `"e2m3"` and
            `"e3m2"` have `float8_e4m3fn`. Any other format has the narrowest of these,
            `float8_e3m4` and `bfloat16` that holds it exactly.

    Returns:
        `(codes, scale)`. The codes have the shape of `x`.

    Examples:
        >>> x = jnp.array([1.2, -5.0, 12.0])
        >>> codes, scale = scaled_quantize(x, format="e2m1", layout="per_tensor")
        >>> codes.tolist(), scale.tolist()
        ([0.5, -2.0, 6.0], 2.0)
    """
    op = "scaled_quantize"
    values, x = _format(op, "format", format), _data(op, "x", x, layout)
    stored = values.dtype if dtype is None else checks.result_dtype(op, dtype, x)
    if not values.fits(stored):
        raise TypeError(
            f"{op}: dtype must hold every value of {format!r}, but {stored} does not. Use "
            f"{values.dtype} or jnp.float32."
        )
    if scale is None:
        scale = scaled_quant_scale(x, format=format, layout=layout)
    scale = lax.stop_gradient(_scale(op, "scale", scale, x, layout))
    return narrow(_quantize(x, scale, format=format, layout=layout), stored), scale


@checked_options
def scaled_dequantize(codes: ArrayLike, scale: ArrayLike, *, format: str, layout: Layout) -> Array:
    """Returns the numbers that scaled codes stand for: `codes[..., k] · scale[..., k // block]`.

    Args:
        codes: `[..., K]`, in any float dtype that holds the format. `scaled_quantize` says when
            they carry a gradient.
        scale: A scalar for `"per_tensor"`, and else `[..., ceil(K / block)]`. It gets a gradient
            if its dtype has more than 8 bits.
        format: The format that `scaled_quantize` was given.
        layout: The layout that it was given.

    Returns:
        float32, or float64 if an operand is, in the shape of the codes.

    Examples:
        >>> options = {"format": "e2m1", "layout": "nvfp4"}
        >>> codes, scale = scaled_quantize(jnp.array([1.2, -5.0, 12.0]), **options)
        >>> scaled_dequantize(codes, scale, **options).tolist()
        [1.0, -4.0, 12.0]
    """
    operands = _operand("scaled_dequantize", "", codes, scale, format, layout)
    return _dequantize(*operands, layout=layout)


@checked_options
def scaled_grouped_matmul(
    x_codes: ArrayLike,
    kernel_codes: ArrayLike,
    x_scale: ArrayLike,
    kernel_scale: ArrayLike,
    experts: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    x_format: str,
    kernel_format: str,
    layout: Layout,
) -> Array:
    """Computes `y[i] = x[i] @ kernel[experts[i]].T + bias[experts[i]]` from scaled codes.

    It is `grouped_matmul` of the two `scaled_dequantize`d operands, and has their gradients. The
    kernel is `[E, N, K]`, unlike that op's, because blocks lie along the last axis.

    Args:
        x_codes: `[M, K]`.
        kernel_codes: `[E, N, K]`.
        x_scale: `[M, ceil(K / block)]`, or a scalar for `"per_tensor"`.
        kernel_scale: `[E, N, ceil(K / block)]`, or a scalar for `"per_tensor"`.
        experts: Integers, `[M]`, in any order. One that is out of range gives a row of NaN.
        bias: `[E, N]`.
        x_format: The format of `x_codes`.
        kernel_format: The format of `kernel_codes`.
        layout: The layout of both scales.

    Returns:
        `[M, N]`, in float32, or float64 if codes or scales are.

    Examples:
        >>> x, kernel = jnp.ones((2, 2)), jnp.array([[[1.0, 2.0]], [[3.0, 4.0]]])
        >>> options = {"x_format": "e4m3", "kernel_format": "e2m1", "layout": "per_tensor"}
        >>> scaled_grouped_matmul(x, kernel, 0.5, 4.0, jnp.array([1, 0]), **options).tolist()
        [[14.0], [6.0]]
    """
    op = "scaled_grouped_matmul"
    sizes = Sizes(op)
    x, x_scale = _operand(op, "x_", x_codes, x_scale, x_format, layout)
    kernel, kernel_scale = _operand(
        op, "kernel_", kernel_codes, kernel_scale, kernel_format, layout
    )
    x, kernel = sizes.array("x_codes", x, "M K"), sizes.array("kernel_codes", kernel, "E N K")
    sizes.require_some("E")
    experts, bias = sizes.integers("experts", experts, "M"), sizes.optional("bias", bias, "E N")
    return _grouped(x, kernel, x_scale, kernel_scale, experts, bias, layout=layout)
