"""Softmax cross-entropy over the last axis, with soft or integer labels.

A native forward folds pieces of a row into four numbers, so it never needs the whole row. Labels
are `[..., classes]` probabilities, or else `[...]` integers, which stand for one-hot rows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.rows import FoldingRows, PlainRows, Rows

IGNORED, INVALID = -2, -1
"""Integer labels whose loss is 0, and NaN. Any other label out of range is invalid too."""
ELSEWHERE = 2**31 - 1
"""A class that is not among the logits, as on another device. Its loss is the log-sum-exp alone."""

State = tuple[Array, ...]
"""The largest logit m, `Σ exp(logit - m)`, `Σ label`, and `Σ label · (m - logit)`."""


def _weights(labels: Array, index: Array, dtype: Any) -> Array:
    is_soft = jnp.issubdtype(labels.dtype, jnp.floating)
    return labels if is_soft else (index == labels).astype(dtype)


def _gaps(top: Array, logits: Array, weights: Array) -> Array:
    """An impossible class that has no weight adds nothing, where the product would be NaN."""
    return weights * jnp.where((weights == 0) & (abs(logits) == jnp.inf), 0.0, top - logits)


def finite_top(top: Array) -> Array:
    """With +inf as the largest float, such a logit gives an infinite total, and not NaN."""
    largest = float(jnp.finfo(top.dtype).max)
    return jnp.where(top > largest, largest, top)


def _highest(top: Array, logits: Array) -> Array:
    return jnp.maximum(top, logits.max(-1)[..., None])


def _fold(
    classes: int, highest: Any, state: State, index: Array, logits: Array, labels: Array
) -> State:
    top, total, mass, gap = state
    inside = index < classes
    logits = jnp.where(inside, logits, -jnp.inf)
    weights = jnp.where(inside, _weights(labels, index, logits.dtype), 0.0)

    def row_sum(values: Array) -> Array:
        return values.sum(-1)[..., None]

    new_top = finite_top(highest(top, logits))
    return (
        new_top,
        total * jnp.exp(top - new_top) + row_sum(jnp.exp(logits - new_top)),
        mass + row_sum(weights),
        gap
        + mass * jnp.where(mass == 0, 0.0, new_top - top)
        + row_sum(_gaps(new_top, logits, weights)),
    )


def _split(logits: Array, labels: Array) -> tuple[list[Array], list[Array]]:
    """The operands with an entry for each class, and those with one for each row."""
    return ([logits, labels], []) if labels.ndim == logits.ndim else ([logits], [labels])


def _in_range(labels: Array, classes: int) -> Array:
    return (labels >= 0) & ((labels < classes) | (labels == ELSEWHERE))


def checked_loss(loss: Array, labels: Array, classes: int) -> Array:
    """0 for an ignored integer label, and NaN for an invalid one."""
    loss *= jnp.where(_in_range(labels, classes), 1.0, jnp.nan)
    return jnp.where(labels == IGNORED, 0.0, loss)


def checked_cotangent(dloss: Array, labels: Array, classes: int) -> Array:
    """As `checked_loss`, except that an invalid label whose loss is not used does no harm."""
    dloss = jnp.where(labels == IGNORED, 0.0, dloss)
    return jnp.where(_in_range(labels, classes) | (dloss == 0), dloss, jnp.nan)


def forward_with(
    rows: FoldingRows, logits: Array, labels: Array, *, highest: Any = _highest
) -> tuple[Array, State]:
    wide, classes = accumulator(*_split(logits, labels)[0]), logits.shape[-1]
    start = (float(jnp.finfo(wide).min), 0.0, 0.0, 0.0)
    fold = functools.partial(_fold, classes, highest)
    return finish(rows.fold(fold, start, *_split(logits, labels), wide), logits, labels)


def forward(logits: Array, labels: Array) -> tuple[Array, State]:
    """With whole rows at hand there is nothing to fold, and an integer label is one lookup."""
    wide = accumulator(*_split(logits, labels)[0])
    top = jnp.maximum(lax.stop_gradient(logits).max(-1).astype(wide), jnp.finfo(wide).min)
    top = finite_top(top)
    shifted = logits.astype(wide) - top[..., None]
    total = jnp.exp(shifted).sum(-1)
    if labels.ndim == logits.ndim:
        weights = labels.astype(wide)
        mass, gap = weights.sum(-1), -(weights * shifted).sum(-1)
        # The guard costs a pass over the logits on a CPU, so it runs only if it is needed.
        gap = lax.cond(
            jnp.isnan(gap).any(),
            lambda: _gaps(top[..., None], logits.astype(wide), labels.astype(wide)).sum(-1),
            lambda: gap,
        )
    else:
        picked = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
        mass, gap = jnp.ones_like(top), top - picked.astype(wide)
    return finish((top, total, mass, gap), logits, labels)


def saved_statistics(top: Array, total: Array) -> tuple[Array, Array]:
    """A row of -inf alone gets a top of +inf, which no other has, and a total that can divide."""
    return jnp.where(total == 0, jnp.inf, top), jnp.where(total == 0, 1.0, total)


def finish(state: Sequence[Array], logits: Array, labels: Array) -> tuple[Array, State]:
    """The loss and the residuals, from the state of whole rows."""
    top, total, mass, gap = state
    saved_top, total = saved_statistics(top, total)
    if labels.ndim == logits.ndim:
        return gap + mass * jnp.log(total), (saved_top, total, mass)
    loss = jnp.where(labels == ELSEWHERE, top, gap) + jnp.log(total)
    return checked_loss(loss, labels, logits.shape[-1]), (saved_top, total, jnp.ones_like(mass))


def backward_with(
    rows: Rows,
    logits: Array,
    labels: Array,
    saved: State,
    dloss: Array,
    *,
    wanted: Sequence[bool] = (True, True),
) -> tuple[Array, Array | None]:
    top, total, mass = saved
    is_soft = labels.ndim == logits.ndim
    if not is_soft:
        dloss = checked_cotangent(dloss, labels, logits.shape[-1])
    dtypes = [logits.dtype, labels.dtype] if is_soft and wanted[1] else [logits.dtype]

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


backward = functools.partial(backward_with, PlainRows())
