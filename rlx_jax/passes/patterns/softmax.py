"""Recognises softmax, log-softmax and logsumexp, as parts of the attention and loss patterns.

Each is built on `sum(exp(logits - shift))`, where the shift is the row's largest logit or absent.
That covers `jax.nn`'s functions, whose bodies the graph opens, and the usual hand-written forms.
"""

import dataclasses
import math

from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Value
from rlx_jax.passes.matcher.terms import Reduction, Term, as_broadcast_reduction, term


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The parts of a softmax or of a relative. Its terms are in the frame of `sums.shape`."""

    logits: Term
    sums: Reduction
    """The sum of the exponentials, which says what the softmax's axes are."""
    shift: Term | None
    """The largest logit, if it is subtracted."""
    where: Term | None = None
    """The mask of `softmax(..., where=)`. It fills `logits` with -inf, and an empty row with 0."""
    sink: Term | float | None = None
    """One more logit in each sum, which only attention's pattern looks for."""
    earlier_shift: Term | None = None
    """The largest logit again, if it is subtracted twice."""

    @property
    def shifts(self) -> list[Value]:
        """The values to give a `Rewrite` as its `shifts`."""
        return [shift.value for shift in (self.shift, self.earlier_shift) if shift]


def _as_masked(t: Term, fill: float) -> tuple[Term, Term] | None:
    """Returns the mask and the array, if `t` is `where(mask, array, fill)`."""
    is_fill = t.op == "select_n" and t.args[0].dtype == bool and t.args[1].number == fill
    return (t.args[0], t.args[2]) if is_fill else None


def is_largest(shift: Term, logits: Term, sums: Reduction) -> bool:
    """Returns whether `shift` is the maximum of these logits, and is the same along each sum."""
    # `logsumexp` replaces a maximum that is not finite by 0.
    if shift.op == "select_n" and shift.args[0].op == "is_finite" and shift.args[1].number == 0:
        shift = shift.args[2]
    # `jnp.max(..., initial=-inf)` adds a step that changes nothing.
    for inner, floor in shift.either_way("max"):
        if floor.number == -math.inf:
            shift = inner
    if shift.op != "reduce_max":
        return False
    # With `where=`, JAX masks the logits once for the maximum and once more for the exponent.
    among, masked = term(shift.node.inputs[0]), _as_masked(logits, -math.inf)
    is_masked_alike = masked and masked == _as_masked(among, -math.inf)
    if among.inner.value is not logits.inner.value and not is_masked_alike:
        return False
    # Under vmap the two reductions may have different frames. Any shift of a whole row cancels.
    return not shift.varies(*(layouts.axes_of(sums.shape)[axis] for axis in sums.axes))


def split_shift(t: Term, sums: Reduction) -> Softmax:
    """Splits the argument of the exponential into the logits and their shift, if it has one."""
    if t.op == "sub" and is_largest(t.args[1], t.args[0], sums):
        return Softmax(t.args[0], sums, t.args[1])
    return Softmax(t, sums, None)


def _total(t: Term) -> Softmax | None:
    """Matches `sum(exp(logits - shift))`, broadcast back over the logits."""
    sums = as_broadcast_reduction(t, "reduce_sum")
    return split_shift(sums.operand.args[0], sums) if sums and sums.operand.op == "exp" else None


def _log_total(t: Term) -> Softmax | None:
    """Matches the logarithm of `_total`. JAX's `logsumexp` takes an `abs` first."""
    if t.op != "log":
        return None
    return _total(t.args[0].args[0] if t.args[0].op == "abs" else t.args[0])


def logsumexp(t: Term) -> Softmax | None:
    """Matches `log(sum(exp(logits - shift))) + shift`, broadcast back over the logits."""
    for logarithm, shift in [(t, None), *t.either_way("add")]:
        if (found := _log_total(logarithm)) and found.shift == shift:
            return found
    return None


def log_softmax(t: Term) -> Softmax | None:
    """Matches `shifted - log(sum(exp(shifted)))`, and `logits - logsumexp(logits)`."""
    if t.op != "sub":
        return None
    if (found := _log_total(t.args[1])) and split_shift(t.args[0], found.sums) == found:
        return found
    found = logsumexp(t.args[1])
    return found if found and found.logits == t.args[0] else None


def softmax(t: Term) -> Softmax | None:
    """Matches any view of `exp(shifted) / sum(exp(shifted))`, or of `exp(log_softmax(logits))`.

    The result's terms are in the frame of `t.inner.value`, and not in that of `t`.
    """
    if t.op not in ("exp", "div", "select_n"):
        return None
    own = term(t.inner.value)
    if own.op == "select_n":
        return _softmax_where(own)
    if own.op == "exp":
        return log_softmax(own.args[0])
    found = _total(own.args[1])
    # The numerator must have the same logits and the same shift as the sum.
    is_same = (
        found and own.args[0].op == "exp" and split_shift(own.args[0].args[0], found.sums) == found
    )
    return found if is_same else None


def _softmax_where(t: Term) -> Softmax | None:
    """Matches `jax.nn.softmax(where=mask)`, which masks the logits, the sum and the result."""
    mask, ratio = _as_masked(t, 0) or (None, t)
    if ratio.op != "div" or ratio.args[0].op != "exp":
        return None
    sums = as_broadcast_reduction(ratio.args[1], "reduce_sum")
    if sums is None or _as_masked(sums.operand, 0) != (mask, ratio.args[0]):
        return None
    found = split_shift(ratio.args[0].args[0], sums)
    hidden = _as_masked(found.logits, -math.inf)
    return dataclasses.replace(found, where=mask) if hidden and hidden[0] == mask else None
