"""The pattern for norms. `pattern` has the formula, `sums` its sums, and `plans` the kernel."""

from rlx_jax.passes.patterns.norms.dot_products import match as match_dot_product
from rlx_jax.passes.patterns.norms.pattern import match

__all__ = ["match", "match_dot_product"]
