"""Reads the operands of a `dot_general` as terms, whatever its dimension numbers.

Each element of a matmul's result is the inner product of two vectors. For `c = a @ b`, with `a` of
shape `[2, 4]` and `b` of `[4, 3]`, `operands(term(c))` gives two `Vectors` of size 4 over the frame
`[2, 3]`. The first varies only down the rows, and the second only along them. Patterns tell weights
from data, or keys from queries, by asking that, so `einsum`, `@` and transposes all match alike.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from jax import lax

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Digit, Layout
from rlx_jax.passes.matcher.terms import Term, term


@dataclasses.dataclass(frozen=True)
class Vectors:
    """An array that holds a vector for each position of some frame."""

    term: Term
    """The array, in that frame with the vectors' own axis added at the end."""
    size: int
    """The length of each vector."""
    dtype: np.dtype
    """The dtype in which the matmul takes the array."""

    @classmethod
    def of(cls, value: Value, positions: Layout, vector: list[Digit]) -> "Vectors":
        """Returns the vectors of `value` that start at `positions` and run along `vector`."""
        layout = layouts.canonical([*positions, *vector])
        return cls(term(value, layout), math.prod(size for size, _ in vector), value.aval.dtype)

    def layout(self, *digits: Digit) -> Layout:
        """Returns where the vectors at these positions start."""
        return layouts.compose(self._in_elements(digits), self.term.layout)

    def varies(self, *digits: Digit) -> bool:
        """Returns whether the vector changes along these digits of the frame."""
        return not layouts.is_constant(self.layout(*digits))

    def along(self, digits: Iterable[Digit]) -> Term:
        """Returns the vectors at these positions, as a term with their own axis last."""
        return self.term.along([*self._in_elements(digits), (self.size, 1)])

    def _in_elements(self, digits: Iterable[Digit]) -> list[Digit]:
        """Turns digits of the frame into digits of the term, where a position takes `size`."""
        return [(size, stride * self.size) for size, stride in digits]


def roles(dot: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """Returns the batch, contracted and free axes of one operand."""
    contracted, batch = (list(map(int, p[side])) for p in dot.eqn.params["dimension_numbers"])
    rank = dot.inputs[side].aval.ndim
    return batch, contracted, [axis for axis in range(rank) if axis not in batch + contracted]


def operands(matmul: Term) -> list[Vectors]:
    """Returns the two vectors of which each element of a matmul is the inner product."""
    dot, found = matmul.node, []
    for side, value in enumerate(dot.inputs):
        (batch, contracted, free), axes = roles(dot, side), layouts.axes_of(value.aval.shape)
        other = dot.inputs[1 - side].aval.shape
        # The result's axes are the batch, then the left's free axes, then the right's. An operand
        # is the same along the other's free axes, which is a stride of 0.
        own, foreign = [axes[a] for a in free], [(other[a], 0) for a in roles(dot, 1 - side)[2]]
        result = [axes[a] for a in batch] + (foreign + own if side else own + foreign)
        positions = layouts.compose(matmul.inner.layout, layouts.canonical(result))
        found.append(Vectors.of(value, positions, [axes[a] for a in contracted]))
    return found


def matmul_precision(*dots: Node) -> str | None:
    """Returns a `jax.default_matmul_precision` that is as exact as each of these matmuls."""
    names = []
    for dot in dots:
        given = dot.eqn.params["precision"]
        if isinstance(given, tuple):
            names += [each.name.lower() for each in given]
        elif given is not None:
            # An algorithm that takes 16-bit operands as they are is the default one.
            is_short = dot.inputs[0].aval.dtype.itemsize == 2
            names.append(
                "default" if is_short or given == lax.DotAlgorithmPreset.DEFAULT else "highest"
            )
    return max(names, key=("default", "high", "highest").index, default=None)
