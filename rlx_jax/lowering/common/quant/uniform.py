"""Quantisation to evenly spaced levels, and its imitation in floating point for training.

A scale or a zero point is a scalar if `axis` is None, and else has an entry for each index of it.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.quant.rounding import divide, round_away, with_slope

LARGEST_LEVELS = {8: 127, 4: 7, 2: 1}
"""The largest level of a symmetric quantiser, by its number of bits."""
SURROGATES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "identity": lambda x, scale, limit: jnp.ones_like(x),
    "clipped": lambda x, scale, limit: (abs(x) <= limit).astype(x.dtype),
    "tanh": lambda x, scale, limit: 1 - jnp.square(jnp.tanh(x / scale)),
    "hard_tanh": lambda x, scale, limit: jnp.maximum(1 - abs(x) / limit, 0),
}
"""The slopes that may stand in for that of rounding. Magnitudes above `limit` are clipped."""
_LEAST_SCALE = 1e-12


def _along(vector: Array, rank: int, axis: int | None) -> Array:
    """Shapes a scale or a zero point so that it broadcasts against the data."""
    return vector if axis is None else jnp.expand_dims(vector, _other_axes(rank, axis))


def _other_axes(rank: int, axis: int | None) -> tuple[int, ...]:
    return tuple(other for other in range(rank) if other != axis)


def quantize(x: Array, scale: Array, zero_point: Array, *, rank: int, axis: int | None) -> Array:
    """Returns the int8 level of each element, which for a NaN is the zero point."""
    wide = accumulator(x, scale)
    steps = round_away(divide(x.astype(wide), _along(scale, rank, axis).astype(wide)))
    # The sum is clipped while it is a float, since a large one would wrap around as an integer.
    levels = jnp.where(jnp.isnan(steps), 0, steps) + _along(zero_point, rank, axis).astype(wide)
    return jnp.clip(levels, -128, 127).astype(jnp.int8)


def dequantize(q: Array, scale: Array, zero_point: Array, *, rank: int, axis: int | None) -> Array:
    """Returns the number that each level stands for."""
    wide = accumulator(scale)
    steps = q.astype(wide) - _along(zero_point, rank, axis).astype(wide)
    return steps * _along(scale, rank, axis).astype(wide)


def fake_quantize(
    x: Array,
    state: Array | None,
    *,
    rank: int,
    axis: int | None,
    bits: int,
    mode: str,
    decay: float,
    gradient: str,
) -> Array | tuple[Array, Array]:
    """Returns `x` rounded to its levels, and in the mode "ema" the next state too."""
    top, wide = LARGEST_LEVELS[bits], x.astype(accumulator(x, state))
    held = lax.stop_gradient(wide)
    if mode == "fixed":
        assert state is not None, "the public function requires a scale in this mode"
        scale = state = state.astype(wide.dtype)
        limit = top * scale
    else:
        # The limit is the maximum itself, because `top * (peak / top)` may round to below it.
        limit = abs(held).max(_other_axes(rank, axis), initial=0)
        own = divide(limit, top)
        if state is None:
            state = own
        else:
            is_fresh = state <= 0
            state = jnp.where(is_fresh, own, decay * state.astype(wide.dtype) + (1 - decay) * own)
            limit = jnp.where(is_fresh, limit, top * state)
        scale, limit = jnp.maximum(state, _LEAST_SCALE), jnp.maximum(limit, top * _LEAST_SCALE)
    scale, limit = _along(scale, rank, axis), _along(limit, rank, axis)
    y = scale * jnp.clip(round_away(divide(held, scale)), -top, top)
    y = with_slope(y, wide, SURROGATES[gradient](held, scale, limit)).astype(x.dtype)
    return (y, state) if mode == "ema" else y


def fake_quantize_lsq(x: Array, scale: Array, *, rank: int, axis: int | None, bits: int) -> Array:
    """Returns `x` rounded to its levels, with the derivatives of LSQ (Esser et al., 2020)."""
    top, wide = LARGEST_LEVELS[bits], x.astype(accumulator(x, scale))
    scale = jnp.broadcast_to(_along(scale, rank, axis).astype(wide.dtype), x.shape)
    step = lax.stop_gradient(scale)
    z = divide(lax.stop_gradient(wide), step)
    levels, is_inside = jnp.clip(round_away(z), -top, top), abs(z) <= top
    y = with_slope(step * levels, wide, is_inside.astype(wide.dtype))
    return with_slope(y, scale, jnp.where(is_inside, levels - z, levels)).astype(x.dtype)
