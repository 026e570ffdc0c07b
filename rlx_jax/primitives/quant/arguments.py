"""The checks that the ops of quantisation share."""

from collections.abc import Collection, Hashable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core.sizes import Sizes

Option = TypeVar("Option")


def one_of(op: str, name: str, value: Option, choices: Collection[Option]) -> Option:
    """Checks and returns an option that has a few possible values."""
    if not isinstance(value, Hashable) or value not in choices:
        raise ValueError(
            f"{op}: {name} must be one of {tuple(choices)}, but got {value!r}. Pass one of those."
        )
    return value


def of_dtype(sizes: Sizes, name: str, value: ArrayLike, dims: str, dtype: str) -> Array:
    """Checks and returns an array of exactly this dtype, with these dimensions."""
    array = jnp.asarray(value)
    if array.dtype != dtype:
        raise TypeError(
            f"{sizes.op}: {name} must have dtype {dtype}, but has {array.dtype}. If its values "
            f"fit, convert it with {name}.astype(jnp.{dtype})."
        )
    return sizes.array(name, array, dims)
