"""Finds any softmax between two matmuls, so that one that does not match is still reported."""

from collections.abc import Iterator

from rlx_jax.passes.matcher import matmuls
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.terms import as_view, is_cast, is_float, term
from rlx_jax.passes.patterns.softmax import softmax

_FURTHEST = 24  # The search goes this many steps back from the matmul, and from the softmax.
_READ = ("mul", "div", "select_n", "dot_general", "neg", "stop_gradient")
_READ_BEFORE = (*_READ, "add", "sub", "tanh")


def why_unlike(weights: Value) -> str | None:
    """Returns what keeps these weights from attention, if they are a softmax of a matmul at all.

    The answer names the first step that the pattern cannot read. It is the reason of last resort.
    """
    for value, after in _upstream(weights):
        if not (found := softmax(term(value))):
            continue
        for source, before in _upstream(found.logits.value):
            if source.node and _is_matmul(source.node):
                if step := _first_unread(after, _READ):
                    return f"its weights go through {step} after the softmax"
                if step := _first_unread(before, _READ_BEFORE):
                    return f"its scores go through {step} before the softmax"
                return "its steps are in an order or a layout that the kernel cannot reproduce"
    return None


def _is_matmul(node: Node) -> bool:
    return node.op == "dot_general" and bool(matmuls.roles(node, 0)[1])


def _upstream(start: Value) -> Iterator[tuple[Value, tuple[Node, ...]]]:
    """Yields the floats that lead to `start`, and the steps between, up to a matmul or kernel."""
    front: list[tuple[Value, tuple[Node, ...]]] = [(start, ())]
    seen = {start}
    for value, steps in front:  # It grows as it is read, so the nearest come first.
        yield value, steps
        node = value.node
        if not node or node.call or _is_matmul(node) or len(steps) == _FURTHEST:
            continue
        # Weights and scores are the largest arrays in attention, so a much smaller one is neither.
        for source in node.inputs:
            if source not in seen and is_float(source) and 2 * source.aval.size >= start.aval.size:
                seen.add(source)
                front.append((source, (*steps, node)))


def _first_unread(steps: tuple[Node, ...], read: tuple[str, ...]) -> str | None:
    others = (n.name for n in steps if n.op not in read and not as_view(n) and not is_cast(n))
    return next(others, None)
