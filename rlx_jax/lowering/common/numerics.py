"""Arithmetic that several kernels share. All of it can be used inside Pallas kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
}


def accumulator(*arrays: Any) -> np.dtype:
    """The dtype to compute in: float32, or wider if any of these arrays or dtypes is."""
    dtypes = (getattr(array, "dtype", array) for array in arrays if array is not None)
    return np.dtype(functools.reduce(jnp.promote_types, dtypes, np.dtype(np.float32)))


def activate(name: str | None, z: Array) -> Array:
    return z if name is None else ACTIVATIONS[name](z)


def activation_gradient(name: str, z: Array, cotangent: Array) -> Array:
    """`cotangent * activation'(z)`."""
    return jax.jvp(ACTIVATIONS[name], (z,), (cotangent,))[1]
