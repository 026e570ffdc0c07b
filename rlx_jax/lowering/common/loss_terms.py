"""What the cross-entropies do for each example, before and after their passes over the classes."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

IGNORED, INVALID = -2, -1
"""An `IGNORED` label has a loss of 0. An `INVALID` one has NaN, as has any other out of range."""
ELSEWHERE = 2**31 - 1
"""This label's class is not among the logits, as on another device. Its logit counts as 0."""


@dataclasses.dataclass(frozen=True)
class Terms:
    """The options of a loss with integer labels.

    The loss is `logsumexp - Σ weight · logit + z_loss · logsumexp²`. Every class has an equal share
    of `smoothing` for its weight, and the label has the rest of 1 too.
    """

    smoothing: float = 0.0
    z_loss: float = 0.0
    with_logsumexp: bool = False
    """Whether the logsumexp is a second output, which has a gradient even for an ignored label."""

    @property
    def public_options(self) -> dict[str, object]:
        """Those that are set. So the tuning key of a plain loss is as it was without them."""
        names = "label_smoothing", "z_loss", "with_logsumexp"
        return {name: on for name, on in zip(names, dataclasses.astuple(self), strict=True) if on}

    def weights(self, is_label: Array, classes: int) -> Array:
        """Returns the weight of each class, with a weak type."""
        share = self.smoothing / classes if self.smoothing else 0.0
        return jnp.where(is_label, 1 - self.smoothing + share, share)

    def outputs(self, loss: Array, top: Array, total: Array, labels: Array, classes: int) -> Any:
        """Returns the kernel's outputs, from the smoothed loss and the softmax's statistics."""
        logsumexp = top + jnp.log(total)
        if self.z_loss:
            loss += self.z_loss * jnp.square(jnp.where(labels == IGNORED, 0.0, logsumexp))
        # An ignored label needs a finite factor too, as second derivatives multiply it by 0.
        loss *= jnp.where(in_range(labels, classes) | (labels == IGNORED), 1.0, jnp.nan)
        loss = jnp.where(labels == IGNORED, 0.0, loss)
        return (loss, logsumexp) if self.with_logsumexp else loss

    def cotangents(
        self, top: Array, total: Array, labels: Array, classes: int, dloss: Array, *more: Array
    ) -> tuple[Array, Array]:
        """Returns the factors of the weights and of the softmax in the logits' gradient.

        Both are 0 for an example that is not used, whatever it holds, and NaN for an invalid label
        that is. `more` has the logsumexp's own cotangent, if that is an output.
        """
        dloss = jnp.where(labels == IGNORED, 0.0, dloss)
        dsoftmax = dloss = jnp.where(in_range(labels, classes) | (dloss == 0), dloss, jnp.nan)
        if self.z_loss:
            slope = 1 + 2 * self.z_loss * (top + jnp.log(total))
            dsoftmax = jnp.where(dloss == 0, 0.0, dloss * slope)
        return dloss, sum(more, dsoftmax)


PLAIN = Terms()


def in_range(labels: Array, classes: int) -> Array:
    """Returns which labels have a class, among these logits or elsewhere."""
    return (labels >= 0) & ((labels < classes) | (labels == ELSEWHERE))


def divide_by_total(dsoftmax: Array, total: Array) -> Array:
    """Returns the factor of `exp(logit - top)` in the gradient. An unused example has 0."""
    return jnp.where(dsoftmax == 0, 0.0, dsoftmax / total)
