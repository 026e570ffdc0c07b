"""A Gaussian on the screen, and what it does to one pixel. Every backend blends with these.

Arguments broadcast, so a backend may pass scalars, rows or columns.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

LEAST_ALPHA = 1 / 255
MOST_ALPHA = 0.99
LEAST_TRANSMITTANCE = 1e-4
CHANNELS = 5
"""Red, green, blue, depth and alpha. Alpha is blended like the others, from a value of 1."""


class Footprint(NamedTuple):
    """At an offset `(dx, dy)` from the centre, `d² = (p·dx + q·dy)² + (r·dy)²`.

    Multiplied out into a conic, the terms of a long slanted Gaussian would cancel in float32.
    """

    x: Array
    y: Array
    p: Array
    q: Array
    r: Array
    opacity: Array
    red: Array
    green: Array
    blue: Array
    depth: Array

    @classmethod
    def of(cls, rows: Array) -> "Footprint":
        """From an array whose last axis holds the fields."""
        return cls(*jnp.unstack(rows, axis=-1))

    @property
    def values(self) -> tuple[Any, ...]:
        """What it gives each channel."""
        return self.red, self.green, self.blue, self.depth, 1.0

    def only(self, where: Array) -> "Footprint":
        """Transparent elsewhere."""
        return self._replace(opacity=jnp.where(where, self.opacity, 0.0))

    def whitened(self, dx: Array, dy: Array) -> tuple[Array, Array]:
        """An offset, in deviations."""
        return self.p * dx + self.q * dy, self.r * dy

    def alpha(self, x: Array, y: Array, exp: Callable[[Array], Array] = jnp.exp) -> Array:
        u, v = self.whitened(x - self.x, y - self.y)
        alpha = self.opacity * exp(-0.5 * (u * u + v * v))
        return jnp.where(alpha >= LEAST_ALPHA, jnp.minimum(alpha, MOST_ALPHA), 0.0)

    def reach(self) -> Array:
        """The `d²` past which it is skipped."""
        return 2 * jnp.log(jnp.maximum(self.opacity / LEAST_ALPHA, 1.0))

    def extents(self) -> tuple[Array, Array]:
        """Half the width and height of the box outside which it is skipped."""
        radius = jnp.sqrt(self.reach())
        return radius * jnp.hypot(1.0, self.q / self.r) / abs(self.p), radius / abs(self.r)


FIELDS = len(Footprint._fields)


def weight(alpha: Array, before: Array, after: Array) -> Array:
    """A Gaussian's share of a pixel, given the transmittance on either side of it.

    Transmittance keeps falling after a pixel has stopped, so no flag is needed to keep it stopped.
    """
    return jnp.where(after > LEAST_TRANSMITTANCE, alpha * before, 0.0)


def worth(footprint: Footprint, cotangents: Sequence[Array]) -> Array:
    """The derivative of the loss with respect to a Gaussian's weight in a pixel."""
    pairs = zip(footprint.values[:-1], cotangents[:-1], strict=True)
    return sum((value * cotangent for value, cotangent in pairs), cotangents[-1])


def pull(alpha: Array, weight: Array, own: Array, behind: Array) -> Array:
    """The derivative of the loss with respect to `log(alpha)`.

    `own` is `weight * worth`, and `behind` is the sum of that over the Gaussians behind this one.
    """
    is_free = (weight > 0) & (alpha < MOST_ALPHA)
    return jnp.where(is_free, own - behind * alpha / (1 - alpha), 0.0)


class Moments(NamedTuple):
    """Sums over pixels, from which a footprint's gradient follows. `s` is the pull."""

    s: Array
    su: Array
    sv: Array
    su_dx: Array
    su_dy: Array
    sv_dy: Array
    red: Array
    green: Array
    blue: Array
    depth: Array

    @classmethod
    def terms(
        cls,
        footprint: Footprint,
        x: Array,
        y: Array,
        pull: Array,
        weight: Array,
        cotangents: Sequence[Array],
    ) -> "Moments":
        """What each pixel adds."""
        dx, dy = x - footprint.x, y - footprint.y
        su, sv = (pull * offset for offset in footprint.whitened(dx, dy))
        colors = (weight * cotangent for cotangent in cotangents[:-1])
        return cls(pull, su, sv, su * dx, su * dy, sv * dy, *colors)

    def gradient(self, of: Footprint) -> Footprint:
        return Footprint(
            of.p * self.su,
            of.q * self.su + of.r * self.sv,
            -self.su_dx,
            -self.su_dy,
            -self.sv_dy,
            self.s / jnp.maximum(of.opacity, LEAST_ALPHA),
            self.red,
            self.green,
            self.blue,
            self.depth,
        )
