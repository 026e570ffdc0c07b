"""Finds the sum `y = Σ c · h`, in a scan's body or over the states that the scan has stacked.

It may be a product and a `sum`, or an `einsum`. In the body, a skip term may be added to it.
"""

import dataclasses
from collections.abc import Iterator

from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Layout
from rlx_jax.passes.matcher.rewrites import Miss
from rlx_jax.passes.matcher.terms import (
    Reduction,
    Term,
    as_view,
    is_cast,
    is_float,
    split_constant,
    term,
)
from rlx_jax.passes.patterns.scans.loops import Loop

_TOO_EARLY = "y is read from the state before its update"
_NO_SUM = "its result is not a sum of c · h over the state axis"


@dataclasses.dataclass(frozen=True)
class Readout:
    """How a scan's states become `y`."""

    root: Node
    """The scan, or the sum after it. Its last output is `y`."""
    total: Value
    """The result of the sum itself."""
    c: list[Term]
    """The factors beside the state, in the frame of the stacked states."""
    groups: Layout
    """Which of the sums each element of the stacked states goes to."""
    view: Layout
    """Where each element of `y` lies among the sums."""
    skip: list[Term]
    """The factors of what the body adds to the sum, in the frame of `y`."""
    scale: float = 1.0
    """A constant by which the body multiplies the sum."""


def miss(loop: Loop, reason: str) -> Miss:
    """Returns a near miss of `selective_scan` at this scan."""
    return Miss(OpKind.SELECTIVE_SCAN, loop.node, reason)


def inverse(layout: Layout) -> Layout:
    """Returns the layout that undoes one which repeats nothing."""
    places = layouts.axes_of([size for size, _ in layout])
    order = sorted(range(len(layout)), key=lambda digit: -layout[digit][1])
    return layouts.canonical(places[digit] for digit in order)


def readout(loop: Loop, state: Term) -> Readout:
    """Finds how a scan with one stacked result reads its new state, or raises a `Miss`."""
    result = loop.each_step(term(loop.stacked[0]))
    if loop.is_carry(result):
        raise miss(loop, _TOO_EARLY)
    # The scan stacks the states themselves, so the sum must come after it.
    if result.inner.value is state.value:
        return _after_the_scan(loop, state, result.inner)
    addends = loop.args(result) if result.op == "add" else []
    # Either addend may be the sum, and the other is then the skip term.
    for total, *skip in (addends, addends[::-1]) if addends else ([result],):
        scale, total = split_constant(total) if loop.is_inside(total) else (1.0, total)
        if found := sum_of(loop, total, state):
            view = loop.over_time(total.inner)
            return Readout(loop.node, total.inner.value, *found, view, skip, scale)
        if any(loop.is_carry(factor) for factor, _ in _factors(loop, total)):
            raise miss(loop, _TOO_EARLY)
    raise miss(loop, _NO_SUM)


def _factors(loop: Loop, total: Term) -> Iterator[tuple[Term, list[Term]]]:
    """Yields each factor of what a sum in the body adds up, with the others."""
    found = loop.is_inside(total) and _sum(total.node)
    return loop.among(list(map(loop.each_step, found[0])) if found else [])


def sum_of(loop: Loop, total: Term, state: Term) -> tuple[list[Term], Layout] | None:
    """Matches `Σ weights · state` in the body.

    It returns the weights' factors, and which sum each element goes to, in the frame of `state`.
    """
    for factor, weights in _factors(loop, total):
        if factor.inner.value is state.value and (found := _sum(total.node)):
            frame = _frame(loop, state, loop.over_time(factor.inner))
            groups = layouts.canonical([(loop.length, total.inner.value.aval.size), *found[1]])
            return [t.along(frame) for t in weights], layouts.compose(frame, groups)
    return None


def _after_the_scan(loop: Loop, state: Term, stacked: Term) -> Readout:
    """Finds the sum among the readers of the stacked states, or raises a `Miss`."""
    last, states = loop.node.outputs
    for node in _readers(states):
        parts, groups = _sum(node) or ([], ())
        for factor, c in loop.among(parts):
            if factor.inner.value is not states:
                continue
            # The kernel will stand where the sum is, which is too late for such a reader.
            if any(user.position < node.position for user in last.users):
                raise miss(loop, "the last state is read before y is formed")
            frame = _frame(
                loop, state, layouts.compose(factor.inner.layout, loop.over_time(stacked))
            )
            c, groups = [t.along(frame) for t in c], layouts.compose(frame, groups)
            total = node.outputs[0]
            return Readout(node, total, c, groups, layouts.whole(total.aval.size), [])
    raise miss(loop, _NO_SUM)


def _readers(value: Value, depth: int = 8) -> Iterator[Node]:
    """Yields the nodes that read a value, or read a view or a multiple of it."""
    for user in value.users:
        yield user
        is_factor = user.op in ("mul", "stop_gradient") or as_view(user) or is_cast(user)
        if depth and is_factor:
            yield from _readers(user.outputs[0], depth - 1)


def _sum(node: Node | None) -> tuple[list[Term], Layout] | None:
    """Returns the factors of what a node sums, and which result each product goes to."""
    if not node or node.op not in ("reduce_sum", "dot_general"):
        return None
    if not all(map(is_float, (*node.inputs, *node.outputs))):
        return None
    if node.op == "reduce_sum":
        reduction = Reduction.of(node)
        return [reduction.operand], reduction.groups
    left, right = matmuls.operands(term(node.outputs[0]))
    return [left.term, right.term], layouts.canonical(
        [(node.outputs[0].aval.size, 1), (left.size, 0)]
    )


def _frame(loop: Loop, state: Term, read: Layout) -> Layout:
    """Returns where each stacked state lies among the products that are summed.

    `read` is the layout through which those products read the states.
    """
    if layouts.repeats(read):
        raise miss(loop, "each state is read into more than one y")
    return layouts.compose(loop.over_time(state), inverse(read))
