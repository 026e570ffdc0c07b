"""The normal form on which patterns match.

A term is a value seen through a layout, behind everything that only moves or widens it. So
`keepdims`, `reshape`, `[None]`, `repeat`, `- 0` and casts to float32 all spell the same term.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from rlx_jax.ir.shapes import has_elements
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Digit, Layout


def is_float(value: Value) -> bool:
    """Whether it is a non-empty array of static shape, in a float that kernels compute with."""
    return getattr(value.aval, "dtype", None) in _MANTISSAS and has_elements(value.aval)


_MANTISSAS = {
    np.dtype(dtype): jnp.finfo(dtype).nmant
    for dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
}


def precision(dtype: Any) -> int:
    """The bits of a floating-point dtype's fraction."""
    return _MANTISSAS.get(dtype) or jnp.finfo(dtype).nmant


def is_cast(node: Node) -> bool:
    """From one float to another."""
    return node.op == "convert_element_type" and all(map(is_float, (*node.inputs, *node.outputs)))


def is_widening(node: Node) -> bool:
    source, result = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return is_cast(node) and (source == result or source.itemsize < result.itemsize)


def scalar(value: Value) -> float | None:
    """The number that every element is known to be."""
    table = value.known.table if value.known and value.known.is_uniform else None
    return None if table is None else float(table.values[0])


def as_view(node: Node) -> tuple[Value, Layout] | None:
    """If a node's result is exactly a view of one of its inputs: that one, and the layout."""
    if node.op not in _MOVES:
        return None
    avals = [value.aval for value in (*node.inputs, *node.outputs)]
    if not all(map(has_elements, avals)):
        return None
    op, params, source, shape = node.op, node.eqn.params, node.inputs[0], avals[-1].shape
    if op == "broadcast_in_dim":
        return source, layouts.broadcast(avals[0].shape, shape, params["broadcast_dimensions"])
    if order := params.get("permutation") or (op == "reshape" and params["dimensions"]):
        axes = layouts.axes_of(avals[0].shape)
        return source, layouts.canonical(axes[axis] for axis in order)
    if op == "gather":
        return _repeated(node)
    if op in ("add", "sub"):
        a, b = node.inputs
        source = a if scalar(b) == 0 else b if op == "add" and scalar(a) == 0 else None
        return source and (source, layouts.broadcast(source.aval.shape, shape))
    if op == "select_n":
        if (which := scalar(source)) is None or source.aval.dtype != bool:
            return None
        source = node.inputs[1 + int(which)]
    if source.aval.size != avals[-1].size or (
        op == "convert_element_type" and not is_widening(node)
    ):
        return None
    return source, layouts.whole(source.aval.size)


_MOVES = frozenset(
    ("broadcast_in_dim", "transpose", "reshape", "squeeze", "slice", "gather", "copy", "pvary")
) | {"add", "sub", "select_n", "convert_element_type"}


def _repeated(node: Node) -> tuple[Value, Layout] | None:
    """A gather that takes each entry of one axis equally often, in order."""
    (source, index), numbers = node.inputs, node.eqn.params["dimension_numbers"]
    own, result = source.aval.shape, node.outputs[0].aval
    if not index.known or len(numbers.start_index_map) != 1 or numbers.operand_batching_dims:
        return None
    (axis,), count = numbers.start_index_map, index.aval.size
    takes_slices = tuple(node.eqn.params["slice_sizes"]) == (*own[:axis], 1, *own[axis + 1 :])
    batch = [dim for dim in range(result.ndim) if dim not in numbers.offset_dims]
    if (
        not takes_slices
        or set(numbers.collapsed_slice_dims) - {axis}
        or batch not in ([], [axis])
        or count % own[axis]
        or index.known.array is None
    ):
        return None
    times, indices = count // own[axis], np.broadcast_to(index.known.array, index.aval.shape)
    if not np.array_equal(indices.ravel(), np.arange(count) // times):
        return None
    axes = layouts.axes_of(own)
    return source, layouts.canonical([*axes[: axis + 1], (times, 0), *axes[axis + 1 :]])


@dataclasses.dataclass(frozen=True)
class Term:
    """Make one with `term`. Terms in one frame that are equal hold the same numbers."""

    value: Value
    layout: Layout

    @functools.cached_property
    def inner(self) -> "Term":
        """Behind roundings and `stop_gradient` too. The driver judges those in a match."""
        inner = _traced_back(self.value, self.layout, _moved_or_rounded)
        return self if inner == self else inner

    @property
    def node(self) -> Any:
        return self.inner.value.node

    @property
    def op(self) -> str | None:
        return self.node and self.node.op

    @functools.cached_property
    def args(self) -> list["Term"]:
        """The operands of an elementwise node, in this term's frame."""
        shape, layout = self.inner.value.aval.shape, self.inner.layout
        return [
            term(value, layouts.compose(layout, layouts.broadcast(value.aval.shape, shape)))
            for value in self.node.inputs
        ]

    def args_if(self, *ops: str) -> list["Term"]:
        return self.args if self.op in ops else []

    def either_way(self, op: str) -> list[tuple["Term", "Term"]]:
        """The operands of a commutative node, in both orders."""
        return [(self.args[0], self.args[1]), (self.args[1], self.args[0])] if self.op == op else []

    @property
    def number(self) -> float | None:
        return scalar(self.value)

    @property
    def dtype(self) -> np.dtype:
        return self.value.aval.dtype

    @property
    def size(self) -> int:
        """Of its frame."""
        return math.prod(size for size, _ in self.layout)

    def along(self, digits: Iterable[Digit]) -> "Term":
        """In another frame, whose layout in this one is `digits`."""
        return term(self.value, layouts.compose(digits, self.layout))

    def varies(self, *digits: Digit) -> bool:
        return not layouts.is_constant(layouts.compose(digits, self.layout))


def term(value: Value, layout: Layout | None = None) -> Term:
    """`value` through `layout`, or else in its own frame."""
    return _traced_back(value, layout, as_view)


Step = Callable[[Node], tuple[Value, Layout] | None]


def _moved_or_rounded(node: Node) -> tuple[Value, Layout] | None:
    if node.op == "stop_gradient" or is_cast(node):
        return node.inputs[0], layouts.whole(node.inputs[0].aval.size)
    return as_view(node)


def _traced_back(value: Value, layout: Layout | None, step: Step) -> Term:
    """Takes steps for as long as there are any. Each value remembers where they lead from it, so a
    long chain is walked once, however many of its values are asked about."""
    chain, source = [], value
    while step not in source.behind:
        taken = step(source.node) if source.node else None
        source.behind[step] = taken, Term(source, layouts.whole(source.aval.size))
        if taken:
            chain.append((source, taken))
            source = taken[0]
    for each, taken in reversed(chain):
        each.behind[step] = taken, _followed(taken[0], taken[1], step)
    return value.behind[step][1] if layout is None else _followed(value, layout, step)


def _followed(value: Value, layout: Layout, step: Step) -> Term:
    while taken := value.behind[step][0]:
        end = value.behind[step][1]
        # No strided view may reach the end, and yet one may reach the next value.
        for source, inner in ((end.value, end.layout), taken):
            with contextlib.suppress(layouts.Unaligned):
                value, layout = source, layouts.compose(layout, inner)
                break
        else:
            break
    return Term(value, layout)


def is_near(number: float, wanted: float, dtype: Any) -> bool:
    """Whether two constants differ only by rounding."""
    return abs(number - wanted) <= abs(wanted) * 2.0 ** -precision(dtype)


def scaled(t: Term) -> tuple[float, Term]:
    """`t` as a constant times another term."""
    factor = 1.0
    while True:
        if t.op == "neg":
            factor, t = -factor, t.args[0]
        elif t.op == "div" and (number := t.args[1].number):
            factor, t = factor / number, t.args[0]
        elif pair := next((pair for pair in t.either_way("mul") if pair[1].number), None):
            factor, t = factor * (pair[1].number or 0), pair[0]
        else:
            return factor, t


def power(t: Term) -> tuple[Term, float] | None:
    """`t` as another term to a constant power."""
    if t.op == "integer_pow":
        return t.args[0], t.node.eqn.params["y"]
    if t.op == "pow" and (exponent := t.args[1].number) is not None:
        return t.args[0], exponent
    if t.op == "mul" and t.args[0] == t.args[1]:
        return t.args[0], 2
    exponent = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(t.op or "")
    return (t.args[0], exponent) if exponent else None


Factor = tuple[Term, int]
"""A term that multiplies (1) or divides (-1)."""


def factors(t: Term, sign: int = 1, depth: int = 3) -> Iterator[tuple[Term, int, list[Factor]]]:
    """Each way to write `t` as one factor and the others, nearest first. Ones are left out."""
    yield t, sign, []
    signs = {"mul": (1, 1), "div": (1, -1)}.get(t.op or "", ())
    if t.op == "integer_pow" and t.node.eqn.params["y"] == -1:
        signs = (-1,)
    if depth and signs:
        parts = [(arg, sign * own) for arg, own in zip(t.args, signs, strict=True)]
        for index, part in enumerate(parts):
            rest = [other for other in parts[:index] + parts[index + 1 :] if other[0].number != 1]
            for found, own, others in factors(*part, depth - 1):
                yield found, own, others + rest


def among(parts: list[Factor]) -> Iterator[tuple[Term, int, list[Factor]]]:
    """`factors` of a product that is given in parts."""
    for index, part in enumerate(parts):
        for found, sign, others in factors(*part):
            yield found, sign, others + parts[:index] + parts[index + 1 :]


@dataclasses.dataclass(frozen=True)
class Reduction:
    operand: Term
    """In the frame of its own shape."""
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, node: Node) -> "Reduction":
        axes = tuple(sorted(map(int, node.eqn.params["axes"])))
        return cls(term(node.inputs[0]), node.inputs[0].aval.shape, axes)

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def groups(self) -> Layout:
        """Which result each element of the operand goes to."""
        return layouts.reduced(self.shape, self.axes)


def spread(t: Term, op: str) -> Reduction | None:
    """If `t` is a reduction, broadcast back over its own operand, which is then in `t`'s frame."""
    if t.op != op or not is_float(t.node.inputs[0]):
        return None
    reduction = Reduction.of(t.node)
    return reduction if t.inner.layout == reduction.groups else None
