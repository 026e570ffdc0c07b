"""Finds Mamba, Mamba-2 and the gated delta rule, written as a `lax.scan` over single steps."""

from rlx_jax.passes.patterns.scans.pattern import match as match
