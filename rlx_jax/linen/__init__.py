"""Drop-in layers for `flax.linen`, with Flax's constructors, parameters and dtype rules."""

from rlx_jax._layers.versions import importing_flax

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
