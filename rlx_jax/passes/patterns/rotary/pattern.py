"""Matches rotary position embeddings (Su et al., 2021), which turn pairs of features.

With `a` and `b` for the first and the second feature of each pair, code writes one of two formulas:

- `x * cos + join(-b, a) * sin`, whose tables have an entry for each feature;
- `join(a * cos - b * sin, b * cos + a * sin)`, whose tables have one for each pair.

The pairs are the two halves of a head or its neighbouring features, and `join` is the concatenation
or the stack that puts them back so. Features that do not turn may be appended afterwards.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jax import Array

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common import rotation
from rlx_jax.passes.costs import why_slower_in_jnp
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, storage
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Layout, Shape
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, as_view, is_cast, is_float, is_widening, term
from rlx_jax.passes.patterns.rotary import pieces
from rlx_jax.passes.patterns.rotary.pieces import JOINS
from rlx_jax.primitives.positions import ROTATION

_KIND = OpKind.ROPE
_RAISED = Mark("raised", _KIND, "raised from a plain rotary embedding")


@dataclasses.dataclass(frozen=True)
class _Match:
    """The parts of either formula."""

    x: Term
    """The array that the pairs are taken from, which may have further features."""
    cos: Term
    sin: Term
    rows: Shape
    """The axes before the features."""
    turned: int
    """The number of features that turn."""
    interleaved: bool
    sign: int = 1
    """This is -1 if the pairs turn the other way."""
    copies: tuple[Term, ...] = ()
    """Tables that the code computes a second time, and that the kernel does not need."""
    view: Layout = ()
    """How the matched node reads the result, if it has the rows in another order."""


# An `einsum` with nothing to sum is a matmul, so a match may hold one.
@pattern(starts_from=OpCaps.ELEMENTWISE, may_contain=OpCaps.BLAS)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op not in ("add", *JOINS) or not is_float(y := node.outputs[0]) or not y.aval.ndim:
        return
    if found := _sum_of_products(node) if node.op == "add" else _join_of_sums(node):
        yield attempt(_rewrite, node, found)


def _products(t: Term) -> list[tuple[Term, Term]]:
    """Returns the two factors of an elementwise product, in both orders."""
    if t.op != "dot_general":
        return t.either_way("mul")
    (summed, _), batches = t.node.eqn.params["dimension_numbers"]
    if summed or not all(map(is_float, t.node.inputs)):
        return []
    # The result has the batch axes, then the first operand's other axes, then the second's.
    found, free = [], itertools.count(len(batches[0]))
    for value, batch in zip(t.node.inputs, batches, strict=True):
        axes = tuple(batch.index(a) if a in batch else next(free) for a in range(value.aval.ndim))
        spread = layouts.broadcast(value.aval.shape, t.inner.value.aval.shape, axes)
        found.append(term(value, layouts.compose(t.inner.layout, spread)))
    return [(found[0], found[1]), (found[1], found[0])]


def _sum_of_products(node: Node) -> _Match | None:
    """Matches `x * cos + join(-b, a) * sin`."""
    y = node.outputs[0]
    for straight, crossed in term(y).either_way("add"):
        for swapped, sin in _products(crossed):
            if swapped.op in JOINS and (found := _crossed(straight, swapped, sin, y.aval.shape)):
                return found
    return None


def _crossed(straight: Term, swapped: Term, sin: Term, shape: Shape) -> _Match | None:
    """Matches the parts of that formula, in the frame of the join."""
    join, view, turned = swapped.node, swapped.inner.layout, shape[-1]
    if len(join.inputs) != 2 or layouts.repeats(view) or turned % 2:
        return None
    negated, a = map(term, join.inputs)
    runs = [pieces.run_of(join, part) for part in join.inputs]
    if negated.op != "neg" or runs not in ([1, 1], [turned // 2] * 2):
        return None
    # The sum may read the join with its rows in another order, as it does under `vmap`.
    *rows, features = (digit for _, digit in storage.stored_digits(view, shape))
    back, count = layouts.inverse(view), a.size * 2 // turned
    source = pieces.paired_source(a, negated.args[0], count, interleaved=runs[0] == 1)
    for x, cos in _products(straight):
        if features == (turned, 1) and x.along(back) == source:
            parts = x.along(back), cos.along(back), sin.along(back)
            sizes = tuple(size for size, _ in rows)
            return _Match(*parts, sizes, turned, runs[0] == 1, view=view if len(view) > 1 else ())
    return None


def _signed_products(t: Term) -> Iterator[tuple[int, Term, Term, int, Term, Term]]:
    """Yields each way to read a term as `±p · q ± r · s`."""

    def unsigned(t: Term, sign: int) -> tuple[int, Term]:
        return (-sign, t.args[0]) if t.op == "neg" else (sign, t)

    def readings(t: Term, sign: int) -> Iterator[tuple[int, Term, Term]]:
        sign, t = unsigned(t, sign)
        for p, q in _products(t):
            own, p = unsigned(p, sign)
            own, q = unsigned(q, own)
            yield own, p, q

    if t.op in ("add", "sub"):
        first, second = readings(t.args[0], 1), readings(t.args[1], 1 if t.op == "add" else -1)
        for one, other in itertools.product(first, second):
            yield *one, *other
            yield *other, *one


def _is_same_table(t: Term, other: Term) -> bool:
    """Returns whether two terms are one table, or the same function of one array of angles."""
    if t == other:
        return True
    is_plain = t.op in ("cos", "sin") and t.inner == t and other.inner == other
    return is_plain and (t.op, t.dtype) == (other.op, other.dtype) and t.args == other.args


def _join_of_sums(node: Node) -> _Match | None:
    """Matches `join(a * cos - b * sin, b * cos + a * sin)`, which may have a third part."""
    if len(node.inputs) not in (2, 3) or not all(map(is_float, node.inputs)):
        return None
    first, second = node.inputs[:2]
    shape, run = first.aval.shape, pieces.run_of(node, first)
    # A stack may be written as a concatenation along a new last axis.
    *rows, count = (shape[:-1] if shape[-1:] == (1,) else shape) or (1,)
    if second.aval.shape != shape or run not in (1, count):
        return None
    interleaved = run == 1
    if len(node.inputs) == 3 and interleaved:
        return None
    for one, a, cos, sign, b, sin in _signed_products(term(first)):
        x = one == 1 and pieces.paired_source(a, b, math.prod(rows), interleaved=interleaved)
        if not x:
            continue
        for own, b2, cos2, other, a2, sin2 in _signed_products(term(second)):
            if (own, other) != (1, -sign):
                continue
            is_same = pieces.paired_source(a2, b2, math.prod(rows), interleaved=interleaved) == x
            if is_same and _is_same_table(cos, cos2) and _is_same_table(sin, sin2):
                copies = tuple(t for t in (cos2, sin2) if t not in (cos, sin))
                return _Match(x, cos, sin, tuple(rows), 2 * count, interleaved, -sign, copies)
    return None


def _after_casts(y: Value) -> Iterator[Value]:
    """Yields a value, and then the reshapes and casts that alone read it, one after another."""
    yield y
    while (user := y.sole_user) and (
        is_cast(user) or as_view(user) == (y, layouts.whole(y.aval.size))
    ):
        y = user.outputs[0]
        yield y


def _whole_heads(node: Node, found: _Match) -> tuple[Node, Term] | None:
    """Returns the node that gives whole heads, with the features that do not turn, and those heads.

    A kernel on the turning features alone would need them copied out, and copied in again.
    """
    rows, turned = math.prod(found.rows), found.turned
    if len(node.inputs) == 3:
        join, rest = node, node.inputs[2]
    else:
        *_, y = _after_casts(node.outputs[0])
        join = y.sole_user
        is_first = join and join.op == "concatenate" and join.inputs[:-1] == [y]
        rest = join.inputs[1] if join and is_first and pieces.run_of(join, y) == turned else None
    if (
        join
        and rest
        and not found.view
        and (heads := pieces.with_rest(found.x, rest, rows, turned))
    ):
        return join, heads
    return (node, found.x) if join is not node and found.x.size == rows * turned else None


def _rewrite(node: Node, found: _Match) -> Rewrite:
    """Returns the rewrite, which reads the array in the order in which it is stored."""
    if not (whole := _whole_heads(node, found)):
        raise Miss(_KIND, node, "it turns part of each head, and does not append the rest")
    root, x = whole
    # The kernel rounds its own result, but never widens it, which would write more bytes.
    for value in _after_casts(root.outputs[0]):
        if value.node and is_cast(value.node) and not is_widening(value.node):
            root = value.node
    y, size = root.outputs[0].aval, x.size // math.prod(found.rows)
    if x.size < rotation.FEWEST_ELEMENTS:
        raise Miss(_KIND, node, f"XLA is as fast for only {x.size} values")
    if reason := why_slower_in_jnp():
        raise Miss(_KIND, node, reason)

    # Each of these steps over rows, in units of one row.
    stored = storage.stored_digits(x.layout, (*found.rows, size))
    if layouts.repeats(x.layout) or stored[-1][1] != (size, 1):
        raise Miss(_KIND, node, "a head's features are not adjacent in memory, so need a copy")
    steps = [(count, stride // size) for _, (count, stride) in stored[:-1]]

    def over_rows(t: Term, chosen: list[bool]) -> Term:
        width = t.size // math.prod(found.rows)
        digits = [(count, stride * width) for count, stride in itertools.compress(steps, chosen)]
        return t.along([*digits, (width, 1)])

    def varies(t: Term, step: tuple[int, int]) -> bool:
        return t.varies((step[0], step[1] * t.size // math.prod(found.rows)))

    chosen = [varies(found.cos, step) or varies(found.sin, step) for step in steps]
    leading = [count if on else 1 for (count, _), on in zip(steps, chosen, strict=True)]
    operands = [Operand(over_rows(x, [True] * len(steps)), (*(count for count, _ in steps), size))]
    for t in (found.cos, found.sin, *found.copies):
        table = over_rows(t, chosen)
        width = table.size // math.prod(leading)
        if layouts.repeats(layouts.compose([(math.prod(leading), width)], table.layout)):
            raise Miss(_KIND, node, "its tables would have to be broadcast in memory")
        operands.append(Operand(table, (*leading, width)))
    spec = rotation.Rotation(len(stored), found.turned, found.interleaved, y.dtype)
    order = layouts.inverse(digit for _, digit in stored)
    order = layouts.compose(found.view, order) if found.view else order
    build, options = storage.transposing(_build, {"spec": spec, "sign": found.sign}, order, y.shape)
    return Rewrite(root, build, operands, options, _RAISED, source=node, anchor=node)


def _build(
    x: Array, cos: Array, sin: Array, *copies: Array, spec: rotation.Rotation, sign: int
) -> Array:
    return ROTATION(x, cos, sin if sign == 1 else -sin, spec=spec)
