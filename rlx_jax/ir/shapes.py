"""Questions about shapes, which under `jax.export` may be symbolic."""

from typing import Any


def is_static(aval: Any) -> bool:
    return all(isinstance(size, int) for size in getattr(aval, "shape", ()))


def has_elements(aval: Any) -> bool:
    """Whether its shape is static, and it is not empty."""
    return all(isinstance(size, int) and size for size in aval.shape)
