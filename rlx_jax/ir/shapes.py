"""The types of arrays, and questions about their shapes, which `jax.export` may leave symbolic."""

from typing import Any, Protocol, cast

from jax import ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

Atom = Var | Literal
"""An operand of a jaxpr equation."""


class _HasShape(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...  # A size is an int, or a symbolic expression.

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> Any: ...  # JAX's key types are not NumPy dtypes.


# JAX's two type classes define `ndim` in a way that pyright cannot match with a protocol.
Shaped = _HasShape | ShapedArray | ShapeDtypeStruct
"""An array, or the type of one."""


def aval_of(atom: Atom) -> ShapedArray:
    """Returns the type of an atom that is known to be an array, and not a token or a reference."""
    return cast(ShapedArray, atom.aval)


def is_static(aval: object) -> bool:
    """Returns whether no size is symbolic. That holds for anything without a shape."""
    return all(isinstance(size, int) for size in getattr(aval, "shape", ()))


def has_elements(aval: Shaped) -> bool:
    """Returns whether the shape is static, and the array is not empty."""
    return all(isinstance(size, int) and size for size in aval.shape)
