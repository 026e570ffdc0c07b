"""Attention a tile of scores at a time, with an online softmax.

`operands` and `masking` describe a call, `tile` has the arithmetic of one tile, and `passes` makes
a lowering of any backend's loops over tiles. `loops` are those loops in portable jnp.
"""
