"""A learnt activation for each channel, as a sum of Gaussian bumps on a grid (Li, 2024).

Both passes take the bumps one after another, and so never hold `[..., channels, bumps]`.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator

_UNROLLED = 16  # XLA makes one loop over the elements of this many bumps.
FAR = 2.0**40
"""Places beyond this are moved to it. Every bump is 0 there, and `inf · 0` would be NaN."""


@dataclasses.dataclass(frozen=True)
class Grid:
    """The centres of the bumps, whose spacing is also their width."""

    first: float
    spacing: float

    def locate(self, x: Array) -> Array:
        """Returns `x` in units of the spacing, counted from the first centre."""
        return jnp.clip((x - self.first) / self.spacing, -FAR, FAR)


def _bumps(x: Array, coefficients: Array, grid: Grid) -> tuple[Array, tuple[Array, Array]]:
    wide = accumulator(x, coefficients)
    centres = jnp.arange(coefficients.shape[1], dtype=wide)
    return grid.locate(x.astype(wide)), (centres, coefficients.T.astype(wide))


def forward(x: Array, coefficients: Array, *, grid: Grid) -> Array:
    place, bumps = _bumps(x, coefficients, grid)

    def add(y: Array, bump: tuple[Array, Array]) -> tuple[Array, None]:
        return y + bump[1] * jnp.exp(-jnp.square(place - bump[0])), None

    return lax.scan(add, jnp.zeros_like(place), bumps, unroll=_UNROLLED)[0].astype(x.dtype)


def backward(x: Array, coefficients: Array, dy: Array, *, grid: Grid) -> tuple[Array, Array]:
    place, bumps = _bumps(x, coefficients, grid)

    def add(dplace: Array, bump: tuple[Array, Array]) -> tuple[Array, Array]:
        offset = place - bump[0]
        weighted = dy.astype(place.dtype) * jnp.exp(-jnp.square(offset))
        return dplace + bump[1] * offset * weighted, weighted.sum(range(x.ndim - 1))

    # Unrolled, XLA would keep an array for each bump until all the sums were taken.
    dplace, dcoefficients = lax.scan(add, jnp.zeros_like(place), bumps)
    return dplace * (-2 / grid.spacing), dcoefficients.T
