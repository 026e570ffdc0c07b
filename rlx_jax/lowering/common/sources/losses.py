"""The cross-entropies as plain code computes them.

The kernel's statistics tell which rows are not ordinary, so that the logits need not be read again.
"""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.cross_entropy import ELSEWHERE, State
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.plain import project_logits
from rlx_jax.lowering.contract import Body

BEFORE_FIRST, PAST_LAST = -3, -4
"""These labels stand for an index that is out of range. A gather then reads the nearest class, and
its transpose drops the gradient."""


def without_ends(labels: Array, first: Array, last: Array) -> tuple[Array, Array]:
    """Replaces `BEFORE_FIRST` and `PAST_LAST` with a label that the kernels know.

    It also returns the logit, `first` or `last`, that must then be subtracted from the loss.
    """
    is_before, is_past = labels == BEFORE_FIRST, labels == PAST_LAST
    logit = jnp.where(is_before, first, jnp.where(is_past, last, 0))
    return jnp.where(is_before | is_past, ELSEWHERE, labels), lax.stop_gradient(logit)


@dataclasses.dataclass(frozen=True)
class PlainLoss:
    """The `Source` of a raised cross-entropy that takes logits."""

    infinity_spoils: Literal["itself", "gradient", "loss"]
    """Says what a logit of +inf makes NaN: only its own gradient, that of its whole row, or the
    loss as well. It depends on where the code subtracts that logit from the others."""
    has_ends: bool = False
    """If true, a label may be `BEFORE_FIRST` or `PAST_LAST`."""

    def forward(self, run: Body, logits: Array, labels: Array) -> tuple[Array, State]:
        labels, logit = self._decode_labels(logits, labels)
        loss, saved = run(logits, labels)
        is_nan = self.is_nan(*saved[:2])
        if labels.ndim == logits.ndim:
            _, total, mass = saved
            # The kernel sums the labels apart, and so has inf - inf for an infinite one.
            loss = jnp.where(jnp.isinf(mass), mass * total, loss)
            # Plain code multiplies every label by its log-probability, and `0 · -inf` is NaN.
            is_nan |= (total == jnp.inf) | ((labels == 0) & (logits == -jnp.inf)).any(-1)
        return _with_nans(loss - logit, is_nan), saved

    differentiable = forward

    def backward(
        self, run: Body, logits: Array, labels: Array, saved: State, dloss: Array
    ) -> tuple[Array, Array | None]:
        labels, _ = self._decode_labels(logits, labels)
        seed = self.cotangent(dloss, saved[0], saved[1], jnp.isfinite(saved[2]))
        dlogits, dlabels = run(logits, labels, saved, seed)
        if dlabels is not None:
            # The kernel gives the label of an impossible class 0, where plain code has infinity.
            dlabels = jnp.where(logits == -jnp.inf, seed[..., None] * jnp.inf, dlabels)
        return dlogits, dlabels

    def decomposed(self, logits: Array, labels: Array) -> Array:
        is_soft, classes = labels.ndim == logits.ndim, logits.shape[-1]
        logits = logits.astype(accumulator(logits, labels if is_soft else None))
        top = lax.stop_gradient(logits).max(-1, keepdims=True)
        top = top if self.infinity_spoils == "loss" else jnp.where(abs(top) < jnp.inf, top, 0)
        log_total = jnp.log(jnp.exp(logits - top).sum(-1, keepdims=True))
        if is_soft:
            return (labels * (log_total - (logits - top))).sum(-1)

        def logit_of(label: Array | int) -> Array:
            return jnp.where(jnp.arange(classes, dtype=jnp.int32) == label, logits, 0).sum(-1)

        labels, end = without_ends(labels, logit_of(0), logit_of(classes - 1))
        return (log_total + (top - (logit_of(labels[..., None]) + end)[..., None])).squeeze(-1)

    def _decode_labels(self, logits: Array, labels: Array) -> tuple[Array, Array | int]:
        if not self.has_ends:
            return labels, 0
        return without_ends(labels, logits[..., 0], logits[..., -1])

    def is_nan(self, top: Array, total: Array) -> Array:
        """Returns the rows whose loss is NaN in the plain code, from the kernel's statistics."""
        is_impossible = top == jnp.inf  # See `saved_statistics`.
        return is_impossible | ((total == jnp.inf) & (self.infinity_spoils == "loss"))

    def cotangent(self, dloss: Array, top: Array, total: Array, is_finite: Array) -> Array:
        """Returns the cotangent that makes the kernel's gradient NaN where the plain code's is."""
        # The kernels give a row with a cotangent of 0 no gradient, where plain code has 0 · NaN.
        # The smallest cotangent that is not 0 has that effect, and no other.
        is_hidden = (dloss == 0) & ~(is_finite & jnp.isfinite(total))
        dloss = jnp.where(is_hidden, jnp.finfo(dloss.dtype).tiny, dloss)
        is_spoilt = (total == jnp.inf) & (self.infinity_spoils == "gradient")
        return _with_nans(dloss, self.is_nan(top, total) | is_spoilt)


@dataclasses.dataclass(frozen=True)
class PlainProjectedLoss:
    """The `Source` of a raised `linear_cross_entropy`. Its labels come from `without_ends`."""

    loss: PlainLoss

    def forward(
        self, run: Body, *operands: Array | None, softcap: float | None
    ) -> tuple[Array, tuple[Array, Array]]:
        loss, saved = run(*operands, softcap=softcap)
        return _with_nans(loss, self.loss.is_nan(*saved)), saved

    differentiable = forward

    def backward(self, run: Body, *inputs: Any, softcap: float | None) -> tuple[Array | None, ...]:
        hidden, *_, (top, total), dloss = inputs
        # Behind a soft cap, the statistics of an infinite token are finite.
        is_finite = jnp.isfinite(hidden).all(-1) if softcap else jnp.ones(dloss.shape, bool)
        seed = self.loss.cotangent(dloss, top, total, is_finite)
        return run(*inputs[:-1], seed, softcap=softcap)

    def decomposed(
        self,
        hidden: Array,
        kernel: Array,
        bias: Array | None,
        labels: Array,
        *,
        softcap: float | None,
    ) -> Array:
        return self.loss.decomposed(project_logits(hidden, kernel, bias, softcap), labels)


def _with_nans(array: Array, where: Array) -> Array:
    """Puts NaN in the array by multiplying, so that its derivatives are NaN there too."""
    return array * jnp.where(where, jnp.nan, 1.0).astype(array.dtype)
