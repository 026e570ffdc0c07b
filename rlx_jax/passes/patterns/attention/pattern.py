"""Matches attention, from the matmul with the values back to the queries and the keys.

The plain code is `softmax(scores) @ values`, where `scores` describes what may happen between
`q @ kᵀ` and the softmax, and `weights` what may happen after it. Either matmul may be an `einsum`
with its axes in any order, and key heads may be shared by `repeat`, by a broadcast or by a group
axis.

Every term here is in the frame of the weights, the softmax's result. Nothing says which of its axes
is which, so each gets its role from what varies along it. For weights `[B, N, T, S]`:

- The axis that the last matmul contracts, `S`, is the keys.
- The keys and values are the same along `T`, so that is the queries. If two query heads share each
  key head, `N` splits into two digits, and they are the same along the inner one too: the group.
- The keys vary along the rest, which are the batch and the heads.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.passes.costs import why_not_attention
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Digit, Layout
from rlx_jax.passes.matcher.matmuls import Vectors
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Factor, Term, as_view, is_cast, is_float, term
from rlx_jax.passes.patterns.attention import masks, resemblance
from rlx_jax.passes.patterns.attention.conditions import Condition, as_switch, conditions
from rlx_jax.passes.patterns.attention.replacement import Form, attend
from rlx_jax.passes.patterns.attention.scores import Bias, Scores, readings
from rlx_jax.passes.patterns.attention.sinks import any_softmax
from rlx_jax.passes.patterns.attention.weights import Weights
from rlx_jax.passes.patterns.attention.weights import readings as weight_readings
from rlx_jax.passes.patterns.softmax import Softmax

_KIND = OpKind.ATTENTION
_RAISED = Mark("raised", _KIND, "raised from a matmul, a softmax and a matmul")
_LARGEST_HEAD = 256


@pattern(starts_from=OpCaps.BLAS | OpCaps.REDUCTION)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op != "dot_general" or not all(map(is_float, (*node.inputs, *node.outputs))):
        return
    if not matmuls.roles(node, 0)[1]:  # It sums over nothing, and so is an elementwise product.
        return
    # `einsum` may put the weights on either side.
    for side, value in enumerate(node.inputs):
        # The driver reports the last miss, so any of those below takes this one's place.
        if reason := resemblance.why_unlike(value):
            yield Miss(_KIND, node, reason)
        for weights in weight_readings(Weights(term(value))):
            found = any_softmax(weights.softmax)
            assert found, "a reading ends at a softmax"
            for scores in readings(Scores(found.logits.along(weights.softmax.inner.layout))):
                yield attempt(_rewrite, node, side, weights, found, scores)


@dataclasses.dataclass(frozen=True)
class _Axes:
    """The digits of the weights' frame, by the kernel's axis that each belongs to."""

    batch: list[Digit]
    queries: Digit
    heads: list[Digit]
    group: list[Digit]
    keys: Digit

    @property
    def plane(self) -> masks.Plane:
        return masks.Plane(self.queries, self.keys, self.batch + self.heads + self.group)


def _size(digits: list[Digit]) -> int:
    return math.prod(size for size, _ in digits)


def _rewrite(dot: Node, side: int, weights: Weights, found: Softmax, scores: Scores) -> Rewrite:
    """Returns the rewrite for one reading of the scores, or raises the `Miss` that rules it out."""
    frame = layouts.axes_of(dot.inputs[side].aval.shape)
    batch, contracted, free = matmuls.roles(dot, side)
    keys = frame[contracted[0]] if len(contracted) == 1 else None
    if keys is None or not _is_over(found, keys, weights.softmax.inner.layout):
        raise Miss(_KIND, dot, "its softmax is not over the axis of the keys")
    if scores.flaw or not math.isfinite(scores.scale):
        raise Miss(_KIND, dot, scores.flaw or "its scale is not finite")
    if found.where and len(scores.masks) > 1:
        raise Miss(_KIND, dot, "it has a mask beside the `where` of its softmax")
    # Of the first matmul's operands, the key is the one that varies along the keys. A variable
    # scale is multiplied into the queries, so it cannot depend on the key.
    query, key = sorted(matmuls.operands(scores.matmul), key=lambda v: v.varies(keys))
    if query.varies(keys) or any(factor.varies(keys) for factor, _ in scores.factors):
        raise Miss(_KIND, dot, "its queries or their scale differ from key to key")
    # The scores are then smaller than the queries, so there is little to save by not storing them.
    if query.size > max(_LARGEST_HEAD, keys[0]):
        raise Miss(_KIND, dot, f"{keys[0]} keys of size {query.size} are faster as two matmuls")
    value = _values(dot, side)
    axes = _axes(frame, batch + free, keys, (query, key, value), scores)

    dtype = jnp.result_type(query.dtype, key.dtype, value.dtype, _dtype_in_use(dot.outputs[0]))
    # The kernel takes `[batch, length, heads, size]`, and a bias or a mask as `[B, N, T, S]`.
    rows = [axes.batch, [axes.queries], axes.heads + axes.group]
    columns = [axes.batch, [keys], axes.heads]
    operands = [
        Operand(v.along(sum(dims, [])), (*map(_size, dims), v.size), dtype)  # noqa: RUF017
        for v, dims in ((query, rows), (key, columns), (value, columns))
    ]
    is_zeroed = _zeroes_what_is_masked(weights, scores)
    weights = dataclasses.replace(weights, kept=()) if is_zeroed else weights
    masking = _masking(dot, found, scores, axes.plane, is_zeroed=is_zeroed)
    dropout = _dropout(dot, weights, keys)
    planes = [axes.batch, axes.heads + axes.group, [axes.queries], [keys]]
    operands += [_compact(t, [*rows, []]) for t, _ in (*scores.factors, *dropout.factors)]
    operands += [_compact(t, planes) for t, *_ in masking.biases + masking.rest + dropout.kept]
    if isinstance(found.sink, Term):
        operands.append(_compact(found.sink.along(weights.softmax.inner.layout), planes[:3]))
    form = Form(
        sink=found.sink if isinstance(found.sink, float) else None,
        scale=scores.scale,
        softcap=scores.softcap,
        signs=tuple(sign for _, sign in scores.factors),
        output_signs=tuple(sign for _, sign in dropout.factors),
        weights=tuple(weight for _, weight in masking.biases),
        mask=tuple(condition.test for condition in masking.rest),
        kept=tuple(condition.test for condition in dropout.kept),
        output_scale=dropout.scale,
        band=masking.band,
        source=dataclasses.replace(masking.source, selects=bool(weights.kept)),
        precision=matmuls.matmul_precision(dot, scores.matmul.node),
        layout=_result_layout(dot, side, sum(rows, []), value.size),  # noqa: RUF017
        shape=dot.outputs[0].aval.shape,
    )
    return Rewrite(
        dot,
        attend,
        operands,
        {"form": form},
        _RAISED,
        shifts=found.shifts,
        borrowed=masking.borrowed + dropout.borrowed,
        data=3,
        too_costly=why_not_attention(
            _size(list(axes.plane.others)),
            axes.queries[0],
            keys[0],
            is_masked=bool(masking.band or masking.rest),
            skips=bool(masking.band and not (masking.rest or masking.biases))
            and masking.source.has_harmless_fill(dtype),
            score_bytes=found.logits.dtype.itemsize,
        ),
        anchor=dot,
    )


def _is_over(found: Softmax, keys: Digit, weights: Layout) -> bool:
    """Returns whether the softmax's sum runs over exactly the digit `keys`."""
    if keys[0] != found.sums.count:
        return False
    # A row of weights must hold distinct elements that all go to one sum, and as many as it has.
    row = layouts.compose([keys], weights)
    return not layouts.repeats(row) and layouts.is_constant(layouts.compose(row, found.sums.groups))


def _values(dot: Node, side: int) -> Vectors:
    """Returns the matmul's other operand, as the value vector for each position of the weights."""
    value, shape = dot.inputs[1 - side], dot.inputs[side].aval.shape
    ours, theirs = matmuls.roles(dot, side), matmuls.roles(dot, 1 - side)
    axes = layouts.axes_of(value.aval.shape)
    partner = dict(zip(ours[0] + ours[1], theirs[0] + theirs[1], strict=True))
    positions = [axes[partner[a]] if a in partner else (size, 0) for a, size in enumerate(shape)]
    return Vectors.of(value, tuple(positions), [axes[axis] for axis in theirs[2]])


def _axes(
    frame: list[Digit], rest: list[int], keys: Digit, vectors: tuple[Vectors, ...], scores: Scores
) -> _Axes:
    """Assigns the weights' digits to the kernel's batch, queries, key heads and group.

    Any assignment in which keys do not vary along queries or groups gives the right result. This
    one follows the order in which the queries are stored, and so seldom needs a transpose.
    """
    query, key, value = vectors

    def is_shared(digit: Digit) -> bool:
        return not key.varies(digit) and not value.varies(digit)

    def likeness(axis: int) -> tuple[bool, int, int]:
        """Ranks an axis as the queries': first if a mask varies along it, then by its size."""
        terms = [mask.term for mask in scores.masks]
        return any(t.varies(frame[axis]) for t in terms), frame[axis][0], axis

    shared = [axis for axis in rest if is_shared(frame[axis]) and frame[axis][0] > 1]
    queries = frame[max(shared, key=likeness)] if shared else (1, 0)
    digits = []
    for size, stride in (frame[axis] for axis in rest if frame[axis] != queries):
        parts = [count for count, _ in key.layout((size, stride))]  # A repeated head has two.
        digits += [(count, stride * step) for count, step in layouts.axes_of(parts)]

    def stored(digit: Digit, array: Vectors = query) -> int:
        return max((stride for _, stride in array.layout(digit)), default=0)

    digits.sort(key=stored, reverse=True)
    own, group = [d for d in digits if not is_shared(d)], list(filter(is_shared, digits))
    # One query says nothing of the order, so the keys are asked too. A cache must not be moved.
    is_inner = own and (stored(own[0]) < stored(queries) or stored(own[0], key) < stored(keys, key))
    # The innermost of the keys' own digits is the heads. A lone one is the batch, unless it is
    # stored inside the length.
    has_heads = len(own) > 1 or is_inner
    split = len(own) - bool(has_heads)
    return _Axes(own[:split], queries, own[split:], group, keys)


class _Masking(NamedTuple):
    band: masks.Band | None
    rest: list[Condition]
    biases: list[Bias]
    source: PlainAttention
    borrowed: list[Value]


def _zeroes_what_is_masked(weights: Weights, scores: Scores) -> bool:
    """Returns whether a `where` after the softmax repeats the mask, as `softmax(where=)` does."""
    if len(scores.masks) != 1 or scores.masks[0].later_biases:
        return False
    return weights.kept == ((scores.masks[0].term, scores.masks[0].keeps),)


def _masking(
    dot: Node, found: Softmax, scores: Scores, plane: masks.Plane, *, is_zeroed: bool
) -> _Masking:
    """Returns the band, the conditions and biases beside it, and what becomes of a masked score.

    The kernel has one mask, one bias and one fill. The checks refuse code that those cannot
    express.
    """
    biases, borrowed = list(scores.biases), [mask.term.value for mask in scores.masks]
    parts = (part for mask in scores.masks for part in conditions(mask.term, mask.keeps))
    split = masks.split(parts, plane)
    # A variable mask or bias may leave a row no key, and its weights then depend on the fills.
    if len({mask.fill for mask in scores.masks}) > 1 and (split.rest or biases):
        raise Miss(_KIND, dot, "its masks fill with different values")
    # The biases are summed into one, so they must all come before every mask, or all after.
    later = {mask.later_biases for mask in scores.masks}
    if len(later) > 1 or later - {0, len(biases)}:
        raise Miss(_KIND, dot, "its masks and its biases take turns")

    fill = max((mask.fill for mask in scores.masks), default=-math.inf)
    how = "before_bias" if any(later) else "replaces"
    how = "softmax_where" if found.where or is_zeroed else how
    if not scores.masks and (added := masks.find_added(biases, plane)):
        borrowed += [t.value for t, _ in biases]
        split, fill, how, biases = added.split, added.fill, "adds", added.others
    # With no largest score subtracted, the exponential of any fill is 0.
    shifts = found.shift is not None
    source = PlainAttention(fill if shifts else -math.inf, how, shifts)
    return _Masking(split.band, split.rest, biases, source, borrowed)


class _Dropout(NamedTuple):
    """The steps after the softmax, as dropout and as factors of the output."""

    kept: list[Condition]
    scale: float
    factors: list[Factor]
    borrowed: list[Value]


def _dropout(dot: Node, weights: Weights, keys: Digit) -> _Dropout:
    """Sorts the steps after the softmax. A factor that all keys share can wait for the output."""
    kept = [Condition(*pair) for pair in weights.kept]
    scale, factors, borrowed = weights.scale, [], []
    for t, sign in weights.factors:
        if not t.varies(keys):
            factors.append((t, sign))
        elif sign == 1 and (found := as_switch(t)) and 0 in (found.off, found.on):
            kept.append(Condition(found.term, found.on != 0))
            scale *= found.off + found.on
            borrowed.append(t.value)
        else:
            raise Miss(_KIND, dot, "its weights have a factor for each key, which is not dropout")
    if not math.isfinite(scale):
        raise Miss(_KIND, dot, "its weights have a factor that is not finite")
    return _Dropout(kept, scale, factors, borrowed)


def _compact(t: Term, dims: list[list[Digit]]) -> Operand:
    """Returns a term as an operand, with size 1 along the axes on which it does not vary."""
    kept = [digits if t.varies(*digits) else [] for digits in dims]
    return Operand(t.along(digit for digits in kept for digit in digits), tuple(map(_size, kept)))


def _dtype_in_use(value: Value) -> np.dtype:
    """Returns the dtype in which a matmul's result is used.

    A matmul may accumulate in float32 only to be rounded at once, and the kernel then need not
    widen.
    """
    while (user := value.sole_user) and (is_cast(user) or as_view(user)):
        if is_cast(user):
            return min(value.aval.dtype, user.outputs[0].aval.dtype, key=lambda d: d.itemsize)
        value = user.outputs[0]
    return value.aval.dtype


def _result_layout(dot: Node, side: int, rows: list[Digit], size: int) -> Layout:
    """Returns where each element of the matmul's result lies in the kernel's.

    `rows` are the digits of the weights that the kernel's result has, in its order. Each holds a
    vector of `size` elements.
    """
    places = zip(rows, layouts.axes_of([*(count for count, _ in rows), size]), strict=False)
    ordered = sorted(places, key=lambda pair: -pair[0][1])
    frame = layouts.axes_of(dot.inputs[side].aval.shape)

    # An axis of the weights may have been split into several digits. Their strides tell which.
    def within(axes: list[int]) -> list[Digit]:
        spans = [(frame[axis][1], math.prod(frame[axis])) for axis in axes]
        return [place for low, high in spans for (_, step), place in ordered if low <= step < high]

    batch, _, free = matmuls.roles(dot, side)
    inner = [(size, 1), *within(free)] if side else [*within(free), (size, 1)]
    return layouts.canonical(within(batch) + inner)
