"""Small compositions around matrix products."""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator, wide_index


def lora(x: Array, kernel: Array, a: Array, b: Array, *, scale: float) -> Array:
    wide = accumulator(x)
    narrow = scale * jnp.dot(x, a.astype(x.dtype), preferred_element_type=wide)
    update = narrow.astype(x.dtype) @ b.astype(x.dtype)
    return x @ kernel.astype(x.dtype) + update


def grouped(x: Array, kernel: Array, experts: Array) -> Array:
    count, experts = len(kernel), wide_index(experts)
    exists = (experts >= 0) & (experts < count)
    experts = jnp.where(exists, experts, 0).astype(jnp.int32)
    order = jnp.argsort(experts)
    sizes = jnp.zeros(count, jnp.int32).at[experts].add(1)
    rows = x.at[order].get(unique_indices=True)
    y = lax.ragged_dot(rows, kernel.astype(x.dtype), sizes)
    y = y.at[jnp.argsort(order)].get(unique_indices=True)
    return jnp.where(exists[:, None], y, jnp.nan)
