"""Mamba's recurrence, written as a `lax.scan` over single steps."""

from rlx_jax.passes.raising.scans.pattern import match as match
