"""Matches attention, from the matmul with the values back to the queries and the keys.

The plain code is `softmax(scores) @ values`, where `scores` describes what may happen between
`q @ kᵀ` and the softmax. Either matmul may be an `einsum` with its axes in any order, and key heads
may be shared by `repeat`, by a broadcast or by a group axis.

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

import jax.numpy as jnp
import numpy as np

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Digit, Layout
from rlx_jax.passes.matcher.matmuls import Vectors
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite, attempt
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, as_view, is_cast, is_float, term
from rlx_jax.passes.patterns.attention import masks
from rlx_jax.passes.patterns.attention.replacement import Form, attend
from rlx_jax.passes.patterns.attention.scores import Scores, readings
from rlx_jax.passes.patterns.softmax import Softmax, softmax

_KIND = OpKind.ATTENTION
_RAISED = Mark("raised", _KIND, "raised from a matmul, a softmax and a matmul")
_LARGEST_HEAD = 256
_OUT_OF_REACH = -1e30  # No bias outweighs a fill this low, unless that bias is a mask itself.


@pattern(starts_from=OpCaps.BLAS | OpCaps.REDUCTION)
def match(node: Node) -> Iterator[Rewrite | Miss | None]:
    if node.op != "dot_general" or not all(map(is_float, (*node.inputs, *node.outputs))):
        return
    # `einsum` may put the weights on either side.
    for side, value in enumerate(node.inputs):
        weights = term(value)
        if found := softmax(weights):
            logits = found.logits.along(weights.inner.layout)
            for scores in readings(Scores(logits)):
                yield attempt(_rewrite, node, side, found, scores)
        elif _comes_from_attention(weights):
            yield Miss(_KIND, node, "the weights change after the softmax, as they do in dropout")


def _comes_from_attention(weights: Term, depth: int = 3) -> bool:
    """Returns whether these are attention weights that were scaled or masked after the softmax."""
    if found := softmax(weights):
        return any(readings(Scores(found.logits)))
    args = weights.args_if("mul", "div", "select_n") if depth else []
    return any(_comes_from_attention(arg, depth - 1) for arg in args)


@dataclasses.dataclass(frozen=True)
class _Axes:
    """The digits of the weights' frame, by the kernel's axis that each belongs to."""

    batch: list[Digit]
    queries: Digit
    heads: list[Digit]
    group: list[Digit]
    keys: Digit

    @property
    def others(self) -> list[Digit]:
        """The digits along which a band must not change."""
        return self.batch + self.heads + self.group


def _size(digits: list[Digit]) -> int:
    return math.prod(size for size, _ in digits)


def _rewrite(dot: Node, side: int, found: Softmax, scores: Scores) -> Rewrite:
    """Returns the rewrite for one reading of the scores, or raises the `Miss` that rules it out."""
    weights, frame = term(dot.inputs[side]).inner, layouts.axes_of(dot.inputs[side].aval.shape)
    batch, contracted, free = matmuls.roles(dot, side)
    keys = frame[contracted[0]] if len(contracted) == 1 else None
    if keys is None or not _is_over(found, keys, weights.layout):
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
    operands += [_compact(factor, [*rows, []]) for factor, _ in scores.factors]
    band, biases, conditions, source = _masking(dot, found, scores, axes)
    planes = [axes.batch, axes.heads + axes.group, [axes.queries], [keys]]
    operands += [_compact(t, planes) for t, _ in biases + conditions]
    form = Form(
        scale=scores.scale,
        softcap=scores.softcap,
        signs=tuple(sign for _, sign in scores.factors),
        weights=tuple(weight for _, weight in biases),
        keeps=tuple(keeps for _, keeps in conditions),
        band=band,
        source=source,
        precision=matmuls.matmul_precision(dot, scores.matmul.node),
        layout=_result_layout(dot, side, sum(rows, []), value.size),  # noqa: RUF017
        shape=dot.outputs[0].aval.shape,
    )
    options = {"form": form}
    return Rewrite(dot, attend, operands, options, _RAISED, shifts=found.shifts, data=3, anchor=dot)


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


def _masking(
    dot: Node, found: Softmax, scores: Scores, axes: _Axes
) -> tuple[masks.Band | None, list[tuple[Term, float]], list[masks.Condition], PlainAttention]:
    """Returns the band, the biases and conditions beside it, and what becomes of a masked score.

    The kernel has one mask, one bias and one fill. The checks refuse code that those cannot
    express.
    """
    queries, keys = axes.queries, axes.keys
    bands, biases, conditions, added = [], [], [], None
    for mask in scores.masks:
        for t, keeps in masks.conditions(mask.term, mask.keeps):
            if band := masks.band(t, keeps, queries, keys, axes.others):
                bands.append(band)
            else:
                conditions.append((t, keeps))
    for t, weight in scores.biases:
        # An additive mask can be a band only if nothing shrinks it, and no other bias or mask could
        # bring a hidden score back.
        is_alone = weight >= 1 and len(scores.biases) == 1 and not scores.masks
        if is_alone and (band := masks.band(t, True, queries, keys, axes.others)):
            bands.append(band)
            added = weight * masks.lowest(t)
        else:
            biases.append((t, weight))
    # A score must lie in every band, so they intersect.
    band = (max(b[0] for b in bands), min(b[1] for b in bands)) if bands else None
    if band and not masks.fills_every_row(band, queries[0], keys[0]):
        raise Miss(_KIND, dot, "its masks leave some queries no key")

    # A variable mask or bias may leave a row no key, and its weights then depend on the fills.
    if len({mask.fill for mask in scores.masks}) > 1 and (conditions or biases):
        raise Miss(_KIND, dot, "its masks fill with different values")
    if conditions and any(mask.later_biases and mask.fill > -math.inf for mask in scores.masks):
        raise Miss(_KIND, dot, "a bias is added to the scores that its mask has filled")
    highest = max((mask.fill for mask in scores.masks), default=-math.inf)
    # The kernel skips masked keys, which is right only while the visible scores stay far above the
    # fill.
    if highest > _OUT_OF_REACH and sum(_reach(*bias) for bias in biases) > -highest / 4:
        raise Miss(_KIND, dot, f"its bias could outweigh a fill of {highest:g}; fill with -inf")
    # The biases are summed into one, so they must all come before every mask, or all after.
    later = {mask.later_biases for mask in scores.masks}
    if len(later) > 1 or later - {0, len(biases)}:
        raise Miss(_KIND, dot, "its masks and its biases take turns")

    how = "softmax_where" if found.where else "before_bias" if any(later) else "replaces"
    fill, how = (highest, how) if added is None else (added, "adds")
    # With no largest score subtracted, the exponential of any fill is 0.
    shifts = found.shift is not None
    return band, biases, conditions, PlainAttention(fill if shifts else -math.inf, how, shifts)


def _reach(bias: Term, weight: float) -> float:
    """Returns the most by which a bias can move a score, which is unbounded for a variable one."""
    table = bias.value.known.table if bias.value.known else None
    return math.inf if table is None else abs(weight) * float(abs(table.values).max())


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
