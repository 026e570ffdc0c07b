"""A matmul with a low-rank update, `x @ kernel + scale · x @ a @ b` (LoRA; Hu et al., 2021)."""

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator


def forward(x: Array, kernel: Array, a: Array, b: Array, *, scale: float) -> Array:
    wide = accumulator(x)
    # The scale goes on the low-rank intermediate, which is far narrower than the output.
    narrow = scale * jnp.dot(x, a.astype(x.dtype), preferred_element_type=wide)
    update = narrow.astype(x.dtype) @ b.astype(x.dtype)
    return x @ kernel.astype(x.dtype) + update
