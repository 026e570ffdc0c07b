"""What differs between the supported versions of JAX."""

import functools
import importlib.util
from typing import Any

import jax
from jax.extend.core import Jaxpr

AnyJaxpr = Any
"""A `Jaxpr`, or a `ClosedJaxpr` in the versions where that is a class of its own."""

CPU_BATCHES_PRODUCTS_WELL = jax.__version_info__ >= (0, 11)
"""Before, XLA:CPU was much faster at one large matrix product than at a batch of small ones."""


@functools.cache
def has_pallas_triton() -> bool:
    """JAX 0.12.2 removed it."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def as_jaxpr(value: object) -> Jaxpr | None:
    """The `Jaxpr` that `value` is or wraps, if any."""
    inner = value if isinstance(value, Jaxpr) else getattr(value, "jaxpr", None)
    return inner if isinstance(inner, Jaxpr) else None
