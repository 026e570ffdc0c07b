"""Softmax cross-entropy over the last axis, with soft or integer labels.

A native forward folds pieces of a row into four numbers, so it never needs the whole row. Labels
are `[..., classes]` probabilities, or else `[...]` integers, which stand for the weights of
`loss_terms.Terms`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.lowering.common.loss_terms import ELSEWHERE, PLAIN, Terms, divide_by_total
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.rows import FoldingRows, PlainRows, Rows
from rlx_jax.policy.targets import expects_gpu

State = tuple[Array, ...]
"""Holds the top (the largest logit), `Σ exp(logit - top)`, `Σ label`, and
`Σ label · (top - logit)`. The code calls the last three the total, the mass and the gap."""


def _weights(labels: Array, index: Array, dtype: DTypeLike, terms: Terms, classes: int) -> Array:
    """Returns the labels' probabilities for the classes `index`."""
    is_soft = jnp.issubdtype(labels.dtype, jnp.floating)
    return labels if is_soft else terms.weights(index == labels, classes).astype(dtype)


def _gaps(top: Array, logits: Array, weights: Array) -> Array:
    """Returns `weights · (top - logits)`, with 0 and not NaN for an infinite logit of no weight."""
    return weights * jnp.where((weights == 0) & (abs(logits) == jnp.inf), 0.0, top - logits)


def finite_top(top: Array) -> Array:
    """Clamps +inf to the largest float, so that such a logit makes the total inf and not NaN."""
    largest = float(jnp.finfo(top.dtype).max)
    return jnp.where(top > largest, largest, top)


def _fold(
    terms: Terms, classes: int, state: State, index: Array, logits: Array, labels: Array
) -> State:
    """Adds one piece of some rows to their state, as an online softmax does."""
    top, total, mass, gap = state
    # The last piece may pass the end of the row, and holds garbage there.
    inside = index < classes
    logits = jnp.where(inside, logits, -jnp.inf)
    weights = jnp.where(inside, _weights(labels, index, logits.dtype, terms, classes), 0.0)

    def row_sum(values: Array) -> Array:
        return values.sum(-1)[..., None]

    # The total and the gap are relative to the top, so both move when it rises. The first rise
    # starts from the lowest float and may overflow, which a mass of 0 must not turn into NaN.
    new_top = finite_top(jnp.maximum(top, logits.max(-1)[..., None]))
    return (
        new_top,
        total * jnp.exp(top - new_top) + row_sum(jnp.exp(logits - new_top)),
        mass + row_sum(weights),
        gap
        + mass * jnp.where(mass == 0, 0.0, new_top - top)
        + row_sum(_gaps(new_top, logits, weights)),
    )


def _split(logits: Array, labels: Array) -> tuple[list[Array], list[Array]]:
    """Returns the operands with an entry for each class, and those with one for each row."""
    return ([logits, labels], []) if labels.ndim == logits.ndim else ([logits], [labels])


def forward_with(
    rows: FoldingRows, logits: Array, labels: Array, *, terms: Terms = PLAIN
) -> tuple[Any, State]:
    """Returns the loss and the residuals, by folding the pieces that a backend's `rows` give."""
    wide, classes = accumulator(*_split(logits, labels)[0]), logits.shape[-1]
    start = (float(jnp.finfo(wide).min), 0.0, 0.0, 0.0)
    fold = functools.partial(_fold, terms, classes)
    return finish(
        rows.fold(fold, start, *_split(logits, labels), wide), logits, labels, terms=terms
    )


def forward(logits: Array, labels: Array, *, terms: Terms = PLAIN) -> tuple[Any, State]:
    """Returns the loss and the residuals. With whole rows, an integer label is one lookup."""
    wide = accumulator(*_split(logits, labels)[0])
    top = jnp.maximum(lax.stop_gradient(logits).max(-1).astype(wide), jnp.finfo(wide).min)
    top = finite_top(top)
    shifted = logits.astype(wide) - top[..., None]
    total = jnp.exp(shifted).sum(-1)
    if labels.ndim == logits.ndim:
        weights = labels.astype(wide)
        mass, gap = weights.sum(-1), -(weights * shifted).sum(-1)

        def guarded() -> Array:
            return _gaps(top[..., None], logits.astype(wide), labels.astype(wide)).sum(-1)

        # The guard costs a pass over the logits on a CPU, so there it runs only if it is needed.
        # On a GPU it is free, and asking would make the host wait.
        quick = gap
        gap = guarded() if expects_gpu() else lax.cond(jnp.isnan(gap).any(), guarded, lambda: quick)
    else:
        picked = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
        mass, gap = jnp.ones_like(top), top - picked.astype(wide)
        if terms.smoothing:
            # Dividing first keeps the sum finite where classes are masked with the lowest float.
            gap = smooth_gap(gap, -(shifted / logits.shape[-1]).sum(-1), labels, terms)
    return finish((top, total, mass, gap), logits, labels, terms=terms)


def smooth_gap(of_label: Array, mean: Array, labels: Array, terms: Terms) -> Array:
    """Returns a smoothed label's gap, from that of its own class and the mean of all."""
    has_weight = (labels != ELSEWHERE) & (terms.smoothing < 1)
    return jnp.where(has_weight, (1 - terms.smoothing) * of_label, 0.0) + terms.smoothing * mean


def saved_statistics(top: Array, total: Array) -> tuple[Array, Array]:
    """Returns the top and the total as the backward reads them.

    A row of -inf alone gets a top of +inf, which no other row has, and a total of 1 to divide by.
    """
    return jnp.where(total == 0, jnp.inf, top), jnp.where(total == 0, 1.0, total)


def finish(
    state: Sequence[Array], logits: Array, labels: Array, *, terms: Terms = PLAIN
) -> tuple[Any, State]:
    """Returns the loss and the residuals, from the state of whole rows."""
    top, total, mass, gap = state
    saved = saved_statistics(top, total)
    if labels.ndim == logits.ndim:
        return gap + mass * jnp.log(saved[1]), (*saved, mass)
    # A label that is elsewhere has a logit of 0, and so the whole top for its gap.
    outside = (1 - terms.smoothing) * top + gap if terms.smoothing else top
    loss = jnp.where(labels == ELSEWHERE, outside, gap) + jnp.log(saved[1])
    return terms.outputs(loss, top, total, labels, logits.shape[-1]), (*saved, jnp.ones_like(mass))


def backward_with(
    rows: Rows,
    logits: Array,
    labels: Array,
    saved: State,
    dloss: Array,
    *more: Array,
    terms: Terms = PLAIN,
    wanted: Sequence[bool] = (True, True),
) -> tuple[Array, Array | None]:
    """Returns the gradients of the logits, and of soft labels if they are wanted."""
    top, total, mass = saved
    is_soft, classes = labels.ndim == logits.ndim, logits.shape[-1]
    if is_soft:
        dsoftmax = jnp.where(dloss == 0, 0.0, dloss * mass)
    else:
        dloss, dsoftmax = terms.cotangents(top, total, labels, classes, dloss, *more)
    dtypes = [logits.dtype, labels.dtype] if is_soft and wanted[1] else [logits.dtype]

    def gradients(index: Array, logits: Array, labels: Array, *columns: Array) -> list[Array]:
        top, share, log_total, dloss = columns
        # The logits' gradient is `softmax · Σ label - label`, and the labels' is `-log_softmax`.
        weights = _weights(labels, index, logits.dtype, terms, classes)
        difference = jnp.exp(logits - top) * share - weights * dloss
        surprise = dloss * jnp.where(logits == -jnp.inf, 0.0, top - logits + log_total)
        # A row that the loss does not use gets no gradient, whatever it holds.
        is_unused = (dloss == 0) & (share == 0)
        return [jnp.where(is_unused, 0.0, g) for g in (difference, surprise)[: len(dtypes)]]

    matrices, columns = _split(logits, labels)
    columns += [top, divide_by_total(dsoftmax, total), jnp.log(total), dloss]
    dlogits, *dlabels = rows.map(gradients, matrices, columns, dtypes, top.dtype)
    return dlogits, dlabels[0] if dlabels else None


backward = functools.partial(backward_with, PlainRows())
