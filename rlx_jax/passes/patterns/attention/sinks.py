"""Recognises a softmax with a sink: one more logit, whose weight is thrown away.

There are two spellings. One joins the sink to the scores, and slices it off after the softmax. The
other adds `exp(sink - shift)` to the softmax's sum. With a sink of 0 that is "softmax 1".
"""

import dataclasses
import math

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.terms import Reduction, Term, as_broadcast_reduction, term
from rlx_jax.passes.patterns.softmax import Softmax, is_largest, softmax, split_shift


def any_softmax(t: Term) -> Softmax | None:
    """Matches like `softmax`, with or without a sink."""
    if t.op == "slice":
        return _joined(t)
    return softmax(t) or (_added(term(t.inner.value)) if t.op == "div" else None)


def _is_whole(t: Term, shape: tuple[int, ...]) -> bool:
    return t.inner.layout == layouts.whole(t.size) and t.inner.value.aval.shape == shape


def _joined(t: Term) -> Softmax | None:
    """Matches `softmax(concatenate([scores, sinks]))[..., :-1]`, with the sinks at either end."""
    (whole,), shape, params = t.node.inputs, t.inner.value.aval.shape, t.node.eqn.params
    found = _is_whole(term(whole), whole.aval.shape) and softmax(term(whole))
    if not found or found.where or found.sums.shape != whole.aval.shape:
        return None
    # Some code subtracts the largest logit before it calls a softmax that does so again.
    again = split_shift(found.logits, found.sums)
    if again.logits.op != "concatenate" or not _is_whole(again.logits, whole.aval.shape):
        return None
    parts, axis = again.logits.node.inputs, again.logits.node.eqn.params["dimension"]
    is_first = params["start_indices"][axis] == 1
    if len(parts) != 2 or found.sums.axes != (axis,) or set(params["strides"] or [1]) != {1}:
        return None
    sinks, scores = parts if is_first else parts[::-1]
    if scores.aval.shape != shape or sinks.aval.shape[axis] != 1:
        return None
    return dataclasses.replace(
        found,
        logits=term(scores),
        sums=Reduction(term(scores), shape, (axis,)),
        sink=term(sinks, layouts.broadcast(sinks.aval.shape, shape)),
        earlier_shift=again.shift,
    )


def _added(ratio: Term) -> Softmax | None:
    """Matches `exp(scores - shift) / (sum(exp(scores - shift)) + exp(sinks - shift))`."""
    for total, extra in ratio.args[1].either_way("add"):
        sums = as_broadcast_reduction(total, "reduce_sum")
        if not sums or ratio.args[0].op != "exp" or sums.operand.op != "exp":
            continue
        exponent, summed = ratio.args[0].args[0], sums.operand.args[0]
        if extra.number is not None and extra.number > 0 and exponent == summed:
            if not split_shift(exponent, sums).shift:  # A shift would not cancel.
                return Softmax(exponent, sums, None, sink=math.log(extra.number))
        elif extra.op == "exp" and (found := _with_sink(exponent, summed, extra.args[0], sums)):
            return found
    return None


def _with_sink(exponent: Term, summed: Term, extra: Term, sums: Reduction) -> Softmax | None:
    """Splits the three exponents into the scores, the sinks and the shift that all share."""
    along = [layouts.axes_of(sums.shape)[axis] for axis in sums.axes]
    parts = exponent.args_if("sub")
    if extra.varies(*along) or (
        exponent != summed and not (parts and parts == summed.args_if("sub"))
    ):
        return None
    if parts:
        scores, shift = parts
        candidates = [shift, *shift.args_if("max")]
        if any(is_largest(each, scores, sums) for each in candidates):
            if extra.args_if("neg") == [shift]:
                return Softmax(scores, sums, shift, sink=0.0)
            sinks, own = extra.args_if("sub") or (None, None)
            return Softmax(scores, sums, shift, sink=sinks) if own == shift else None
    return Softmax(exponent, sums, None, sink=extra)
