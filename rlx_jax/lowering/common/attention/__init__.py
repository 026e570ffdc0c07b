"""Attention a tile of scores at a time, as in FlashAttention (Dao et al., 2022).

`operands` and `masking` describe a call, `tile` has the arithmetic of one tile, and `passes` makes
a lowering of any backend's loops over tiles. `loops` are those loops in portable jnp.
"""
