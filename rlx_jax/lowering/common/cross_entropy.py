"""Softmax cross-entropy over the last axis, with soft or integer labels.

The forward folds pieces of a row into four numbers, so no backend needs a whole row at once. Labels
are `[..., classes]` probabilities, or else `[...]` integers, which stand for one-hot rows.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.rows import PlainRows, Rows

IGNORED, INVALID = -2, -1
"""Integer labels whose loss is 0, and NaN. Any other label out of range is invalid too."""

State = tuple[Array, ...]
"""The largest logit m, `Σ exp(logit - m)`, `Σ label`, and `Σ label · (m - logit)`."""


def _weights(labels: Array, index: Array, dtype: Any) -> Array:
    is_soft = jnp.issubdtype(labels.dtype, jnp.floating)
    return labels if is_soft else (index == labels).astype(dtype)


def _fold(classes: int, state: State, index: Array, logits: Array, labels: Array) -> State:
    top, total, mass, gap = state
    inside = index < classes
    logits = jnp.where(inside, logits, -jnp.inf)
    weights = jnp.where(inside, _weights(labels, index, logits.dtype), 0.0)

    def row_sum(values: Array) -> Array:
        return values.sum(-1)[..., None]

    new_top = jnp.maximum(top, logits.max(-1)[..., None])
    # An impossible class that has no weight adds nothing, where the product would be NaN.
    distance = jnp.where((weights == 0) & (logits == -jnp.inf), 0.0, new_top - logits)
    return (
        new_top,
        total * jnp.exp(top - new_top) + row_sum(jnp.exp(logits - new_top)),
        mass + row_sum(weights),
        gap + mass * jnp.where(mass == 0, 0.0, new_top - top) + row_sum(weights * distance),
    )


def _split(logits: Array, labels: Array) -> tuple[list[Array], list[Array]]:
    """The operands with an entry for each class, and those with one for each row."""
    return ([logits, labels], []) if labels.ndim == logits.ndim else ([logits], [labels])


def _in_range(labels: Array, classes: int) -> Array:
    return (labels >= 0) & (labels < classes)


def forward_with(rows: Rows, logits: Array, labels: Array) -> tuple[Array, State]:
    wide, classes = accumulator(*_split(logits, labels)[0]), logits.shape[-1]
    start = (float(jnp.finfo(wide).min), 0.0, 0.0, 0.0)
    fold = functools.partial(_fold, classes)
    top, total, mass, gap = rows.fold(fold, start, *_split(logits, labels), wide)
    total = jnp.where(total == 0, 1.0, total)  # Every class is impossible.
    loss = gap + mass * jnp.log(total)
    if labels.ndim < logits.ndim:
        loss *= jnp.where(_in_range(labels, classes), 1.0, jnp.nan)
        loss = jnp.where(labels == IGNORED, 0.0, loss)
    return loss, (top, total, mass)


def backward_with(
    rows: Rows,
    logits: Array,
    labels: Array,
    saved: State,
    dloss: Array,
    *,
    labels_wanted: bool = True,
) -> tuple[Array, Array | None]:
    top, total, mass = saved
    is_soft = labels.ndim == logits.ndim
    if not is_soft:
        dloss = jnp.where(labels == IGNORED, 0.0, dloss)
        dloss = jnp.where(_in_range(labels, logits.shape[-1]) | (dloss == 0), dloss, jnp.nan)
    dtypes = [logits.dtype, labels.dtype] if is_soft and labels_wanted else [logits.dtype]

    def gradients(index: Array, logits: Array, labels: Array, *columns: Array) -> list[Array]:
        top, share, log_total, dloss = columns
        difference = jnp.exp(logits - top) * share - _weights(labels, index, logits.dtype)
        surprise = jnp.where(logits == -jnp.inf, 0.0, top - logits + log_total)
        # A row that the loss does not use gets no gradient, whatever it holds.
        return [
            jnp.where(dloss == 0, 0.0, dloss * g) for g in (difference, surprise)[: len(dtypes)]
        ]

    matrices, columns = _split(logits, labels)
    columns += [top, mass / total, jnp.log(total), dloss]
    dlogits, *dlabels = rows.map(gradients, matrices, columns, dtypes, top.dtype)
    return dlogits, dlabels[0] if dlabels else None


forward = functools.partial(forward_with, PlainRows())
backward = functools.partial(backward_with, PlainRows())
