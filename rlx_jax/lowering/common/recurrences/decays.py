"""How much of each step is left at each later one, within a chunk."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Decays(NamedTuple):
    """All are at most 1 where the logarithms are at most 0, so nothing overflows."""

    between: Array
    """`[..., i, j]`: from just after step j to just after step i, and 0 where j > i."""
    since_start: Array
    until_end: Array
    whole: Array

    @classmethod
    def of(cls, logarithms: Array) -> "Decays":
        """From `[..., steps]`. Each span is summed by itself: a difference of running totals would
        lose its digits after one step that decays strongly."""
        steps, dtype = logarithms.shape[-1], logarithms.dtype
        logarithms = jnp.maximum(logarithms, -1e4)  # The products below cannot take -inf.
        lower = jnp.tri(steps, dtype=dtype)
        so_far = logarithms[..., None, :] * lower
        spans = jnp.dot(so_far, jnp.tri(steps, k=-1, dtype=dtype), precision=lax.Precision.HIGHEST)
        between = jnp.exp(spans) * lower
        since_start = jnp.exp(spans[..., 0] + logarithms[..., :1])
        return cls(between, since_start, between[..., -1, :], since_start[..., -1])
