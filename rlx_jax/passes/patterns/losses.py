"""Matches softmax cross-entropy, as optax writes it and as people do with `log_softmax`.

There are four forms, told apart by their last node:

- `sub`: `logsumexp(logits) - logits[label]`, or its negative.
- `gather`: `log_softmax(logits)[label]`.
- `reduce_sum`: `sum(labels * log_softmax(logits))`, where `one_hot` labels count as integers, also
  if they are smoothed.
- `add` or `sub`: `a * p[label] + b * mean(p)` for `p = log_softmax(logits)`, which smooths too.

A label may be picked by `take_along_axis` or by `[arange(n), labels]`. The replacements keep what
the plain code does with an infinite logit or a label out of range, which differs from form to form.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.loss_terms import ELSEWHERE, Terms
from rlx_jax.lowering.common.numerics import wide_index
from rlx_jax.lowering.common.sources.losses import BEFORE_FIRST, PAST_LAST, PlainLoss
from rlx_jax.passes.costs import why_slower_in_jnp
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value, has_plain_derivative
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Reduction, Term, is_float, is_near, split_constant, term
from rlx_jax.passes.patterns.softmax import Softmax, log_softmax, logsumexp
from rlx_jax.primitives.losses import INTEGER_LOSS, SOFT_LOSS

_INTEGER = Mark(
    "raised", OpKind.SOFTMAX_CROSS_ENTROPY_WITH_LOGITS, "raised from a plain cross-entropy"
)
_MANY_CLASSES = 1000  # From so many, the loss is faster even in jnp.
_SOFT = _INTEGER._replace(kind=OpKind.SOFTMAX_CROSS_ENTROPY)


@pattern(starts_from=OpCaps.REDUCTION)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op not in ("add", "sub", "gather", "reduce_sum") or not is_float(node.outputs[0]):
        return
    if node.op in ("add", "sub"):
        first, second = term(node.outputs[0]).args_if("add", "sub") or (None, None)
        if first and second and node.op == "sub":
            yield attempt(_match_difference, node, first, second, 1)
            yield attempt(_match_difference, node, second, first, -1)
        if first and second:
            sign = 1 if node.op == "add" else -1
            yield attempt(_match_mixture, node, (first, 1), (second, sign))
            yield attempt(_match_mixture, node, (second, sign), (first, 1))
    elif is_float(node.inputs[0]):
        yield attempt(_match_gather if node.op == "gather" else _match_weighted_sum, node)


def _labels(gather: Node) -> Term | None:
    """Returns the column for each row, if a gather takes one entry from each row in order."""
    numbers, shape = gather.eqn.params["dimension_numbers"], gather.inputs[0].aval.shape
    index, rows = gather.inputs[1], math.prod(shape[:-1])
    if any(size != 1 for size in gather.eqn.params["slice_sizes"]):
        return None
    # An index for every axis is what `logits[arange(n), labels]` gives.
    if len(shape) > 1 and tuple(numbers.start_index_map) == tuple(range(len(shape))):
        return _beside_every_row(index, shape[:-1])
    # `take_along_axis` indexes the last axis alone, and pairs the others with the labels' own.
    batch, own = list(numbers.operand_batching_dims), list(numbers.start_indices_batching_dims)
    is_along_axis = (
        tuple(numbers.start_index_map) == (len(shape) - 1,)
        and all(size == 1 or axis in batch for axis, size in enumerate(shape[:-1]))
        and (batch, own) == (sorted(batch), sorted(own))
        and index.aval.size == rows
    )
    return term(index) if is_along_axis else None


def _beside_every_row(index: Value, rows: tuple[int, ...]) -> Term | None:
    """Returns the `labels` of `logits[arange(n), labels]`, for any number of leading axes."""
    node = index.node
    if not node or node.op != "concatenate" or len(node.inputs) != len(rows) + 1:
        return None
    if any(part.aval.shape != (*rows, 1) for part in node.inputs):
        return None
    for part, places in zip(node.inputs, np.indices(rows, sparse=True), strict=False):
        array = part.known.array if part.known else None
        if array is None or not (array == places[..., None]).all():
            return None
    return term(node.inputs[-1])


def source_of(found: Softmax) -> PlainLoss:
    """Returns how the plain code treats a logit of +inf, which depends on how it shifts.

    `jax.nn.logsumexp` subtracts the largest logit only if that is finite. Since JAX 0.12 its
    derivative is a softmax, which subtracts it in any case.
    """
    if found.shift is None:
        return PlainLoss("itself")
    if found.shift.op != "select_n":
        return PlainLoss("loss")
    is_custom = any(has_plain_derivative(call.eqn) for call in found.shift.node.ancestors)
    return PlainLoss("gradient" if is_custom else "itself")


def _check_classes(found: Softmax, shape: tuple[int, ...], anchor: Node, kind: OpKind) -> None:
    if found.sums.groups != layouts.reduction_result(shape, [len(shape) - 1]):
        raise Miss(kind, anchor, "its softmax is not over the last axis")
    if reason := why_slower_in_jnp(shape[-1] < _MANY_CLASSES):
        raise Miss(kind, anchor, reason)


def _match_difference(root: Node, total: Term, picked: Term, sign: int) -> Rewrite | None:
    """Matches `logsumexp(logits) - logits[label]`. A `sign` of -1 stands for its negative."""
    gather = picked.node
    if picked.op != "gather" or not is_float(gather.inputs[0]):
        return None
    shape = gather.inputs[0].aval.shape
    if picked.inner.layout != layouts.whole(picked.size) or picked.size != math.prod(shape[:-1]):
        return None
    # `total` has one entry for each row. Spread over the classes, it is in the logits' frame, where
    # its own logits can be compared with those that the gather reads.
    found = logsumexp(total.along(layouts.reduction_result(shape, [len(shape) - 1])))
    if found is None or found.logits != term(gather.inputs[0]):
        return None
    # A z-loss reads the logsumexp again. The kernel then returns that too.
    shared = total.inner.value
    is_shared = (shared.is_result or len(shared.users) > 1) and shared.aval.size == picked.size
    is_shared = is_shared and total.inner.layout == picked.inner.layout
    rewrite = _rewrite_indexed(root, gather, found, sign, Terms(with_logsumexp=is_shared))
    return rewrite and dataclasses.replace(rewrite, also=[shared] * is_shared)


def _match_mixture(root: Node, *addends: tuple[Term, int]) -> Rewrite | None:
    """Matches a multiple of the label's log-probability plus one of the sum of them all."""
    (on, picked), (off, summed) = (split_constant(t) for t, _ in addends)
    if (picked.op, summed.op) != ("gather", "reduce_sum") or not is_float(picked.node.inputs[0]):
        return None
    gather, sums = picked.node, Reduction.of(summed.node)
    factor, logarithms = split_constant(sums.operand)
    by_row = layouts.whole(math.prod(sums.shape[:-1]))
    is_aligned = picked.inner.layout == summed.inner.layout == by_row
    is_same = logarithms == term(gather.inputs[0]) and gather.inputs[0].aval.shape == sums.shape
    if not (is_aligned and is_same and sums.axes == (len(sums.shape) - 1,)):
        return None
    weights = on * addends[0][1], off * factor * addends[1][1]
    found, smoothed = log_softmax(logarithms), _smoothing(*weights, sums.count, picked.inner.dtype)
    if not (found and smoothed):
        return None
    return _rewrite_indexed(root, gather, found, -smoothed[0], smoothed[1], picks_last=True)


def _smoothing(on: float, off: float, classes: int, dtype: np.dtype) -> tuple[float, Terms] | None:
    """Returns the total weight and the terms. A class weighs `off`, and the label `on` more."""
    mass = on + off * classes
    if not (math.isfinite(mass) and mass and on / mass >= 0 and off / mass >= 0):
        return None
    return math.copysign(1, mass) if is_near(abs(mass), 1, dtype) else mass, Terms(
        off * classes / mass
    )


def _match_gather(gather: Node) -> Rewrite | None:
    """Matches `log_softmax(logits)[label]`, which is minus the loss."""
    found = log_softmax(term(gather.inputs[0]))
    return found and _rewrite_indexed(gather, gather, found, -1, Terms(), picks_last=True)


def _rewrite_indexed(
    root: Node,
    gather: Node,
    found: Softmax,
    factor: float,
    terms: Terms,
    *,
    picks_last: bool = False,
) -> Rewrite | None:
    """Returns the rewrite for a loss whose label's logit is read by `gather`.

    The labels are the gather's own indices, so a negative one has wrapped round as it did before.
    """
    if (labels := _labels(gather)) is None:
        return None
    shape, params = gather.inputs[0].aval.shape, gather.eqn.params
    _check_classes(found, shape, root, INTEGER_LOSS.kind)
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    # The replacement reproduces only the default fill for a label out of range, which is NaN.
    if fills and not math.isnan(params["fill_value"]):
        raise Miss(OpKind.SOFTMAX_CROSS_ENTROPY_WITH_LOGITS, root, "its gather has a fill value")
    operands = [Operand(found.logits, shape), Operand(labels, shape[:-1])]
    options = {
        "factor": factor,
        "terms": terms,
        "mode": params["mode"],
        "picks_last": picks_last,
        "source": source_of(found),
    }
    return Rewrite(
        root, _with_indices, operands, options, _INTEGER, shifts=found.shifts, anchor=root
    )


def _with_indices(
    logits: Array,
    labels: Array,
    *,
    factor: float,
    terms: Terms,
    mode: lax.GatherScatterMode,
    picks_last: bool,
    source: PlainLoss,
) -> list[Array]:
    """Calls the integer loss, with a gather's behaviour for a label that is out of range.

    A gather fills or clamps for such an index. Unless its mode is to clip, its transpose drops the
    cotangent: all of it after a `log_softmax`, and else that of the label's logit.
    """
    labels, fills = wide_index(labels), mode == lax.GatherScatterMode.FILL_OR_DROP
    nearest = jnp.clip(labels, 0, logits.shape[-1] - 1)
    exists, codes = nearest == labels, nearest.astype(jnp.int32)
    drops = mode != lax.GatherScatterMode.CLIP
    if drops and (terms.smoothing or not picks_last):
        outside = ELSEWHERE if fills else jnp.where(labels < 0, BEFORE_FIRST, PAST_LAST)
        codes = jnp.where(exists, codes, outside).astype(jnp.int32)
        source = dataclasses.replace(source, has_ends=not fills)
    if drops and terms.smoothing:  # Only the label's own part of the loss drops its cotangent.
        loss, logsumexp = _with_logsumexp(logits, codes, terms, source)
        loss += (1 - terms.smoothing) * _outside(exists, lax.stop_gradient(logsumexp) - logsumexp)
        more = []
    else:
        loss, *more = jax.tree.leaves(INTEGER_LOSS.in_place_of(source)(logits, codes, terms=terms))
        loss = jnp.where(exists, loss, lax.stop_gradient(loss)) if drops and picks_last else loss
    if fills:
        loss += jnp.where(exists, 0, jnp.nan).astype(loss.dtype)
    return [_scale(loss, factor), *more]


def _with_logsumexp(logits: Array, labels: Array, terms: Terms, source: PlainLoss) -> Any:
    terms = dataclasses.replace(terms, with_logsumexp=True)
    return INTEGER_LOSS.in_place_of(source)(logits, labels, terms=terms)


def _outside(exists: Array, values: Array) -> Array:
    return jnp.where(exists, 0, values)


def _scale(loss: Array, factor: float) -> Array:
    return loss if factor == 1 else -loss if factor == -1 else factor * loss


def _match_weighted_sum(root: Node) -> Rewrite | None:
    """Matches `sum(labels * log_softmax(logits))`. The sum may run over the examples too."""
    sums = Reduction.of(root)
    shape = sums.shape
    for labels, logarithms in sums.operand.either_way("mul"):
        if (found := log_softmax(logarithms)) and len(shape) - 1 in sums.axes:
            _check_classes(found, shape, root, SOFT_LOSS.kind)
            on, off, hot = _as_affine(labels)
            smoothed = _smoothing(on, off, shape[-1], labels.dtype)
            classes = smoothed and _one_hot(hot, shape)
            target = Operand(classes, shape[:-1]) if classes else Operand(labels, shape)
            return Rewrite(
                root,
                _with_weights,
                [Operand(found.logits, shape), target],
                {"axes": sums.axes[:-1], "source": source_of(found), "smoothed": smoothed},
                _INTEGER if classes else _SOFT,
                shifts=found.shifts,
                anchor=root,
            )
    return None


def _as_affine(t: Term, depth: int = 4) -> tuple[float, float, Term]:
    """Writes a term as `a · inner + b`, with constants, and returns those three."""
    factor, t = split_constant(t)
    if t.op == "convert_element_type" and t.args[0].dtype == bool:
        return factor, 0.0, t.args[0]
    if t.op == "select_n" and t.args[0].dtype == bool:
        off, on = t.args[1].number, t.args[2].number
        if off is not None and on is not None:
            return factor * (on - off), factor * off, t.args[0]
    for inner, other in t.either_way("add") if depth else ():
        if other.number is not None:
            a, b, inner = _as_affine(inner, depth - 1)
            return factor * a, factor * (b + other.number), inner
    return factor, 0.0, t


def _one_hot(test: Term, shape: tuple[int, ...]) -> Term | None:
    """Returns the class of each row, if the test compares it with an `arange`.

    That is how `jax.nn.one_hot` is written. The integer loss then needs no array of labels.
    """
    rows, classes = (math.prod(shape[:-1]), shape[-1]), (shape[-1], 1)
    for index, steps in test.either_way("eq"):
        # The `arange` must count along the classes, and be the same in every row.
        if steps.op != "iota" or steps.layout != layouts.broadcast(shape[-1:], shape):
            continue
        is_arange = steps.value.aval.shape[steps.node.eqn.params["dimension"]] == shape[-1]
        is_integer = jnp.issubdtype(index.dtype, jnp.integer)
        fits = is_integer and shape[-1] - 1 <= jnp.iinfo(index.dtype).max  # Or it would wrap.
        if is_arange and fits and not index.varies(classes):
            return index.along([rows])
    return None


def _with_weights(
    logits: Array, labels: Array, *, axes: tuple[int, ...], source: PlainLoss, smoothed: Any
) -> Array:
    """Calls the loss for soft labels or for classes, and sums it over the other `axes`."""
    if labels.ndim == logits.ndim:
        return -SOFT_LOSS.in_place_of(source)(logits, labels).sum(axes)
    # `one_hot` gives a row of zeros for a class that does not exist.
    (mass, terms), labels = smoothed, wide_index(labels)
    exists = (labels >= 0) & (labels < logits.shape[-1])
    codes = jnp.where(exists, labels.astype(jnp.int32), ELSEWHERE if terms.smoothing else 0)
    if terms.smoothing:  # Only the smoothing is left of such a row.
        loss, logsumexp = _with_logsumexp(logits, codes, terms, source)
        loss -= (1 - terms.smoothing) * _outside(exists, logsumexp)
    else:
        loss = jnp.where(exists, INTEGER_LOSS.in_place_of(source)(logits, codes, terms=terms), 0)
    return _scale(loss.sum(axes), -mass)
