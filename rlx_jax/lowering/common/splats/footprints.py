"""A Gaussian on the screen, and what it does to one pixel. Every backend blends with these.

Arguments broadcast, so a backend may pass scalars, rows or columns.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# These three thresholds are gsplat's, so that trained scenes look as they do there.
LEAST_ALPHA = 1 / 255
MOST_ALPHA = 0.99
LEAST_TRANSMITTANCE = 1e-4
CHANNELS = 5
"""The channels are red, green, blue, depth and alpha. Alpha is blended from a value of 1."""


class Footprint(NamedTuple):
    """A Gaussian on the screen, with its centre at `(x, y)`.

    At an offset `(dx, dy)` from the centre, `d² = (p·dx + q·dy)² + (r·dy)²`. Multiplied out into a
    conic, the terms of a long slanted Gaussian would cancel in float32.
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
        """Unpacks an array whose last axis holds the fields."""
        return cls(*jnp.unstack(rows, axis=-1))

    @property
    def values(self) -> tuple[Array, Array, Array, Array, float]:
        """The value that the Gaussian gives each channel."""
        return self.red, self.green, self.blue, self.depth, 1.0

    def only(self, where: Array) -> "Footprint":
        """Returns the footprints, made transparent except at `where`."""
        return self._replace(opacity=jnp.where(where, self.opacity, 0.0))

    def whiten(self, dx: Array, dy: Array) -> tuple[Array, Array]:
        """Returns an offset in standard deviations, as `(u, v)` with `d² = u² + v²`."""
        return self.p * dx + self.q * dy, self.r * dy

    def alpha(self, x: Array, y: Array, exp: Callable[[Array], Array] = jnp.exp) -> Array:
        """Returns the alpha at a point, which is 0 if it would be under `LEAST_ALPHA`."""
        u, v = self.whiten(x - self.x, y - self.y)
        alpha = self.opacity * exp(-0.5 * (u * u + v * v))
        return jnp.where(alpha >= LEAST_ALPHA, jnp.minimum(alpha, MOST_ALPHA), 0.0)

    def reach(self) -> Array:
        """Returns the `d²` past which the Gaussian is skipped."""
        return 2 * jnp.log(jnp.maximum(self.opacity / LEAST_ALPHA, 1.0))

    def extents(self) -> tuple[Array, Array]:
        """Returns half the width and height of the box outside which the Gaussian is skipped."""
        radius = jnp.sqrt(self.reach())
        return radius * jnp.hypot(1.0, self.q / self.r) / abs(self.p), radius / abs(self.r)


FIELDS = len(Footprint._fields)


def weight(alpha: Array, before: Array, after: Array) -> Array:
    """Returns a Gaussian's share of a pixel, given the transmittance on either side of it.

    Transmittance keeps falling after a pixel has stopped, so no flag is needed to keep it stopped.
    """
    return jnp.where(after > LEAST_TRANSMITTANCE, alpha * before, 0.0)


def worth(footprint: Footprint, cotangents: Sequence[Array]) -> Array:
    """Returns the derivative of the loss with respect to a Gaussian's weight in a pixel."""
    pairs = zip(footprint.values[:-1], cotangents[:-1], strict=True)
    return sum((value * cotangent for value, cotangent in pairs), cotangents[-1])


def pull(alpha: Array, weight: Array, own: Array, behind: Array) -> Array:
    """Returns the derivative of the loss with respect to `log(alpha)`.

    `own` is `weight * worth`, and `behind` is the sum of that over the Gaussians behind this one.
    """
    # An alpha that is skipped or clamped has no gradient. Otherwise it scales its share of the
    # pixel, and dims everything behind it by `1 - alpha`.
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
        """Returns what each pixel adds to the sums."""
        dx, dy = x - footprint.x, y - footprint.y
        su, sv = (pull * offset for offset in footprint.whiten(dx, dy))
        colors = (weight * cotangent for cotangent in cotangents[:-1])
        return cls(pull, su, sv, su * dx, su * dy, sv * dy, *colors)

    def gradient(self, of: Footprint) -> Footprint:
        """Returns the gradient of each field of the footprint `of`."""
        # This is the chain rule for `log(alpha) = log(opacity) - (u² + v²) / 2`.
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
