"""Finds Mamba's recurrence (Gu and Dao, 2023), written as a `lax.scan` over single steps."""

from rlx_jax.passes.patterns.scans.pattern import match as match
