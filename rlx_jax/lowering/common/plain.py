"""Kernels in the fewest kinds of operation: no loops, branches, slices or gathers.

They are for backends that claim little, and make no effort to save time or memory.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common import row_norm as rows
from rlx_jax.lowering.common.attention import masking, sinks
from rlx_jax.lowering.common.attention.operands import (
    Operands,
    Options,
    apply_dropout,
    finite_padding,
    zero_padding,
)
from rlx_jax.lowering.common.attention.passes import Outputs, Results, forward_results
from rlx_jax.lowering.common.cross_entropy import finite_top
from rlx_jax.lowering.common.group_norm import GroupNorm
from rlx_jax.lowering.common.group_norm import Outputs as NormOutputs
from rlx_jax.lowering.common.loss_terms import ELSEWHERE, PLAIN, Terms
from rlx_jax.lowering.common.numerics import accumulator, activate, apply_cap


def row_norm(x: Array, scale: Array | None, bias: Array | None, *, spec: rows.RowNorm) -> Array:
    wide = x.astype(accumulator(x, scale, bias, spec.dtype))
    stats = rows.statistics(lambda f: f(wide).mean(-1, keepdims=True), spec)
    return rows.output(wide, stats, scale, bias, spec).astype(spec.dtype)


def group_norm(
    x: Array, scale: Array | None, bias: Array | None, *, spec: GroupNorm
) -> NormOutputs:
    wide = accumulator(x, scale, bias, spec.dtype)
    grouped = x.astype(wide).reshape(*x.shape[:-1], spec.groups, x.shape[-1] // spec.groups)
    axes, norm = (*range(-2 - spec.spatial_rank, -2), -1), rows.RowNorm(True, spec.epsilon, wide)
    stats = rows.statistics(lambda f: f(grouped).mean(axes, keepdims=True), norm)
    y = rows.apply_scale(rows.standardize(grouped, stats).reshape(x.shape), scale, norm)
    y = activate(spec.activation, y if bias is None else y + bias).astype(spec.dtype)
    if not spec.returns_moments:
        return y
    mean = grouped.mean(axes, keepdims=True)
    return y, mean.squeeze(axes), jnp.square(grouped - mean).mean(axes)


def _subtract_top(scores: Array) -> tuple[Array, Array, Array]:
    """Returns the scores less their top, that top, and the sum of the shifted exponentials."""
    top = lax.stop_gradient(scores).max(-1, keepdims=True)
    top = finite_top(jnp.maximum(top, jnp.finfo(scores.dtype).min))
    return scores - top, top, jnp.exp(scores - top).sum(-1, keepdims=True)


def cross_entropy(logits: Array, labels: Array, *, terms: Terms = PLAIN) -> Any:
    is_soft, classes = labels.ndim == logits.ndim, logits.shape[-1]
    wide, index = accumulator(logits, labels if is_soft else None), jnp.arange(classes, dtype="i4")
    weights = labels if is_soft else terms.weights(index == labels[..., None], classes)
    shifted, top, total = _subtract_top(logits.astype(wide))
    # An infinite logit with no weight must add nothing, where `0 · inf` would be NaN.
    is_idle = (weights == 0) & (abs(shifted) == jnp.inf)
    surprise = jnp.log(jnp.where(total == 0, 1.0, total)) - jnp.where(is_idle, 0.0, shifted)
    if is_soft:
        return (weights.astype(wide) * surprise).sum(-1)
    loss = jnp.where(weights == 0, 0.0, weights.astype(wide) * surprise).sum(-1)
    top, total = top.squeeze(-1), total.squeeze(-1)
    loss += jnp.where(labels == ELSEWHERE, (1 - terms.smoothing) * (top + jnp.log(total)), 0.0)
    return terms.outputs(loss, top, total, labels, classes)


def linear_cross_entropy(
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    *,
    softcap: float | None,
    terms: Terms,
) -> Any:
    # An ignored token may hold NaN, which would otherwise reach the kernel's gradient.
    hidden = hidden if terms.with_logsumexp else jnp.where(labels[..., None] >= 0, hidden, 0)
    return cross_entropy(project_logits(hidden, kernel, bias, softcap), labels, terms=terms)


def project_logits(
    hidden: Array, kernel: Array, bias: Array | None, softcap: float | None
) -> Array:
    """Returns all the logits at once, in at least float32."""
    wide = accumulator(hidden)
    logits = jnp.dot(hidden, kernel.astype(hidden.dtype), preferred_element_type=wide)
    return apply_cap(logits if bias is None else logits + bias.astype(wide), softcap)


def attention(*operands: Array | None, options: Options) -> Outputs:
    return _attend(*operands, options=options)[0]


def attention_with_sinks(*operands: Array | None, options: Options) -> Outputs:
    return sinks.forward_with(_attend, *operands, options=options)[0]


def _attend(*operands: Array | None, options: Options) -> Results:
    call = Operands(*operands)
    clean, wide, sizes = call.clear_padding(), accumulator(call.query), call.sizes
    scores = jnp.einsum("btkgh,bskh->bkgts", clean.query, clean.key, preferred_element_type=wide)
    scores = apply_cap(scores * options.scale, options.softcap)
    if call.bias is not None:
        scores = scores + call.bias.astype(wide)

    queries, keys = (jnp.arange(sizes[dim], dtype=jnp.int32) for dim in "ts")
    visible = masking.visible(call.over_scores(), options, queries[:, None], keys)
    shifted, top, total = _subtract_top(
        scores if visible is None else jnp.where(visible, scores, -jnp.inf)
    )
    # As in `jax.nn`, a query that sees no key gives all the values equal weights.
    is_empty = total == 0
    weights = apply_dropout(jnp.exp(shifted), call.kept, options)
    weights = jnp.where(is_empty, 1.0, weights) / jnp.where(is_empty, sizes["s"], total)

    value = finite_padding(call.value, call.key_lengths).astype(wide)
    output = zero_padding(jnp.einsum("bkgts,bske->btkge", weights, value), call.query_lengths)
    return forward_results(
        options, (output.astype(call.query.dtype), top.squeeze(-1), total.squeeze(-1))
    )
