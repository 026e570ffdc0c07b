"""Quantisation to int8, and fake quantisation for training."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sizes import Sizes
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.quant import uniform
from rlx_jax.policy.options import checked_options
from rlx_jax.primitives.quant.arguments import one_of

Numbers = ArrayLike | Sequence[float]
"""A scale or a zero point: one number, or one for each channel."""


def _dims(rank: int, axis: int | None, *, is_reduced: bool = False) -> tuple[str, str]:
    """Returns the dimensions of the data and of a scale. Those under a maximum are needed whole."""
    names = ("c*" if i == axis else f"d{i}" + "*" * (not is_reduced) for i in range(rank))
    return " ".join(names), "" if axis is None else "c*"


def _affine_signature(*, rank: int, axis: int | None) -> str:
    return "{0}, {1}, {1} -> {0}".format(*_dims(rank, axis))


def _fake_signature(*, rank: int, axis: int | None, mode: str = "fixed", **_: object) -> str:
    data, scale = _dims(rank, axis, is_reduced=mode != "fixed")
    return f"{data}, {scale} -> {data}" + f", {scale}" * (mode == "ema")


_quantize = Kernel(OpKind.QUANTIZE, _affine_signature, forward=uniform.quantize)
_dequantize = Kernel(OpKind.DEQUANTIZE, _affine_signature, forward=uniform.dequantize)
_fake = Kernel(
    OpKind.FAKE_QUANTIZE,
    _fake_signature,
    forward=uniform.fake_quantize,
    backward_kinds=(OpKind.FAKE_QUANTIZE_BACKWARD,),
)
_lsq = Kernel(
    OpKind.FAKE_QUANTIZE_LSQ,
    _fake_signature,
    forward=uniform.fake_quantize_lsq,
    backward_kinds=(OpKind.FAKE_QUANTIZE_LSQ_BACKWARD_X, OpKind.FAKE_QUANTIZE_LSQ_BACKWARD_SCALE),
)


def _axis(op: str, axis: int | None, x: Array) -> int | None:
    return None if axis is None else checks.axis(op, axis, x)


def _known(value: Numbers) -> np.ndarray:
    """Returns the numbers if they are on the host, and else none, so that no check waits."""
    on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
    return np.asarray([] if on_device else value, np.float64)


def _per_channel(op: str, name: str, array: Array, x: Array, axis: int | None) -> Array:
    """Returns a scalar if there is no axis, and else a vector with an entry for each index."""
    shape = () if axis is None else (x.shape[axis],)
    if array.shape == shape:
        return array
    if array.shape not in ((), (1,)):
        raise ValueError(
            f"{op}: {name} must be one number, or a vector with one for each index of axis, but "
            f"has shape {array.shape} for data of shape {x.shape} and axis={axis}. Pass the axis "
            "along which it varies."
        )
    return jnp.broadcast_to(array.reshape(()), shape)


def _scale(op: str, value: Numbers, x: Array, axis: int | None, *, divides: bool = True) -> Array:
    """Checks and returns a scale. Python numbers take the dtype in which `x` is computed."""
    is_python = isinstance(value, int | float | Sequence)
    scale = checks.floating(op, "scale", jnp.asarray(value, accumulator(x) if is_python else None))
    known = _known(value)
    if not np.isfinite(known).all() or (divides and (known <= 0).any()):
        raise ValueError(
            f"{op}: scale must be finite{' and positive' * divides}, but got {value!r}. For a "
            "channel of zeros, use 1."
        )
    return _per_channel(op, "scale", scale, x, axis)


def _zero_point(op: str, value: Numbers, x: Array, axis: int | None) -> Array:
    if ((known := _known(value)) < -128).any() or (known > 127).any():
        raise ValueError(
            f"{op}: zero_point must be from -128 to 127, but got {value!r}. Subtract 128 from one "
            "that was made for uint8."
        )
    zero_point = Sizes(op).integers("zero_point", jnp.asarray(value), "...")
    return _per_channel(op, "zero_point", zero_point, x, axis)


@checked_options
def quantize(
    x: ArrayLike, scale: Numbers, zero_point: Numbers = 0, *, axis: int | None = None
) -> Array:
    """Quantises to int8: `clip(round(x / scale) + zero_point, -128, 127)`.

    Ties round away from zero, unlike in `jnp.round`. A NaN becomes the zero point.

    Args:
        x: Floats of any shape.
        scale: A positive number, or one for each index of `axis`. It may be traced.
        zero_point: The integer that stands for 0, given like `scale`.
        axis: The axis along which the scale and the zero point vary, if any.

    Returns:
        int8, in the shape of `x`.

    Examples:
        >>> quantize(jnp.array([0.25, -1.25, 100.0]), 0.5).tolist()
        [1, -3, 127]
    """
    op = "quantize"
    x = checks.floating(op, "x", x)
    axis = _axis(op, axis, x)
    operands = x, _scale(op, scale, x, axis), _zero_point(op, zero_point, x, axis)
    return _quantize(*lax.stop_gradient(operands), rank=x.ndim, axis=axis)


@checked_options
def dequantize(
    q: ArrayLike, scale: Numbers, zero_point: Numbers = 0, *, axis: int | None = None
) -> Array:
    """Returns the numbers that quantised levels stand for: `(q - zero_point) · scale`.

    Args:
        q: Integers of any shape, usually int8.
        scale: A number, or one for each index of `axis`. It gets a gradient.
        zero_point: The integer that stands for 0, given like `scale`.
        axis: The axis along which the scale and the zero point vary, if any.

    Returns:
        float32, or float64 if `scale` is, in the shape of `q`.

    Examples:
        >>> dequantize(jnp.array([[3, 3]], jnp.int8), [0.5, 2.0], 1, axis=-1).tolist()
        [[1.0, 4.0]]
    """
    op = "dequantize"
    q = Sizes(op).integers("q", q, "...")
    axis = _axis(op, axis, q)
    scale, zero_point = (
        _scale(op, scale, q, axis, divides=False),
        _zero_point(op, zero_point, q, axis),
    )
    return _dequantize(q, scale, zero_point, rank=q.ndim, axis=axis)


@checked_options
def fake_quantize(
    x: ArrayLike,
    scale: Numbers | None = None,
    *,
    bits: int = 8,
    axis: int | None = None,
    mode: Literal["per_batch", "fixed", "ema"] = "per_batch",
    decay: float = 0.99,
    gradient: Literal["identity", "clipped", "tanh", "hard_tanh"] = "identity",
) -> Array | tuple[Array, Array]:
    """Rounds to symmetric levels and stays in floating point: `s · clip(round(x / s), -Q, Q)`.

    Ties round away from zero. The scale gets no gradient; `fake_quantize_lsq` learns one. Nor
    does an element that is not finite.

    Args:
        x: Floats of any shape.
        scale: One number, or one for each index of `axis`. It is `s` in the mode `"fixed"`. In
            the mode `"ema"` it is the state that the last call returned, or None at first.
        bits: 8, 4 or 2, for which `Q` is 127, 7 or 1.
        axis: The axis along which `s` varies, if any.
        mode: `"per_batch"` takes `s = max|x| / Q`, and at least 1e-12. `"fixed"` takes `scale`.
            `"ema"` takes the new state, `decay · scale + (1 - decay) · max|x| / Q`, or the
            batch's own value where the old state is not positive.
        decay: The weight of the old state, from 0 to 1.
        gradient: What multiplies the cotangent: 1 for `"identity"`, `|x| <= Q·s` for
            `"clipped"`, `1 - tanh(x / s)²` for `"tanh"`, and `max(0, 1 - |x| / (Q·s))` for
            `"hard_tanh"`. Higher derivatives treat that factor as a constant.

    Returns:
        An array like `x`. In the mode `"ema"` it is `(y, state)`, with a state in float32 or wider.

    Examples:
        >>> fake_quantize(jnp.array([0.4, -2.6, 7.0]), bits=4).tolist()
        [0.0, -3.0, 7.0]
        >>> y, state = fake_quantize(jnp.array([21.0]), 1.0, bits=4, mode="ema", decay=0.5)
        >>> y.tolist(), state.tolist()
        ([14.0], 2.0)
    """
    op = "fake_quantize"
    x = checks.floating(op, "x", x)
    axis, mode = _axis(op, axis, x), one_of(op, "mode", mode, ("per_batch", "fixed", "ema"))
    if mode != "ema" and (scale is None) == (mode == "fixed"):
        raise ValueError(
            f"{op}: the mode 'fixed' needs a scale and 'per_batch' takes none, but got "
            f"mode={mode!r} with{'out' * (scale is None)} one. Change the mode, or the scale."
        )
    if not 0 <= decay <= 1:
        raise ValueError(f"{op}: decay must be from 0 to 1, but got {decay!r}. 0.99 is usual.")
    state = None if scale is None else _scale(op, scale, x, axis, divides=mode == "fixed")
    result = _fake(
        x,
        lax.stop_gradient(state),
        rank=x.ndim,
        axis=axis,
        bits=one_of(op, "bits", bits, uniform.LARGEST_LEVELS),
        mode=mode,
        decay=decay,
        gradient=one_of(op, "gradient", gradient, uniform.SURROGATES),
    )
    if mode != "ema":
        return result
    y, state = result
    # A state of shape [1] keeps it, so that a `scan` can carry it.
    keeps_axis = axis is None and scale is not None and jnp.asarray(scale).ndim == 1
    return y, lax.stop_gradient(state[None] if keeps_axis else state)


@checked_options
def fake_quantize_lsq(
    x: ArrayLike, scale: Numbers, *, bits: int = 8, axis: int | None = None
) -> Array:
    """Computes `scale · clip(round(z), -Q, Q)` for `z = x / scale`, with a scale that is learned.

    This is LSQ ([Esser et al., 2020](https://arxiv.org/abs/1902.08153)), without the paper's
    rescaling of the scale's gradient. Where `|z| <= Q`, the derivative by `x` is 1 and that by the
    scale is `round(z) - z`. Elsewhere they are 0 and `sign(z) · Q`. Ties round away from zero.

    Args:
        x: Floats of any shape.
        scale: A positive number, or one for each index of `axis`.
        bits: 8, 4 or 2, for which `Q` is 127, 7 or 1.
        axis: The axis along which the scale varies, if any.

    Returns:
        An array like `x`.

    Examples:
        >>> fake_quantize_lsq(jnp.array([0.3, -5.0]), 0.5, bits=4).tolist()
        [0.5, -3.5]
    """
    op = "fake_quantize_lsq"
    x = checks.floating(op, "x", x)
    axis, bits = _axis(op, axis, x), one_of(op, "bits", bits, uniform.LARGEST_LEVELS)
    return _lsq(x, _scale(op, scale, x, axis), rank=x.ndim, axis=axis, bits=bits)
