"""Nearest-neighbour doubling of `[..., height, width, channels]`."""

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator


def forward(x: Array) -> Array:
    *batch, height, width, channels = x.shape
    blocks = jnp.broadcast_to(x[..., None, :, None, :], (*batch, height, 2, width, 2, channels))
    return blocks.reshape(*batch, 2 * height, 2 * width, channels)


def as_blocks(y: Array) -> Array:
    """Reshapes a doubled image to `[..., height, 2, width, 2, channels]`."""
    *batch, height, width, channels = y.shape
    return y.reshape(*batch, height // 2, 2, width // 2, 2, channels)


def backward(dy: Array) -> Array:
    return as_blocks(dy).astype(accumulator(dy)).sum((-4, -2)).astype(dy.dtype)
