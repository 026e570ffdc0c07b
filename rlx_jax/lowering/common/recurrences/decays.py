"""How much of each step is left at each later one, within a chunk."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Decays(NamedTuple):
    """The decay factors over the spans of a chunk.

    All are at most 1 where the logarithms are at most 0, so nothing overflows.
    """

    between: Array
    """Entry `[..., i, j]` spans from just after step j to just after step i. It is 0 where j >
    i."""
    since_start: Array
    """Entry `[..., i]` spans from the start of the chunk to just after step i."""
    until_end: Array
    """Entry `[..., j]` spans from just after step j to the end of the chunk."""
    whole: Array
    """This spans the whole chunk."""

    @classmethod
    def of(cls, logarithms: Array) -> "Decays":
        """Builds the factors from the logarithm of each step's decay, `[..., steps]`."""
        steps, dtype = logarithms.shape[-1], logarithms.dtype
        logarithms = jnp.maximum(logarithms, -1e4)  # Times 0 below, -inf would give NaN.
        # Each span is summed by itself. A difference of running totals would lose its digits after
        # one step that decays strongly.
        lower = jnp.tri(steps, dtype=dtype)
        so_far = logarithms[..., None, :] * lower
        spans = jnp.dot(so_far, jnp.tri(steps, k=-1, dtype=dtype), precision=lax.Precision.HIGHEST)
        between = jnp.exp(spans) * lower
        since_start = jnp.exp(spans[..., 0] + logarithms[..., :1])
        return cls(between, since_start, between[..., -1, :], since_start[..., -1])
