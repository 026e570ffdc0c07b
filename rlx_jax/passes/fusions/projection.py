"""A cross-entropy takes in the matmul that makes its logits, so that they are never stored.

The loss is already a kernel call with integer labels, whether the user made it or `patterns.losses`
did. Its logits must be `hidden @ kernel`, in any order of axes, followed by any of these in turn: a
bias for each class, a soft cap `c * tanh(z / c)`, and a slice that drops some tokens.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.loss_terms import Terms
from rlx_jax.lowering.common.numerics import accumulator, apply_cap
from rlx_jax.lowering.common.sources.losses import (
    PlainLoss,
    PlainProjectedLoss,
    without_ends,
)
from rlx_jax.passes.costs import why_not_trade
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt, is_pinned
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, is_float, is_near, split_constant, term
from rlx_jax.primitives.losses import projected_loss

_Window = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The starts, limits and strides of a slice of the tokens."""

_FUSED = Mark("fused", OpKind.LINEAR_CROSS_ENTROPY, "fused with the matmul that makes its logits")


@pattern(starts_from=OpCaps.BLAS)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    call = node.call
    is_loss = call and call.kernel.kind == OpKind.SOFTMAX_CROSS_ENTROPY_WITH_LOGITS
    if call and is_loss and is_float(node.inputs[0]) and not is_pinned(call):
        yield attempt(_rewrite, node)


def _rewrite(node: Node) -> Rewrite | None:
    """Peels the slice, the cap and the bias off the loss's logits, and expects a matmul there."""
    logits, shape, window = term(node.inputs[0]), node.inputs[0].aval.shape, None
    classes = shape[-1]
    if logits.op == "slice" and logits.inner.layout == layouts.whole(logits.size):
        # As in `logits[:, :-1]`. The same tokens are dropped before the matmul.
        params, whole = logits.node.eqn.params, logits.node.inputs[0]
        if whole.aval.shape[-1] != classes or logits.inner.value.aval.shape[-1] != classes:
            return None
        strides = params["strides"] or (1,) * whole.aval.ndim
        window = params["start_indices"][:-1], params["limit_indices"][:-1], strides[:-1]
        logits, shape = term(whole), whole.aval.shape
    logits, softcap = _split_softcap(logits)
    # The logits' frame has two digits: one steps over the tokens, and one across the classes.
    tokens, across = (math.prod(shape[:-1]), classes), (classes, 1)
    bias = None
    for matmul, other in logits.either_way("add"):
        if matmul.op == "dot_general" and not other.varies(tokens):
            logits, bias = matmul, Operand(other.along([across]), (classes,))
    if logits.op != "dot_general" or not all(map(is_float, logits.node.inputs)):
        return None
    # The kernel is whichever operand varies with the class, and all tokens must share it.
    hidden, kernel = sorted(matmuls.operands(logits), key=lambda v: v.varies(across))
    if hidden.varies(across) or kernel.varies(tokens):
        return None
    # This reads it as `[classes, depth]`, and then transposes that.
    columns = kernel.along([across]).along([(kernel.size, 1), (classes, kernel.size)])
    operands = [
        Operand(hidden.along([tokens]), (*shape[:-1], hidden.size), hidden.dtype),
        Operand(columns, (kernel.size, classes), kernel.dtype),
        bias,
        node.inputs[1],
    ]
    call = node.eqn.params["call"]
    options = {
        "softcap": softcap,
        "terms": call.attrs["terms"],
        "window": window,
        "precision": matmuls.matmul_precision(logits.node),
        "source": call.source,
    }
    # The plain code stores the logits and their gradient, and the kernel a piece of one of them.
    stored = 2 * logits.size * node.inputs[0].aval.dtype.itemsize
    return Rewrite(
        node,
        _build,
        operands,
        options,
        _FUSED,
        host=node,
        data=2,
        too_costly=why_not_trade(stored, "a fourth matmul in training"),
        anchor=logits.node,
    )


def _split_softcap(logits: Term) -> tuple[Term, float | None]:
    """Returns `z` and `c` if the logits are `c · tanh(z / c)`, and else the logits and None."""
    cap, bent = split_constant(logits)
    if bent.op == "tanh" and cap > 0:
        factor, inner = split_constant(bent.args[0])
        if is_near(factor * cap, 1, bent.inner.dtype):
            return inner, cap
    return logits, None


def _build(
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    *,
    window: _Window | None,
    precision: str | None,
    softcap: float | None,
    terms: Terms,
    source: PlainLoss | None,
) -> list[Array]:
    def loss(hidden: Array, labels: Array) -> list[Array]:
        with jax.default_matmul_precision(precision):
            return _loss(hidden, kernel, bias, labels, softcap, terms, source)

    if not window:
        return loss(hidden.reshape(*labels.shape, -1), labels)
    # The dropped tokens have a cotangent of 0, which plain code multiplies by any NaN on the way.
    kept = tuple(map(slice, *window))
    if softcap:  # Its slope depends on their logits.
        everyone = jnp.zeros(hidden.shape[:-1], labels.dtype)
        everyone = everyone.at[kept].set(labels.reshape(everyone[kept].shape))
        return [output[kept] for output in loss(hidden, everyone)]
    losses, *more = loss(hidden[kept].reshape(*labels.shape, -1), labels)
    wide = losses.dtype
    unused = (hidden.sum(range(hidden.ndim - 1), wide) * kernel.sum(1, wide)).sum()
    # This adds 0, but sends a cotangent of 0 through every token, as the plain code does.
    return [losses + lax.select(False, unused, jnp.zeros_like(unused)), *more]


def _loss(
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    softcap: float | None,
    terms: Terms,
    source: PlainLoss | None,
) -> list[Array]:
    """Calls the kernel with the behaviour of the plain loss `source`, if there was one."""
    logit = None
    # The plain code clamps a label that is out of range, so it reads the first or the last logit.
    if source and source.has_ends:
        wide = accumulator(hidden, kernel)

        def logit_of(column: int) -> Array:
            product = (hidden.astype(wide) * kernel[:, column].astype(wide)).sum(-1)
            return apply_cap(product if bias is None else product + bias[column], softcap)

        labels, logit = without_ends(labels, logit_of(0), logit_of(-1), terms)
    plain = source and PlainProjectedLoss(source)
    outputs = projected_loss(hidden, kernel, bias, labels, softcap, terms, source=plain)
    loss, *more = jax.tree.leaves(outputs)
    return [loss if logit is None else loss - logit, *more]
