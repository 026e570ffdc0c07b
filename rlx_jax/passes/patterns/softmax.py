"""Softmax and its relatives, as parts of larger patterns."""

import dataclasses
import math

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Value
from rlx_jax.passes.matcher.terms import Reduction, Term, spread, term


@dataclasses.dataclass(frozen=True)
class Softmax:
    """Its terms are in the frame of `sums.shape`."""

    logits: Term
    sums: Reduction
    shift: Term | None
    """The largest logit, if it is subtracted."""
    where: Term | None = None
    """The mask of `softmax(..., where=)`. It fills `logits` with -inf, and an empty row with 0."""

    @property
    def shifts(self) -> list[Value]:
        return [self.shift.value] if self.shift else []


def _filled(t: Term, fill: float) -> tuple[Term, Term] | None:
    """The mask and the array of `where(mask, array, fill)`."""
    is_fill = t.op == "select_n" and t.args[0].dtype == bool and t.args[1].number == fill
    return (t.args[0], t.args[2]) if is_fill else None


def _is_largest(shift: Term, logits: Term, sums: Reduction) -> bool:
    if shift.op == "select_n" and shift.args[0].op == "is_finite" and shift.args[1].number == 0:
        shift = shift.args[2]
    for inner, floor in shift.either_way("max"):
        if floor.number == -math.inf:
            shift = inner
    if shift.op != "reduce_max":
        return False
    among, masked = term(shift.node.inputs[0]), _filled(logits, -math.inf)
    is_masked_alike = masked and masked == _filled(among, -math.inf)
    if among.inner.value is not logits.inner.value and not is_masked_alike:
        return False
    # Under vmap the two reductions may have different frames. Any shift of a whole row cancels.
    return not shift.varies(*(layouts.axes_of(sums.shape)[axis] for axis in sums.axes))


def _exponent(t: Term, sums: Reduction) -> Softmax:
    if t.op == "sub" and _is_largest(t.args[1], t.args[0], sums):
        return Softmax(t.args[0], sums, t.args[1])
    return Softmax(t, sums, None)


def _total(t: Term) -> Softmax | None:
    """`sum(exp(logits - shift))`."""
    sums = spread(t, "reduce_sum")
    return _exponent(sums.operand.args[0], sums) if sums and sums.operand.op == "exp" else None


def _log_total(t: Term) -> Softmax | None:
    if t.op != "log":
        return None
    return _total(t.args[0].args[0] if t.args[0].op == "abs" else t.args[0])


def logsumexp(t: Term) -> Softmax | None:
    """If `t` is one, broadcast back over its logits."""
    for logarithm, shift in [(t, None), *t.either_way("add")]:
        if (found := _log_total(logarithm)) and found.shift == shift:
            return found
    return None


def log_softmax(t: Term) -> Softmax | None:
    if t.op != "sub":
        return None
    if (found := _log_total(t.args[1])) and _exponent(t.args[0], found.sums) == found:
        return found
    found = logsumexp(t.args[1])
    return found if found and found.logits == t.args[0] else None


def softmax(t: Term) -> Softmax | None:
    """If `t` is a view of one. Its frame is that of `t.inner.value`."""
    if t.op not in ("exp", "div", "select_n"):
        return None
    own = term(t.inner.value)
    if own.op == "select_n":
        return _softmax_where(own)
    if own.op == "exp":
        return log_softmax(own.args[0])
    found = _total(own.args[1])
    is_same = (
        found and own.args[0].op == "exp" and _exponent(own.args[0].args[0], found.sums) == found
    )
    return found if is_same else None


def _softmax_where(t: Term) -> Softmax | None:
    mask, ratio = _filled(t, 0) or (None, t)
    if ratio.op != "div" or ratio.args[0].op != "exp":
        return None
    sums = spread(ratio.args[1], "reduce_sum")
    if sums is None or _filled(sums.operand, 0) != (mask, ratio.args[0]):
        return None
    found = _exponent(ratio.args[0].args[0], sums)
    hidden = _filled(found.logits, -math.inf)
    return dataclasses.replace(found, where=mask) if hidden and hidden[0] == mask else None
