"""Arithmetic that several kernels share."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.ir.shapes import Shaped

# One-pass variances are taken about the mean of a 16th of the values. That mean is within 4
# deviations of the true one, so at most 4 bits cancel, however large the values are.
SAMPLED_FRACTION = 16


# GELU's tanh approximation has `(1 + tanh(u)) / 2`, which equals `logistic(2u)`.
_GELU_GAIN, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(z: Array) -> Array:
    return lax.logistic(_GELU_GAIN * z * (1 + _GELU_CUBIC * z * z))


def _gelu(z: Array) -> Array:
    """Computes `jax.nn.gelu` with a logistic, as tanh's derivative loses digits at large `z`."""
    return z * _gelu_gate(z)


def _relu(z: Array) -> Array:
    """Computes `jax.nn.relu` with no maximum, since Triton's would turn a NaN into 0."""
    # The selects give the gradient that JAX's has: 0 at 0, and at a NaN.
    return jnp.where(z > 0, z, jnp.where(z <= 0, 0, jnp.nan).astype(z.dtype))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": _relu,
    "gelu": _gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "tanh": jnp.tanh,
}
NORM_ACTIVATIONS = ("silu", "relu", "gelu")
"""Every backend's norm kernels can compute these activations."""


def accumulator(*arrays: Shaped | DTypeLike | None) -> np.dtype:
    """Returns the dtype to compute in: float32, or float64 if any of these arrays or dtypes is."""
    dtypes = (getattr(array, "dtype", array) for array in arrays if array is not None)
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def retype(array: Array, dtype: DTypeLike, *, weak: bool) -> Array:
    """Casts an array and also sets whether its type is weak, which `astype` cannot."""
    return lax.convert_element_type_p.bind(array, new_dtype=dtype, weak_type=weak, sharding=None)


def spoil(array: Array, where: Array) -> Array:
    """Puts NaN in the array by multiplying, so that its derivatives are NaN there too.

    The axes of `where` are the array's leading ones.
    """
    factor = jnp.where(where, jnp.nan, 1.0).astype(array.dtype)
    return array * jnp.expand_dims(factor, range(where.ndim, array.ndim))


def wide_index(index: Array) -> Array:
    """Widens an index to at least 32 bits, so that it can be compared with any size."""
    return index.astype(jnp.int32) if index.dtype.itemsize < 4 else index


def pad_last(array: Array, length: int) -> Array:
    """Pads the end of the last axis with zeros, up to `length`."""
    missing = length - array.shape[-1]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def even_piece(length: int, limit: int, multiple: int = 8) -> int:
    """Returns the size of the fewest equal pieces, of at most about `limit`, that cover `length`.

    The size is rounded up to `multiple`, unless one piece is the whole length.
    """
    count = -(-length // limit)
    return min(length, -(-length // (multiple * count)) * multiple)


def largest_divisor(number: int, limit: int) -> int:
    """Returns the largest divisor of `number` that is at most `limit`, or else 1."""
    return max(d for d in range(1, max(min(number, limit), 1) + 1) if number % d == 0)


def activate(name: str | None, z: Array) -> Array:
    return z if name is None else ACTIVATIONS[name](z)


def activation_gradient(name: str, z: Array, cotangent: Array) -> Array:
    """Returns `cotangent * activation'(z)`."""
    # These three are written out, because that takes fewer steps than autodiff makes.
    if name == "silu":
        gate = lax.logistic(z)
        return cotangent * gate * (1 + z * (1 - gate))
    if name == "gelu":
        gate = _gelu_gate(z)
        return cotangent * gate * (1 + z * (1 - gate) * _GELU_GAIN * (1 + 3 * _GELU_CUBIC * z * z))
    if name == "gelu_exact":
        density = jnp.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return cotangent * (lax.erfc(z * -math.sqrt(0.5)) / 2 + z * density)
    return jax.jvp(ACTIVATIONS[name], (z,), (cotangent,))[1]


def apply_cap(z: Array, cap: float | None) -> Array:
    """Returns `cap · tanh(z / cap)`, or `z` itself if there is no cap."""
    return cap * jnp.tanh(z / cap) if cap else z


def soft_cap(ratio: Array, cap: float) -> tuple[Array, Array]:
    """Returns `cap · tanh(ratio)` and its derivative by `z`, given `ratio = z / cap`."""
    bent = jnp.tanh(ratio)
    return bent * cap, 1 - bent * bent


def moments(x: Array, shift: Array) -> tuple[Array, Array]:
    """Returns the two terms whose means `shifted_statistics` takes."""
    return x - shift, jnp.square(x - shift)


def shifted_statistics(
    shift: Array, drift: Array, square: Array, epsilon: float
) -> tuple[Array, Array]:
    """Returns `1 / sqrt(variance + epsilon)` and the mean, from the means of the `moments`."""
    return lax.rsqrt(shifted_variance(drift, square) + epsilon), shift + drift


def shifted_variance(drift: Array, square: Array) -> Array:
    """Returns the variance, from the means of the `moments`."""
    variance = square - drift * drift
    # Rounding can leave the variance below 0. Unlike a maximum, this clamp keeps the gradient.
    return variance - lax.stop_gradient(jnp.minimum(variance, 0))
