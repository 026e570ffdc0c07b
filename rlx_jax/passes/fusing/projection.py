"""A cross-entropy takes in the product that makes its logits, so that they are never stored."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array, lax

from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matching import layouts, products
from rlx_jax.passes.matching.graph import Node
from rlx_jax.passes.matching.rewrites import Miss, Operand, Rewrite, attempt, is_pinned
from rlx_jax.passes.matching.terms import Term, is_float, is_near, scaled, term
from rlx_jax.primitives.losses import projected_loss

_FUSED = Mark("fused", OpKind.LINEAR_CROSS_ENTROPY, "fused with the product that makes its logits")


def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    call = node.call
    is_loss = call and call.kernel.kind == OpKind.SOFTMAX_CROSS_ENTROPY_WITH_LOGITS
    if call and is_loss and is_float(node.inputs[0]) and not is_pinned(call):
        yield attempt(_rewrite, node)


def _rewrite(node: Node) -> Rewrite | None:
    logits, shape, window = term(node.inputs[0]), node.inputs[0].aval.shape, None
    classes = shape[-1]
    if logits.op == "slice" and logits.inner.layout == layouts.whole(logits.size):
        # As in `logits[:, :-1]`. The same tokens are dropped before the product.
        params, whole = logits.node.eqn.params, logits.node.inputs[0]
        if whole.aval.shape[-1] != classes or logits.inner.value.aval.shape[-1] != classes:
            return None
        strides = params["strides"] or (1,) * whole.aval.ndim
        window = params["start_indices"][:-1], params["limit_indices"][:-1], strides[:-1]
        logits, shape = term(whole), whole.aval.shape
    logits, softcap = _uncapped(logits)
    tokens, across = (math.prod(shape[:-1]), classes), (classes, 1)
    bias = None
    for product, other in logits.either_way("add"):
        if product.op == "dot_general" and not other.varies(tokens):
            logits, bias = product, Operand(other.along([across]), (classes,))
    if logits.op != "dot_general" or not all(map(is_float, logits.node.inputs)):
        return None
    hidden, kernel = sorted(products.operands(logits), key=lambda v: v.varies(across))
    if hidden.varies(across) or kernel.varies(tokens):
        return None
    columns = kernel.along([across]).along([(kernel.size, 1), (classes, kernel.size)])
    operands = [
        Operand(hidden.along([tokens]), (*shape[:-1], hidden.size), hidden.dtype),
        Operand(columns, (kernel.size, classes), kernel.dtype),
        bias,
        node.inputs[1],
    ]
    precision = products.matmul_precision(logits.node)
    options = {"softcap": softcap, "window": window, "precision": precision}
    return Rewrite(node, _build, operands, options, _FUSED, host=node, data=2, anchor=logits.node)


def _uncapped(logits: Term) -> tuple[Term, float | None]:
    """`z` and `c`, if the logits are `c · tanh(z / c)`."""
    cap, bent = scaled(logits)
    if bent.op == "tanh" and cap > 0:
        factor, inner = scaled(bent.args[0])
        if is_near(factor * cap, 1, bent.inner.dtype):
            return inner, cap
    return logits, None


def _build(
    hidden: Array,
    kernel: Array,
    bias: Any,
    labels: Array,
    *,
    window: Any,
    precision: Any,
    softcap: Any,
) -> Array:
    if window:
        depth = hidden.shape[-1]
        hidden = lax.slice(hidden, (*window[0], 0), (*window[1], depth), (*window[2], 1))
    with jax.default_matmul_precision(precision):
        return projected_loss(hidden.reshape(*labels.shape, -1), kernel, bias, labels, softcap)
