"""Small compositions around matrix products."""

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator


def forward(x: Array, kernel: Array, a: Array, b: Array, *, scale: float) -> Array:
    wide = accumulator(x)
    narrow = scale * jnp.dot(x, a.astype(x.dtype), preferred_element_type=wide)
    update = narrow.astype(x.dtype) @ b.astype(x.dtype)
    return x @ kernel.astype(x.dtype) + update
