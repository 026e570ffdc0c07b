"""Terms, the normal form on which patterns match.

A term is a value seen through a layout (see `layouts`), behind everything that only moves or widens
it. So `keepdims`, `reshape`, `[None]`, `repeat`, `- 0` and casts to float32 all spell the same
term.

Take `x` of shape `[2, 3]` in bfloat16, and `y = x.astype(float32) / s[:, None]` with `s` of `[2]`:

    t = term(y)               # y in its own frame: Term(y, ((6, 1),))
    t.op                      # "div"
    t.args[0]                 # Term(x, ((6, 1),)): the cast is gone
    t.args[1]                 # Term(s, ((2, 1), (3, 0))): so is the broadcast
    t.args[1].varies((3, 1))  # False: it is the same along each row

`args` keeps the frame of `t`, however deep a pattern goes. So two terms that it finds anywhere
under `t` are equal if they read the same elements of one value, and `==` is how a pattern checks
that the `x` in a mean is the `x` that is scaled. A reduction or a matmul starts a new frame;
`Reduction` and `matmuls.operands` carry a pattern across those.

`op` and `args` also look through narrowing casts and `stop_gradient`, which do change the numbers
or their derivative. Patterns need not care, because the driver judges any that a match holds.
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
    """Returns whether a value is a non-empty, statically shaped array of a kernel's floats."""
    return getattr(value.aval, "dtype", None) in _MANTISSAS and has_elements(value.aval)


_MANTISSAS = {
    np.dtype(dtype): jnp.finfo(dtype).nmant
    for dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
}


def precision(dtype: np.dtype) -> int:
    """Returns the number of bits in a floating-point dtype's fraction."""
    return _MANTISSAS.get(dtype) or jnp.finfo(dtype).nmant


def is_cast(node: Node) -> bool:
    """Returns whether a node converts from one float to another."""
    return node.op == "convert_element_type" and all(map(is_float, (*node.inputs, *node.outputs)))


def is_widening(node: Node) -> bool:
    """Returns whether a node is a cast between floats that loses nothing."""
    source, result = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return is_cast(node) and (source == result or source.itemsize < result.itemsize)


def scalar(value: Value) -> float | None:
    """Returns the number that every element of a value is known to be, if there is one."""
    table = value.known.table if value.known and value.known.is_uniform else None
    return None if table is None else float(table.values[0])


def as_view(node: Node) -> tuple[Value, Layout] | None:
    """Returns an input and a layout, if the node's result is exactly that view of that input."""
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
        return _as_repeat(node)
    # Flax's RMS norm subtracts a mean of 0, and `jnp.var` may subtract a `ddof` of 0.
    if op in ("add", "sub"):
        a, b = node.inputs
        source = a if scalar(b) == 0 else b if op == "add" and scalar(a) == 0 else None
        return source and (source, layouts.broadcast(source.aval.shape, shape))
    # A constant condition picks one branch, as in the guard that `jnp.var` puts on its divisor.
    if op == "select_n":
        if (which := scalar(source)) is None or source.aval.dtype != bool:
            return None
        source = node.inputs[1 + int(which)]
    # What is left keeps the order of the elements. A slice is a view only if it drops none.
    if source.aval.size != avals[-1].size or (
        op == "convert_element_type" and not is_widening(node)
    ):
        return None
    return source, layouts.whole(source.aval.size)


_MOVES = frozenset(
    ("broadcast_in_dim", "transpose", "reshape", "squeeze", "slice", "gather", "copy", "pvary")
) | {"add", "sub", "select_n", "convert_element_type"}


def _as_repeat(node: Node) -> tuple[Value, Layout] | None:
    """Matches a gather that takes each entry of one axis equally often, in order.

    `jnp.repeat` and `jax.image.resize` can take this form. It is a broadcast digit after that axis.
    """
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
    """A value, read through a layout. Make one with `term`.

    Terms in one frame that are equal hold the same numbers.
    """

    value: Value
    layout: Layout

    @functools.cached_property
    def inner(self) -> "Term":
        """This term, followed back through roundings and `stop_gradient` too."""
        inner = _trace_back(self.value, self.layout, _moved_or_rounded)
        return self if inner == self else inner

    @property
    def node(self) -> Any:
        """The node that computes `inner`. An input or a literal has none, so test `op` first."""
        return self.inner.value.node

    @property
    def op(self) -> str | None:
        """The name of the operation that computes `inner`, or None for an input or a literal."""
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
        """Returns `args` if the operation is one of `ops`, and else nothing."""
        return self.args if self.op in ops else []

    def either_way(self, op: str) -> list[tuple["Term", "Term"]]:
        """Returns the operands in both orders if the operation is `op`, and else nothing."""
        return [(self.args[0], self.args[1]), (self.args[1], self.args[0])] if self.op == op else []

    @property
    def number(self) -> float | None:
        """The number that every element is known to be, if there is one."""
        return scalar(self.value)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of its value, from before any widening cast."""
        return self.value.aval.dtype

    @property
    def size(self) -> int:
        """The number of positions in its frame."""
        return math.prod(size for size, _ in self.layout)

    def along(self, digits: Iterable[Digit]) -> "Term":
        """Returns the term in a new frame, whose positions are these digits of the present one."""
        return term(self.value, layouts.compose(digits, self.layout))

    def varies(self, *digits: Digit) -> bool:
        """Returns whether it reads different elements along these digits of its frame."""
        return not layouts.is_constant(layouts.compose(digits, self.layout))


def term(value: Value, layout: Layout | None = None) -> Term:
    """Returns the term for `value` read through `layout`, or by default in its own frame."""
    return _trace_back(value, layout, as_view)


Step = Callable[[Node], tuple[Value, Layout] | None]
"""Gives the input that a node merely passes on, with its layout, or None to stop there."""


def _moved_or_rounded(node: Node) -> tuple[Value, Layout] | None:
    if node.op == "stop_gradient" or is_cast(node):
        return node.inputs[0], layouts.whole(node.inputs[0].aval.size)
    return as_view(node)


def _trace_back(value: Value, layout: Layout | None, step: Step) -> Term:
    """Follows a value back for as long as `step` allows, and returns the term there.

    Each value remembers its next step and where the steps end. So a long chain is walked once, with
    no recursion, however many of its values are asked about.
    """
    chain, source = [], value
    while step not in source.behind:
        taken = step(source.node) if source.node else None
        source.behind[step] = taken, Term(source, layouts.whole(source.aval.size))
        if taken:
            chain.append((source, taken))
            source = taken[0]
    # The ends are filled in from the far end, so that each builds on the one before.
    for each, taken in reversed(chain):
        each.behind[step] = taken, _follow(taken[0], taken[1], step)
    return value.behind[step][1] if layout is None else _follow(value, layout, step)


def _follow(value: Value, layout: Layout, step: Step) -> Term:
    """Carries a layout along the remembered steps, as far as a strided view describes it."""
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
    """Returns whether two constants differ only by rounding."""
    return abs(number - wanted) <= abs(wanted) * 2.0 ** -precision(dtype)


def split_constant(t: Term) -> tuple[float, Term]:
    """Splits a term into a constant and the rest, through negations, products and quotients.

    So `-(x / 4) * 2` gives `(-0.5, x)`, and a term with no such factor gives 1 and itself.
    """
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
    """Returns the base and the constant exponent, if a term is a power in any spelling.

    The spellings are `x ** n`, `x * x`, `square`, `sqrt` and `rsqrt`.
    """
    if t.op == "integer_pow":
        return t.args[0], t.node.eqn.params["y"]
    if t.op == "pow" and (exponent := t.args[1].number) is not None:
        return t.args[0], exponent
    if t.op == "mul" and t.args[0] == t.args[1]:
        return t.args[0], 2
    exponent = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(t.op or "")
    return (t.args[0], exponent) if exponent else None


Factor = tuple[Term, int]
"""A term in a product, with 1 if it multiplies or -1 if it divides."""


def factors(t: Term, sign: int = 1, depth: int = 3) -> Iterator[tuple[Term, int, list[Factor]]]:
    """Yields each way to write a product as one factor, its sign and the others, nearest first.

    For `a * b / c` these are the whole, then `a * b`, `a` and `b` with the sign 1, and `c` with -1.
    So a pattern finds its factor however the product is ordered or bracketed. Factors of 1 are left
    out of the others, and `depth` bounds the search.
    """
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
    """Yields the `factors` of a product that is given as a list of parts."""
    for index, part in enumerate(parts):
        for found, sign, others in factors(*part):
            yield found, sign, others + parts[:index] + parts[index + 1 :]


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A reduction's operand, that operand's shape, and the axes that are reduced."""

    operand: Term
    """What is reduced, in the frame of `shape`."""
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, node: Node) -> "Reduction":
        axes = tuple(sorted(map(int, node.eqn.params["axes"])))
        return cls(term(node.inputs[0]), node.inputs[0].aval.shape, axes)

    @property
    def count(self) -> int:
        """How many elements go into each result."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def groups(self) -> Layout:
        """The layout that says which result each element of the operand goes to."""
        return layouts.reduction_result(self.shape, self.axes)


def as_broadcast_reduction(t: Term, op: str) -> Reduction | None:
    """Returns the reduction, if `t` is an `op` that is broadcast back over its own operand.

    That is what `keepdims=True` gives. The operand is then in the frame of `t`, so the two can be
    compared. A sum that is broadcast along any other axes does not match.
    """
    if t.op != op or not is_float(t.node.inputs[0]):
        return None
    reduction = Reduction.of(t.node)
    return reduction if t.inner.layout == reduction.groups else None
