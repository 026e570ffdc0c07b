"""What every quantiser needs: a quotient that is right at ties, and a derivative for a step."""

import jax.numpy as jnp
from jax import Array, lax


def divide(x: Array, divisor: Array | float) -> Array:
    """Returns `x / divisor` by a true division."""
    # XLA multiplies by the reciprocal of a constant or broadcast divisor. That rounds twice, and
    # moves a quotient such as 2.5 off its tie. This select makes the divisor neither.
    return x / jnp.where(jnp.isnan(x), x, divisor)


def round_away(x: Array) -> Array:
    """Rounds to the nearest integer, with ties away from zero."""
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


def with_slope(value: Array, x: Array, slope: Array) -> Array:
    """Returns `value`, with `slope` added to its derivative by `x` wherever both are finite."""
    # A `custom_jvp` would be lost in `rewrite_for_backend`. The selects keep the term at 0, where
    # an infinity would make it NaN, and subtracting it keeps the sign of a zero.
    slope = lax.stop_gradient(jnp.where(jnp.isfinite(slope), slope, 0))
    return value - slope * jnp.where(jnp.isfinite(x), lax.stop_gradient(x) - x, 0)
