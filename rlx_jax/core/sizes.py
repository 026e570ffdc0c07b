"""Checks the shapes of an op's arrays against each other, by the letters of its docstring."""

import re
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks


class Sizes(dict[str, Any]):
    """The size of each dimension, as the first array that has it gave it.

    Dimensions are written `"B T 4H"`. A number alone is a fixed size, and a leading `...` stands
    for any number of axes.
    """

    def __init__(self, op: str) -> None:
        self.op = op

    def real(self, name: str, value: ArrayLike, dims: str) -> Array:
        """Checks and returns a floating-point array with these dimensions."""
        return self.array(name, checks.floating(self.op, name, value), dims)

    def optional(self, name: str, value: ArrayLike | None, dims: str) -> Array | None:
        """Checks and returns a floating-point array that may be None."""
        return None if value is None else self.real(name, value, dims)

    def integers(self, name: str, value: ArrayLike, dims: str) -> Array:
        """Checks and returns an integer array with these dimensions."""
        array = self.array(name, jnp.asarray(value), dims)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(
                f"{self.op}: {name} must be integers, but has dtype {array.dtype}. Convert it with "
                f"{name}.astype(jnp.int32)."
            )
        return array

    def array(self, name: str, array: Array, dims: str) -> Array:
        """Checks an array's shape against the sizes so far, and notes the ones that are new."""
        names, shape, before = dims.split(), array.shape, dict(self)
        # The leading axes are kept as one tuple under the name `...`.
        if names[0] == "...":
            split = max(len(shape) - len(names) + 1, 0)
            shape = (shape[:split], *shape[split:])
        if len(shape) != len(names) or not all(map(self._fits, names, shape)):
            letters = dict.fromkeys(_parse(dim)[1] for dim in names)
            facts = ", ".join(
                f"{letter} = {before[letter]}" for letter in letters if letter in before
            )
            raise ValueError(
                f"{self.op}: {name} must have shape [{', '.join(names)}]"
                + f", where the other arguments give {facts}" * bool(facts)
                + f", but has shape {array.shape}. Reshape or transpose it."
            )
        return array

    def _fits(self, dim: str, size: Any) -> bool:
        factor, letter = _parse(dim)
        if not letter:
            return size == factor
        return self.setdefault(letter, size if factor == 1 else size // factor) * factor == size

    def shape(self, dims: str) -> tuple[int, ...]:
        """Returns the sizes of these dimensions."""
        return tuple(self[dim] for dim in dims.split())

    def divides(self, part: str, whole: str, fix: str) -> None:
        """Raises unless the size of `part` divides that of `whole`."""
        if not self[part] or self[whole] % self[part]:
            raise ValueError(
                f"{self.op}: {part} must divide {whole}, but they are {self[part]} and "
                f"{self[whole]}. {fix}"
            )

    def require_some(self, *dims: str) -> None:
        """Raises if any of these dimensions is empty."""
        for dim in dims:
            if self[dim] == 0:
                raise ValueError(
                    f"{self.op}: the axis {dim} must hold at least one element, but is empty. "
                    "Leave the call out."
                )


def _parse(dim: str) -> tuple[int, str]:
    """Splits a dimension such as `4H` into its factor and its letter."""
    _, factor, letter = re.split(r"^(\d*)", dim, maxsplit=1)
    return int(factor or 1), letter
