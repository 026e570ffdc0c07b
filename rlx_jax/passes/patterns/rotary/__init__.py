"""The pattern for rotary embeddings. `pattern` has the formulas, and `pieces` their slices."""

from rlx_jax.passes.patterns.rotary.pattern import match

__all__ = ["match"]
