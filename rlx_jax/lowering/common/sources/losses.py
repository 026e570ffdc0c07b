"""The cross-entropies as plain code computes them.

The kernel's statistics tell which rows are not ordinary, so that the logits need not be read again.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.cross_entropy import State
from rlx_jax.lowering.common.loss_terms import ELSEWHERE, PLAIN, Terms
from rlx_jax.lowering.common.numerics import accumulator, spoil
from rlx_jax.lowering.common.plain import project_logits
from rlx_jax.lowering.contract import Body

BEFORE_FIRST, PAST_LAST = -3, -4
"""These labels stand for an index that is out of range. A gather then reads the nearest class, and
its transpose drops the gradient."""


def without_ends(labels: Array, first: Array, last: Array, terms: Terms) -> tuple[Array, Array]:
    """Replaces `BEFORE_FIRST` and `PAST_LAST` with a label that the kernels know.

    It also returns what the logit, `first` or `last`, must then take from the loss.
    """
    is_before, is_past = labels == BEFORE_FIRST, labels == PAST_LAST
    logit = jnp.where(is_before, first, jnp.where(is_past, last, 0))
    return jnp.where(is_before | is_past, ELSEWHERE, labels), lax.stop_gradient(logit) * (
        1 - terms.smoothing
    )


@dataclasses.dataclass(frozen=True)
class PlainLoss:
    """The `Source` of a raised cross-entropy that takes logits."""

    infinity_spoils: Literal["itself", "gradient", "loss"]
    """Says what a logit of +inf makes NaN: only its own gradient, that of its whole row, or the
    loss as well. It depends on where the code subtracts that logit from the others."""
    has_ends: bool = False
    """If true, a label may be `BEFORE_FIRST` or `PAST_LAST`."""
    of_logsumexp: "PlainLoss | None" = None
    """How the code whose place the second output takes behaves, if it is not the loss's own."""

    def forward(
        self, run: Body, logits: Array, labels: Array, *, terms: Terms = PLAIN
    ) -> tuple[Any, State]:
        labels, logit = self._decode_labels(logits, labels, terms)
        outputs, saved = run(logits, labels, terms=terms)
        if labels.ndim < logits.ndim:
            loss, *more = self.outputs(outputs, saved[0], saved[1], terms)
            return (loss - logit, *more), saved
        top, total, mass = saved
        # The kernel sums the labels apart, and so has inf - inf for an infinite one.
        loss = jnp.where(jnp.isinf(mass), mass * total, outputs)
        # Plain code multiplies every label by its log-probability, and `0 · -inf` is NaN.
        is_nan = (total == jnp.inf) | ((labels == 0) & (logits == -jnp.inf)).any(-1)
        return spoil(loss, is_nan | self.is_nan(top, total)), saved

    differentiable = forward

    def backward(
        self,
        run: Body,
        logits: Array,
        labels: Array,
        saved: State,
        *given: Array,
        terms: Terms = PLAIN,
    ) -> tuple[Array, Array | None]:
        labels, _ = self._decode_labels(logits, labels, terms)
        seeds = self.cotangents(given, saved[0], saved[1], jnp.isfinite(saved[2]))
        dlogits, dlabels = run(logits, labels, saved, *seeds, terms=terms)
        if dlabels is not None:
            # The kernel gives the label of an impossible class 0, where plain code has infinity.
            dlabels = jnp.where(logits == -jnp.inf, seeds[0][..., None] * jnp.inf, dlabels)
        return dlogits, dlabels

    def decomposed(self, logits: Array, labels: Array, *, terms: Terms = PLAIN) -> Any:
        is_soft, classes = labels.ndim == logits.ndim, logits.shape[-1]
        logits = logits.astype(accumulator(logits, labels if is_soft else None))
        top, log_total = self._statistics(logits)
        if is_soft:
            return (labels * (log_total - (logits - top))).sum(-1)

        def logit_of(label: Array | int) -> Array:
            return jnp.where(jnp.arange(classes, dtype=jnp.int32) == label, logits, 0).sum(-1)

        labels, picked = without_ends(labels, logit_of(0), logit_of(classes - 1), terms)
        picked += (1 - terms.smoothing) * logit_of(labels[..., None])
        if terms.smoothing:
            picked += terms.smoothing * (logits / logits.shape[-1]).sum(-1)
        loss = (log_total + (top - picked[..., None])).squeeze(-1)
        if not terms.with_logsumexp:
            return loss
        return loss, jnp.add(*(self.of_logsumexp or self)._statistics(logits)).squeeze(-1)

    def _statistics(self, logits: Array) -> tuple[Array, Array]:
        top = lax.stop_gradient(logits).max(-1, keepdims=True)
        top = top if self.infinity_spoils == "loss" else jnp.where(abs(top) < jnp.inf, top, 0)
        return top, jnp.log(jnp.exp(logits - top).sum(-1, keepdims=True))

    def _decode_labels(self, logits: Array, labels: Array, terms: Terms) -> tuple[Array, Any]:
        if not self.has_ends:
            return labels, 0
        return without_ends(labels, logits[..., 0], logits[..., -1], terms)

    def outputs(self, outputs: Any, top: Array, total: Array, terms: Terms) -> list[Array]:
        """Returns the outputs of a loss with integer labels, with the plain code's NaNs."""
        loss, *more = outputs if terms.with_logsumexp else [outputs]
        # A smoothed label gives weight to a logit of +inf, whose log-probability is NaN.
        is_nan = self.is_nan(top, total) | ((total == jnp.inf) & bool(terms.smoothing))
        if (own := self.of_logsumexp or self).infinity_spoils == "loss":
            more = [spoil(logsumexp, own.is_nan(top, total)) for logsumexp in more]
        return [spoil(loss, is_nan), *more]

    def is_nan(self, top: Array, total: Array) -> Array:
        """Returns the rows whose loss is NaN in the plain code, from the kernel's statistics."""
        is_impossible = top == jnp.inf  # See `saved_statistics`.
        return is_impossible | ((total == jnp.inf) & (self.infinity_spoils == "loss"))

    def cotangents(self, given: Sequence[Array], *statistics: Array) -> list[Array]:
        """Returns `_cotangent` of each output."""
        pairs = zip((self, self.of_logsumexp or self), given, strict=False)
        return [source._cotangent(cotangent, *statistics) for source, cotangent in pairs]

    def _cotangent(self, dloss: Array, top: Array, total: Array, is_finite: Array) -> Array:
        """Returns the cotangent that makes the kernel's gradient NaN where the plain code's is."""
        # The kernels give a row with a cotangent of 0 no gradient, where plain code has 0 · NaN.
        # The smallest cotangent that is not 0 has that effect, and no other.
        is_hidden = (dloss == 0) & ~(is_finite & jnp.isfinite(total))
        dloss = jnp.where(is_hidden, jnp.finfo(dloss.dtype).tiny, dloss)
        is_spoilt = (total == jnp.inf) & (self.infinity_spoils == "gradient")
        return spoil(dloss, self.is_nan(top, total) | is_spoilt)


@dataclasses.dataclass(frozen=True)
class PlainProjectedLoss:
    """The `Source` of a raised `linear_cross_entropy`. Its labels come from `without_ends`."""

    loss: PlainLoss

    def forward(
        self, run: Body, *operands: Array | None, softcap: float | None, terms: Terms
    ) -> tuple[list[Array], tuple[Array, Array]]:
        outputs, (top, total) = run(*operands, softcap=softcap, terms=terms)
        return self.loss.outputs(outputs, top, total, terms), (top, total)

    differentiable = forward

    def backward(
        self, run: Body, *inputs: Any, softcap: float | None, terms: Terms
    ) -> tuple[Array | None, ...]:
        hidden, _, _, labels, (top, total), *given = inputs
        # Behind a soft cap, the statistics of an infinite token are finite.
        is_finite = jnp.isfinite(hidden).all(-1) if softcap else jnp.ones(labels.shape, bool)
        seeds = self.loss.cotangents(given, top, total, is_finite)
        return run(*inputs[:5], *seeds, softcap=softcap, terms=terms)

    def decomposed(
        self,
        hidden: Array,
        kernel: Array,
        bias: Array | None,
        labels: Array,
        *,
        softcap: float | None,
        terms: Terms,
    ) -> Any:
        logits = project_logits(hidden, kernel, bias, softcap)
        return self.loss.decomposed(logits, labels, terms=terms)
