"""Finds attention: a matmul of the values with the softmax of a matmul of queries and keys."""

from rlx_jax.passes.patterns.attention.pattern import match as match
