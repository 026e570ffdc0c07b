"""Minifloat codes with a scale for the whole tensor, or for each block of the last axis."""

import math

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator, pad_last
from rlx_jax.lowering.common.quant import minifloats
from rlx_jax.lowering.common.quant.rounding import divide, with_slope

BLOCKS = {"per_tensor": None, "mx": 32, "nvfp4": 16}
"""How many elements of the last axis share a scale, in each layout."""


def scale_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """Returns the shape of the scales of an array. Its last block may be partial."""
    block = BLOCKS[layout]
    return (*shape[:-1], (shape[-1] + block - 1) // block) if block else ()


def _spread(scale: Array, like: Array, layout: str) -> Array:
    """Returns the scale of each element of `like`, in its dtype."""
    scale, block = scale.astype(like.dtype), BLOCKS[layout]
    if not block:
        return jnp.broadcast_to(scale, like.shape)
    return jnp.repeat(scale, block, -1)[..., : like.shape[-1]]


def choose_scale(x: Array, *, rank: int, format: str, layout: str) -> Array:
    """Returns the scales that bring the largest finite magnitudes to the top of the format."""
    largest, wide = minifloats.named(format).largest, x.astype(accumulator(x))
    # One NaN or infinity would otherwise wipe out all that shares its scale.
    magnitudes = jnp.where(jnp.isfinite(wide), abs(wide), 0)
    if block := BLOCKS[layout]:
        shape = scale_shape(x.shape, layout)
        peak = pad_last(magnitudes, shape[-1] * block).reshape(*shape, block).max(-1)
    else:
        peak = magnitudes.max(range(rank), initial=0)

    if layout == "mx":
        # This gives `scale * largest` the exponent of the peak, with no rounding on the way.
        scale = minifloats.power_below(peak) * 2.0 ** (1 - math.frexp(largest)[1])
        scale = jnp.where(scale * largest < peak, 2 * scale, scale)
        # e8m0 goes down to 2^-127, but that is a subnormal float32, which XLA flushes to 0.
        scale, dtype = jnp.clip(scale, 2.0**-126, 2.0**127), jnp.float8_e8m0fnu
    elif layout == "nvfp4":
        e4m3 = minifloats.named("e4m3")
        scale, dtype = jnp.maximum(e4m3.round(divide(peak, largest)), e4m3.smallest), e4m3.dtype
    else:
        scale, dtype = jnp.maximum(divide(peak, largest), jnp.finfo(wide.dtype).tiny), wide.dtype
    return jnp.where(peak == 0, 1, scale).astype(dtype)


def quantize(x: Array, scale: Array, *, format: str, layout: str) -> Array:
    """Returns the codes' values in float32 or wider, with the derivative of `x / scale`."""
    wide = x.astype(accumulator(x))
    scale = _spread(scale, wide, layout)
    codes = minifloats.named(format).round(divide(lax.stop_gradient(wide), scale))
    return with_slope(codes, wide, 1 / scale)


def dequantize(codes: Array, scale: Array, *, layout: str) -> Array:
    """Returns each code times its scale."""
    wide = codes.astype(accumulator(codes, scale))
    return wide * _spread(scale, wide, layout)
