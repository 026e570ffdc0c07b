"""Reads the slices that take a head's features apart, and the joins that put them together."""

import dataclasses
import math

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.terms import Term, is_float, term

JOINS = ("concatenate", "stack")


@dataclasses.dataclass(frozen=True)
class Piece:
    """The same columns of each row of an array: `count` of them, `step` apart from `start`."""

    source: Term
    """The whole array, with its rows in the order in which the piece has them."""
    start: int
    step: int
    count: int


def as_piece(t: Term, rows: int) -> Piece | None:
    """Returns the piece that a term is, if its frame and the sliced array both have `rows` rows."""
    if t.op not in ("slice", "split", "unstack") or not is_float(t.node.inputs[0]):
        return None
    whole, params, value = t.node.inputs[0].aval, t.node.eqn.params, t.inner.value
    shape, strides = list(value.aval.shape), [stride for _, stride in layouts.axes_of(whole.shape)]
    if t.op == "slice":
        start = sum(a * b for a, b in zip(params["start_indices"], strides, strict=True))
        strides = [
            a * b for a, b in zip(params["strides"] or [1] * whole.ndim, strides, strict=True)
        ]
    else:
        axis, index = params["axis"], t.node.outputs.index(value)
        start = strides[axis] * (sum(params["sizes"][:index]) if t.op == "split" else index)
        if t.op == "unstack":
            del strides[axis]
    if whole.size % rows or t.size % rows:
        return None
    width, count = whole.size // rows, t.size // rows
    layout = layouts.compose(t.inner.layout, layouts.canonical(zip(shape, strides, strict=True)))
    # The rows may come in any order, as `vmap` moves its axis to the front before it joins parts.
    order, columns = (layouts.compose([digit], layout) for digit in layouts.axes_of((rows, count)))
    step = columns[0][1] if columns else 1
    if len(columns) > 1 or layouts.repeats(layout) or start + (count - 1) * step >= width:
        return None
    if any(stride % width for _, stride in order):
        return None
    return Piece(term(t.node.inputs[0]).along([*order, (width, 1)]), int(start), step, count)


def run_of(join: Node, part: Value) -> int:
    """Returns how many adjacent elements of a join's result come from this part at a time."""
    axis = join.eqn.params["axis" if join.op == "stack" else "dimension"]
    return math.prod(part.aval.shape[axis:])


def paired_source(first: Term, second: Term, rows: int, *, interleaved: bool) -> Term | None:
    """Returns the array of which two terms hold the first and the second feature of each pair."""
    a, b = as_piece(first, rows), as_piece(second, rows)
    if not a or not b or a.source != b.source or a.count != b.count:
        return None
    # A piece of one column has no step to speak of.
    has_step = a.count == 1 or a.step == b.step == (2 if interleaved else 1)
    return (
        a.source if has_step and (a.start, b.start) == (0, 1 if interleaved else a.count) else None
    )


def with_rest(x: Term, rest: Value, rows: int, turned: int) -> Term | None:
    """Returns the array that has the first `turned` columns of `x`, and then those of `rest`."""
    tail = as_piece(term(rest), rows)
    if not tail or (tail.start, tail.step) != (turned, 1):
        return None
    if tail.source.size != rows * (turned + tail.count):
        return None
    is_head = as_piece(x, rows) == Piece(tail.source, 0, 1, turned)
    return tail.source if is_head or x == tail.source else None
