"""Drop-in layers for `flax.nnx`, with Flax's constructors, parameters and dtype rules."""

from rlx_jax.flax_common.versions import importing_flax

with importing_flax("nnx"):
    from rlx_jax.nnx.attention import MultiHeadAttention
    from rlx_jax.nnx.norms import GroupNorm, LayerNorm, RMSNorm

__all__ = ["GroupNorm", "LayerNorm", "MultiHeadAttention", "RMSNorm"]
