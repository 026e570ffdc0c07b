"""Argument checks that the public ops share. Each error gives the rule, the value and the fix."""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rlx_jax.lowering.common.numerics import ACTIVATIONS
from rlx_jax.policy.options import integer, real


def floating(op: str, name: str, value: ArrayLike, *, least_rank: int = 0) -> Array:
    """Returns `value` as an array, and raises unless it holds real floating-point numbers."""
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{op}: {name} must have a real floating-point dtype, but has {array.dtype}. "
            f"Convert it, for example with {name}.astype(jnp.float32)."
        )
    if array.ndim < least_rank:
        raise ValueError(
            f"{op}: {name} must have at least {least_rank} dimension(s), but has shape "
            f"{array.shape}. Add a leading axis with {name}[None]."
        )
    return array


def weight(op: str, name: str, value: ArrayLike | None, features: int) -> Array | None:
    """Checks and returns an optional vector with one entry for each feature."""
    if value is None:
        return None
    array = floating(op, name, value)
    if array.shape != (features,):
        raise ValueError(
            f"{op}: {name} must have one entry for each feature, shape ({features},), but has "
            f"shape {array.shape}. Reshape it, or use jax.vmap for a batch of weights."
        )
    return array


def number(op: str, name: str, value: object, *, least: float = -math.inf) -> float:
    """Checks and returns a finite number that is known while tracing."""
    value = real(op, name, value)
    if not (math.isfinite(value) and value >= least):
        bound = f" and at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{op}: {name} must be finite{bound}, but got {value!r}.")
    return value


def softcap(op: str, value: float | None) -> float | None:
    """Checks and returns an optional, positive bound on logits."""
    if value is not None and number(op, "logit_softcap", value) <= 0:
        raise ValueError(
            f"{op}: logit_softcap must be positive, but got {value!r}. Pass None for no cap."
        )
    return None if value is None else float(value)


def count(op: str, name: str, value: int) -> int:
    """Checks and returns a positive integer."""
    if value < 1:
        raise ValueError(f"{op}: {name} must be at least 1, but got {value!r}.")
    return value


def activation(op: str, name: str | None, names: Collection[str] = ACTIVATIONS) -> str | None:
    """Checks and returns the name of an activation, or None."""
    if name is not None and (not isinstance(name, str) or name not in names):
        raise ValueError(
            f"{op}: activation must be None or one of {tuple(names)}, but got {name!r}. Pass its "
            "name, or apply another function to the result."
        )
    return name


def result_dtype(op: str, dtype: DTypeLike | None, first: Array) -> np.dtype:
    """Returns the dtype that was asked for, or else that of the first operand."""
    if dtype is None:
        return first.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"{op}: dtype must be a real floating-point type, but got {jnp.dtype(dtype)}. "
            "Convert the result instead."
        )
    return jax.dtypes.canonicalize_dtype(dtype)


def axis(op: str, value: object, x: Array) -> int:
    """Checks an axis of `x`, and returns it counted from the front."""
    value = integer(op, "axis", value)
    if not -x.ndim <= value < x.ndim:
        raise ValueError(
            f"{op}: axis {value} is out of range for shape {x.shape}, which has {x.ndim} "
            "dimension(s). Axes count from 0, and -1 is the last."
        )
    return value % x.ndim


def spatial_rank(op: str, x: Array, names: str) -> None:
    """Checks that `x` has a batch axis, the spatial axes that `names` lists, and channels."""
    if x.ndim != (rank := names.count(",") + 3):
        raise ValueError(
            f"{op}: x must have {rank} dimensions (batch, {names} and channels), but has shape "
            f"{x.shape}. Add a batch axis with x[None], or use jax.vmap for further ones."
        )


def channel_axis(op: str, axis: int, x: Array) -> int:
    """Checks that an axis of `x` is not the batch axis, and returns it counted from the front."""
    if not -x.ndim < axis < x.ndim or axis == 0:
        raise ValueError(
            f"{op}: channel_axis must be an axis of x other than the batch axis 0, but got {axis} "
            f"for shape {x.shape}. Use -1 for channels last, or 1 for channels first."
        )
    return axis % x.ndim


def can_broadcast(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Returns whether an array of shape `own` broadcasts to `shape`."""
    pairs = zip(reversed(own), reversed(shape), strict=False)
    return len(own) <= len(shape) and all(a == 1 or a == b for a, b in pairs)


def broadcasts(op: str, name: str, array: Array, shape: tuple[int, ...]) -> None:
    """Checks that `array` broadcasts to `shape`."""
    if not can_broadcast(array.shape, shape):
        raise ValueError(
            f"{op}: {name} must broadcast to shape {shape}, but has shape {array.shape}. Axes "
            "line up from the right, so insert axes of size 1 where it does not vary."
        )


def broadcast(op: str, name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Returns `array` broadcast to `shape`, or raises an error that names it."""
    broadcasts(op, name, array, shape)
    return array if array.shape == shape else jnp.broadcast_to(array, shape)


def broadcast_together(op: str, arrays: dict[str, Array], fix: str) -> list[Array]:
    """Returns the arrays broadcast to one shape, or raises an error that ends in `fix`."""
    try:
        shape = jnp.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        got = " and ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(
            f"{op}: the shapes must broadcast together, but got {got}. {fix}"
        ) from None
    return [broadcast(op, name, array, shape) for name, array in arrays.items()]
