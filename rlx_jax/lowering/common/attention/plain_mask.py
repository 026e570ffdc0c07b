"""How plain code hides a key from a query, which is with a low score and not by leaving it out."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class PlainMask:
    """Records what the plain code does to a masked score."""

    fill: float = -math.inf
    how: Literal["replaces", "before_bias", "adds", "softmax_where"] = "replaces"
    """The fill replaces a masked score, replaces it before the bias is added, or is added to it.
    `jax.nn.softmax(where=)` replaces it, and then also sets the weight to 0."""
    shifts: bool = True
    """If true, the softmax subtracts the largest score."""
    selects: bool = False
    """If true, `kept` was a `where`, which also drops the NaNs of a row with no key."""

    def apply(self, scores: Array, bias: Array | None, visible: Array | None) -> Array:
        """Returns the scores with the bias and the fill."""

        def biased(values: Array) -> Array:
            return values if bias is None else values + bias.astype(scores.dtype)

        if visible is None:
            return biased(scores)
        if self.how == "adds":
            return scores + biased(jnp.where(visible, 0.0, scores.dtype.type(self.fill)))
        if self.how == "before_bias":
            return biased(jnp.where(visible, scores, self.fill))
        return jnp.where(visible, biased(scores), self.fill)

    def pull_back(self, dscores: Array, visible: Array | None) -> tuple[Array, Array]:
        """Returns the gradients of the bias and of the scores that went into `apply`."""
        if visible is None or self.how == "adds":
            return dscores, dscores
        own = jnp.where(visible, dscores, 0.0)
        return dscores if self.how == "before_bias" else own, own
