"""The operands of a `dot_general`, as terms."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jax import lax

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Digit, Layout
from rlx_jax.passes.matcher.terms import Term, term


@dataclasses.dataclass(frozen=True)
class Vectors:
    """An array that holds a vector for each position of some frame."""

    term: Term
    """Its frame is that one, with the vectors' axis added at the end."""
    size: int
    dtype: Any
    """In which the product takes it."""

    @classmethod
    def of(cls, value: Value, positions: Layout, vector: list[Digit]) -> "Vectors":
        layout = layouts.canonical([*positions, *vector])
        return cls(term(value, layout), math.prod(size for size, _ in vector), value.aval.dtype)

    def layout(self, *digits: Digit) -> Layout:
        """Where the vectors at these positions start."""
        return layouts.compose(self._scaled(digits), self.term.layout)

    def varies(self, *digits: Digit) -> bool:
        return not layouts.is_constant(self.layout(*digits))

    def along(self, digits: Iterable[Digit]) -> Term:
        return self.term.along([*self._scaled(digits), (self.size, 1)])

    def _scaled(self, digits: Iterable[Digit]) -> list[Digit]:
        return [(size, stride * self.size) for size, stride in digits]


def roles(dot: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """The batch, contracted and free axes of one operand."""
    contracted, batch = (list(map(int, p[side])) for p in dot.eqn.params["dimension_numbers"])
    rank = dot.inputs[side].aval.ndim
    return batch, contracted, [axis for axis in range(rank) if axis not in batch + contracted]


def operands(product: Term) -> list[Vectors]:
    """The two vectors that each element of `product` is the inner product of."""
    dot, found = product.node, []
    for side, value in enumerate(dot.inputs):
        (batch, contracted, free), axes = roles(dot, side), layouts.axes_of(value.aval.shape)
        other = dot.inputs[1 - side].aval.shape
        own, foreign = [axes[a] for a in free], [(other[a], 0) for a in roles(dot, 1 - side)[2]]
        result = [axes[a] for a in batch] + (foreign + own if side else own + foreign)
        positions = layouts.compose(product.inner.layout, layouts.canonical(result))
        found.append(Vectors.of(value, positions, [axes[a] for a in contracted]))
    return found


def matmul_precision(*dots: Node) -> str | None:
    """A value of `jax.default_matmul_precision` that is as exact as each of these products."""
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
