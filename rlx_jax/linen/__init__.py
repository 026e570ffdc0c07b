"""Drop-in layers for `flax.linen`, with Flax's constructors, parameters and dtype rules."""

from rlx_jax.flax_common.versions import importing_flax

with importing_flax("linen"):
    from rlx_jax.linen.attention import (
        MultiHeadAttention,
        MultiHeadDotProductAttention,
        SelfAttention,
    )
    from rlx_jax.linen.norms import GroupNorm, LayerNorm, RMSNorm

__all__ = [
    "GroupNorm",
    "LayerNorm",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "RMSNorm",
    "SelfAttention",
]
