"""A raised cross-entropy takes in a logsumexp of its own logits, such as that of a z-loss.

The kernel has that number anyway, and returns it as a second output. Nothing else then reads the
logits, so the loss may go on to take in their matmul.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax import Array

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.lowering.common.loss_terms import Terms
from rlx_jax.lowering.common.sources.losses import PlainLoss
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value, graph_of
from rlx_jax.passes.matcher.rewrites import Rewrite
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import as_view, is_float, term
from rlx_jax.passes.ordering import bring_forward
from rlx_jax.passes.patterns.losses import source_of
from rlx_jax.passes.patterns.softmax import Softmax, logsumexp
from rlx_jax.primitives.losses import INTEGER_LOSS

_FUSED = Mark("fused", INTEGER_LOSS.kind, "fused with a logsumexp of its logits")


def _is_raised_loss(node: Node) -> bool:
    return bool(node.call and node.call.kernel is INTEGER_LOSS and node.call.source)


def _losses_of(logits: Value) -> Iterator[Node]:
    """Yields the raised losses that read an array, or a view of it."""
    for user in logits.users:
        if _is_raised_loss(user):
            yield user
        elif as_view(user):
            yield from _losses_of(user.outputs[0])


def _pair(node: Node) -> tuple[Softmax, Node] | None:
    """Returns the logsumexp that a node completes, and the loss that has the same logits."""
    if node.op not in ("add", "log") or not is_float(total := node.outputs[0]):
        return None
    own = term(total)
    inner = next((t for t in (own, *own.args_if("add")) if t.op == "log"), None)
    while inner and inner.op in ("log", "abs"):
        inner = inner.args[0]
    if not inner or inner.op != "reduce_sum":
        return None
    shape = inner.node.inputs[0].aval.shape
    rows = layouts.reduction_result(shape, [len(shape) - 1])
    if not shape or total.aval.size * shape[-1] != inner.node.inputs[0].aval.size:
        return None
    try:
        found = logsumexp(own.along(rows))
    except layouts.Unaligned:
        return None
    if not found or found.sums.groups != rows:
        return None
    for loss in _losses_of(found.logits.value):
        logits = loss.inputs[0]
        if term(logits) == found.logits and logits.aval.shape[-1] == shape[-1]:
            return found, loss
    return None


def put_before_losses(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Moves each such logsumexp before its loss, and the loss's operands before both.

    The kernel then stands where the logsumexp did, before every reader of either.
    """
    nodes = graph_of(jaxpr).nodes
    if not any(map(_is_raised_loss, nodes)):
        return jaxpr
    for node in nodes:
        if (pair := _pair(node)) and not pair[1].parent:
            jaxpr = bring_forward(jaxpr, [*node.ancestors, node][0].eqn, pair[1].eqn)
    return jaxpr


@pattern(starts_from=OpCaps.REDUCTION)
def match(node: Node) -> Iterator[Rewrite]:
    found, loss = _pair(node) or (None, None)
    if not (found and loss and loss.call) or loss.parent or loss.position < node.position:
        return
    if any(value.node and value.node.position > node.position for value in loss.inputs):
        return
    source: Any = loss.call.source
    options = {
        "terms": dataclasses.replace(loss.call.attrs["terms"], with_logsumexp=True),
        "source": dataclasses.replace(source, of_logsumexp=source_of(found)),
        "count": len(loss.outputs),
    }
    yield Rewrite(
        node,
        _build,
        loss.inputs,
        options,
        _FUSED,
        host=loss,
        also=loss.outputs,
        shifts=found.shifts,
        borrowed=[found.logits.value],  # The loss may read a widened copy of this.
    )


def _build(
    logits: Array, labels: Array, *, terms: Terms, source: PlainLoss, count: int
) -> list[Array]:
    """Returns the logsumexp, and then the `count` outputs that the loss had before."""
    outputs = INTEGER_LOSS.in_place_of(source)(logits, labels, terms=terms)
    return [outputs[1], *outputs[:count]]
