"""A cross-entropy takes in the product that makes its logits, so that they are never stored."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.numerics import accumulator, capped
from rlx_jax.lowering.common.sources.losses import (
    PlainLoss,
    PlainProjectedLoss,
    without_ends,
)
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt, is_pinned
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, is_float, is_near, scaled, term
from rlx_jax.primitives.losses import projected_loss

_FUSED = Mark("fused", OpKind.LINEAR_CROSS_ENTROPY, "fused with the product that makes its logits")


@pattern(starts_from=OpCaps.BLAS)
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
    hidden, kernel = sorted(matmuls.operands(logits), key=lambda v: v.varies(across))
    if hidden.varies(across) or kernel.varies(tokens):
        return None
    columns = kernel.along([across]).along([(kernel.size, 1), (classes, kernel.size)])
    operands = [
        Operand(hidden.along([tokens]), (*shape[:-1], hidden.size), hidden.dtype),
        Operand(columns, (kernel.size, classes), kernel.dtype),
        bias,
        node.inputs[1],
    ]
    precision, source = matmuls.matmul_precision(logits.node), node.eqn.params["call"].source
    options = {"softcap": softcap, "window": window, "precision": precision, "source": source}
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
    source: PlainLoss | None,
) -> Array:
    def loss(hidden: Array, labels: Array) -> Array:
        with jax.default_matmul_precision(precision):
            return _loss(hidden, kernel, bias, labels, softcap, source)

    if not window:
        return loss(hidden.reshape(*labels.shape, -1), labels)
    # The dropped tokens have a cotangent of 0, which plain code multiplies by any NaN on the way.
    kept = tuple(map(slice, *window))
    if softcap:  # Its slope depends on their logits.
        everyone = jnp.zeros(hidden.shape[:-1], labels.dtype)
        everyone = everyone.at[kept].set(labels.reshape(everyone[kept].shape))
        return loss(hidden, everyone)[kept]
    losses = loss(hidden[kept].reshape(*labels.shape, -1), labels)
    wide = losses.dtype
    unused = (hidden.sum(range(hidden.ndim - 1), wide) * kernel.sum(1, wide)).sum()
    return losses + lax.select(False, unused, jnp.zeros_like(unused))


def _loss(
    hidden: Array, kernel: Array, bias: Any, labels: Array, softcap: Any, source: PlainLoss | None
) -> Array:
    logit = None
    if source and source.has_ends:
        wide = accumulator(hidden, kernel)

        def logit_of(column: int) -> Array:
            product = (hidden.astype(wide) * kernel[:, column].astype(wide)).sum(-1)
            return capped(product if bias is None else product + bias[column], softcap)

        labels, logit = without_ends(labels, logit_of(0), logit_of(-1))
    plain = source and PlainProjectedLoss(source)
    loss = projected_loss(hidden, kernel, bias, labels, softcap, source=plain)
    return loss if logit is None else loss - logit
