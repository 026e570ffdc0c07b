"""Attention: a product of values and the softmax of a product of queries and keys."""

from rlx_jax.passes.patterns.attention.pattern import match as match
