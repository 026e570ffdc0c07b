"""Runs patterns over a program: finds their rewrites, and judges whether each may be made.

A rewrite's *root* is the node that it replaces, its *leaves* are the values that the new code
reads, and its *cone* is every node between them. For `x * rsqrt(mean(x * x) + eps)` the root is the
outer product, the one leaf is `x`, and the cone is all the arithmetic.

A pattern checks only its formula. What could make any match wrong or wasteful is checked here,
once: an intermediate result that something else reads, a rounding or a `stop_gradient` that the
kernel would drop, a custom derivative, and a sharding that the kernel cannot keep.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp

from rlx_jax.ir.compat import AnyJaxpr, open_jaxpr
from rlx_jax.ir.shapes import aval_of
from rlx_jax.passes.marks import Mark, is_differentiated
from rlx_jax.passes.matcher.emission import calls_around, write_jaxpr
from rlx_jax.passes.matcher.graph import (
    Graph,
    Node,
    Value,
    graph_of,
    has_plain_derivative,
    is_plain_call,
)
from rlx_jax.passes.matcher.layouts import Unaligned
from rlx_jax.passes.matcher.replacements import Traces, trace_replacement
from rlx_jax.passes.matcher.rewrites import Miss, Rewrite, leaves
from rlx_jax.passes.matcher.table import Flags, Neighbours, Pattern, flags_of
from rlx_jax.passes.matcher.terms import as_view, is_float, precision, term

_DEEPEST = 12  # No pattern has more steps between an intermediate result and a leaf.


def apply_patterns(jaxpr: AnyJaxpr, patterns: Sequence[Pattern]) -> AnyJaxpr:
    """Returns `jaxpr` after one sweep of the patterns, or itself if they have nothing to say."""
    graph = graph_of(jaxpr)
    accepted: list[tuple[Rewrite, AnyJaxpr]] = []
    taken: set[Node] = set()
    misses: dict[Node, Mark] = {}
    traces: Traces = {}
    flags = flags_of(graph)
    for pattern, candidate in _candidates(flags, patterns, taken):
        if isinstance(candidate, Miss):
            misses[candidate.anchor] = candidate.mark
            continue
        cone = cone_of(candidate.root, [*leaves(candidate.operands), *candidate.borrowed])
        # A node belongs to one rewrite at most, and differentiated code is never rewritten.
        if not taken.isdisjoint(cone) or any(map(_is_in_derivative, cone)):
            continue
        if not flags.permits(pattern, candidate, cone):
            continue
        objection = flags.boundary_in(pattern, candidate, cone) or _objection(candidate, cone)
        outcome = objection or candidate.too_costly or _replacement(candidate, traces)
        if not isinstance(outcome, str):
            accepted.append((candidate, outcome))
            # Views cost nothing to repeat, so several rewrites may read through the same ones.
            taken.update(node for node in cone if node is candidate.root or not as_view(node))
        elif candidate.anchor and candidate.mark:
            misses[candidate.anchor] = Mark("near_miss", candidate.mark.kind, outcome)
    # A boundary only cuts a kernel's chain short, so it gets no place among the missed calls.
    misses = {node: mark._replace(place=node.position) for node, mark in misses.items()}
    misses |= {node: miss.mark for node, miss in flags.boundaries.items()}
    # A near miss is not reported for a node that another candidate took after all.
    left = {n: mark for n, mark in misses.items() if n not in taken and not _is_in_derivative(n)}
    return write_jaxpr(graph, accepted, left)


def apply_rewrites(
    graph: Graph, rewrites: Iterable[Rewrite], *, any_sharding: bool = True
) -> AnyJaxpr:
    """Returns the graph's jaxpr after rewrites that are always right, and so are not judged."""
    traces: Traces = {}
    pairs = [(r, trace_replacement(r, traces, any_sharding=any_sharding)) for r in rewrites]
    return write_jaxpr(graph, pairs, {})


def _candidates(
    flags: Flags, patterns: Sequence[Pattern], taken: set[Node]
) -> Iterator[tuple[Pattern, Rewrite | Miss]]:
    """Yields what the patterns find. The caller adds to `taken`, which ends a node's turn."""
    for node in flags.own:
        for pattern in patterns:
            if node in taken or not flags.offers(node, pattern):
                continue
            try:
                for candidate in pattern.match(node, Neighbours(flags, pattern.takes_in, node)):
                    if candidate is not None:
                        yield pattern, candidate
                    if node in taken:
                        break
            # No strided view describes what the pattern tried to read, so it does not match.
            except Unaligned:
                continue


def _is_in_derivative(node: Node) -> bool:
    return any(is_differentiated(each.eqn) for each in (*node.ancestors, node))


def cone_of(root: Node, stops: Iterable[Value]) -> set[Node]:
    """Returns the nodes between a root and its leaves, with the root.

    Uniform constants, and constant masks and indices, are left out, since matches may share them.
    """
    cone, pending, ends = {root}, [root], set(stops)
    while pending:
        for value in pending.pop().inputs:
            is_shared = value.known and (value.known.is_uniform or not is_float(value))
            if value.node and value.node not in cone and value not in ends and not is_shared:
                cone.add(value.node)
                pending.append(value.node)
    return cone


def _objection(rewrite: Rewrite, cone: set[Node]) -> str | None:
    """Returns why a match must not be rewritten, or None if it may be.

    Patterns look through calls, casts and `stop_gradient`, so that only this function judges them.
    """
    inputs = leaves(rewrite.operands)
    # JAX's logsumexp has a custom derivative that is the plain one, so it may be replaced whole.
    around = [
        call
        for call in rewrite.root.ancestors
        if not (has_plain_derivative(call.eqn) and call.outputs == rewrite.root.outputs)
    ]
    reached = [*around, *(call for v in inputs for call in calls_around(v))]
    if not all(is_plain_call(call.eqn) for call in reached):
        return "part of it is inside a function with a custom derivative"
    if any(map(_awaits_reduction, inputs)):
        return "one of its arrays is marked as reduced or unreduced over the mesh"
    kept = {*rewrite.root.outputs, *rewrite.also}
    ends = [*inputs[: rewrite.data], *kept]
    # The kernel keeps its intermediates wide. Dropping a rounding changes nothing that matters only
    # if the data or the result is already that coarse.
    least = min(precision(v.aval.dtype) for v in ends if jnp.issubdtype(v.aval.dtype, jnp.floating))
    for node in sorted(cone, key=lambda node: node.position):
        for value in node.outputs:
            if value in kept or value.known or not jnp.issubdtype(value.aval.dtype, jnp.floating):
                continue
            if precision(value.aval.dtype) < least:
                return f"it rounds to {value.aval.dtype} on the way"
            # The plain code would have to stay for that reader, and the work would be done twice.
            is_read_elsewhere = value.is_result or not cone.issuperset(value.users)
            if is_read_elsewhere and not _is_view(value, [*inputs, *rewrite.borrowed]):
                return "one of its intermediate results is used elsewhere"
    if not rewrite.keeps_steps:
        # A softmax's shift cancels, so the `stop_gradient` that JAX puts on it does not count.
        essential = cone_of(rewrite.root, [*inputs, *rewrite.shifts, *rewrite.borrowed])
        if any(node.op == "stop_gradient" for node in essential) or _hides_stop(inputs, cone):
            return "a stop_gradient changes its derivative"
    return None


def _awaits_reduction(value: Value) -> bool:
    types = value.aval.sharding.spec, value.aval.mat
    return any(each.reduced or each.unreduced for each in types)


def _hides_stop(inputs: list[Value], cone: set[Node]) -> bool:
    """Returns whether a `stop_gradient` lies between two of the leaves.

    A leaf that is also an intermediate result, like `s` in `x / s / s`, cuts the cone short. So
    this searches on behind each leaf that the match reads more than once.
    """
    if len(inputs) < 2:
        return False
    reads = collections.Counter(
        term(value).value for node in cone if not as_view(node) for value in node.inputs
    )
    front = {(value, False) for value in inputs if reads[value] > 1}
    differentiable = (value for value in inputs if is_float(value))
    # Nothing before the earliest leaf can lead to a leaf, so the search stops there.
    first = min((value.node.position if value.node else -1 for value in differentiable), default=-1)
    for _ in range(_DEEPEST):
        front = {
            (term(source).value, is_stopped or value.node.op == "stop_gradient")
            for value, is_stopped in front
            if value.node and value.node.position > first and not value.node.call
            for source in value.node.inputs
        }
        if any(is_stopped and value in inputs for value, is_stopped in front):
            return True
    return False


def _is_view(value: Value, inputs: list[Value]) -> bool:
    """Returns whether a value is only a view of a leaf, and so costs nothing to keep."""
    while value not in inputs and value.node and (step := as_view(value.node)):
        value = step[0]
    return value in inputs


def _replacement(rewrite: Rewrite, traces: Traces) -> AnyJaxpr | str:
    """Returns the traced replacement, or why it cannot stand in for the matched code."""
    wanted = [value.aval for value in (*rewrite.root.outputs, *rewrite.also)]
    try:
        replacement = trace_replacement(rewrite, traces)
    except Exception as error:  # JAX does not export the class, and has no way to ask first.
        if type(error).__name__ != "ShardingTypeError":
            raise
        return "its arrays are sharded along axes that the kernel would have to merge or split"
    got = map(aval_of, open_jaxpr(replacement).outvars)
    if [(a.shape, a.dtype, a.mat) for a in got] != [(a.shape, a.dtype, a.mat) for a in wanted]:
        return "the kernel's result would have another type"
    return replacement
