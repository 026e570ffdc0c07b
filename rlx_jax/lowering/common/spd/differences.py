"""The scalar functions that are applied to eigenvalues, and their divided differences.

The divided difference `f[a, b]` is `(f(a) - f(b)) / (a - b)`, and `f'(a)` where they are equal.
Those of higher order are defined by the same quotient of the order below. As written that cancels
for close arguments, so order 1 has closed forms, and higher orders a Taylor series there.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

_POWERS = {"identity": 1.0, "sqrt": 0.5, "inv_sqrt": -0.5}
# Arguments are close if they span less than this, relative to their middle, or for `exp` to 1.
_CLOSE = 0.25
_TERMS = {4: 9, 8: 20}  # By the bytes of a float, the terms that then reach its last bit.


@dataclasses.dataclass(frozen=True)
class Scalar:
    """The function `f(max(x, floor))`, where `f` is "log", "exp" or a key of `_POWERS`."""

    name: str
    floor: float | None = None

    def __call__(self, x: Array) -> Array:
        functions = {"log": jnp.log, "exp": jnp.exp, "sqrt": jnp.sqrt, "inv_sqrt": lax.rsqrt}
        return functions.get(self.name, jnp.positive)(self._clamp(x))

    def divided_difference(self, arguments: Sequence[Array]) -> Array:
        """Returns `f[x₀, …, xₙ]` for two or more arrays that broadcast together."""
        x = _sort(arguments)
        table = [self._first(low, high) for low, high in itertools.pairwise(x)]
        for order in range(2, len(x)):
            table = [
                self._higher(x[i : i + order + 1], table[i + 1] - table[i])
                for i in range(len(table) - 1)
            ]
        return table[0]

    def _clamp(self, x: Array) -> Array:
        return x if self.floor is None else jnp.maximum(x, self.floor)

    def _first(self, low: Array, high: Array) -> Array:
        a, b = self._clamp(low), self._clamp(high)
        if self.name == "log":
            ratio = (b - a) / a
            slope = jnp.where(ratio == 0, 1.0, jnp.log1p(ratio) / ratio) / a
            slope = jnp.where(ratio == jnp.inf, (jnp.log(b) - jnp.log(a)) / (b - a), slope)
        elif self.name == "exp":
            slope = jnp.where(a == b, 1.0, jnp.expm1(a - b) / (a - b)) * jnp.exp(b)
        elif self.name == "identity":
            slope = jnp.ones_like(a)
        else:
            slope = 1 / (jnp.sqrt(a) + jnp.sqrt(b))
            slope = slope if self.name == "sqrt" else -slope * lax.rsqrt(a) * lax.rsqrt(b)
        if self.floor is None:
            return slope
        # Only the part of the interval that is above the floor has a slope.
        across = jnp.where(high <= self.floor, 0.0, slope * (b - a) / (high - low))
        return jnp.where(low > self.floor, slope, across)

    def _higher(self, x: Sequence[Array], rise: Array) -> Array:
        """Returns the difference of sorted arguments, given that of the two of the order below."""
        span, middle = x[-1] - x[0], (x[0] + x[-1]) / 2
        unit = jnp.ones_like(middle) if self.name == "exp" else middle
        is_close = span <= _CLOSE * unit
        if self.floor is None:
            return jnp.where(is_close, self._series(x, middle, unit), rise / span)
        # The series does not hold across the floor's corner, and there the span is not 0.
        smooth = jnp.where(
            is_close & (x[0] > self.floor), self._series(x, middle, unit), rise / span
        )
        return jnp.where(x[-1] <= self.floor, 0.0, smooth)

    def _series(self, x: Sequence[Array], middle: Array, unit: Array) -> Array:
        """Differences the Taylor series about `middle`, term by term (McCurdy et al., 1984).

        A power's difference is the sum of all the monomials of the remaining degree.
        """
        order, count = len(x) - 1, _TERMS[middle.dtype.itemsize]
        monomials = [jnp.ones_like(middle), *[jnp.zeros_like(middle)] * count]
        for argument in x:
            offset = (argument - middle) / unit
            for degree in range(1, count + 1):
                monomials[degree] += offset * monomials[degree - 1]
        terms = [self._coefficient(order + i) * sums for i, sums in enumerate(monomials)]
        size = (
            jnp.exp(middle) if self.name == "exp" else middle ** (_POWERS.get(self.name, 0) - order)
        )
        return sum(terms[-2::-1], terms[-1]) * size

    def _coefficient(self, degree: int) -> float:
        """Returns a Taylor coefficient: at 0 for `exp`, and at 1 for the others."""
        if self.name == "log":
            return (-1) ** (degree - 1) / degree
        falling = (
            1 if self.name == "exp" else math.prod(_POWERS[self.name] - i for i in range(degree))
        )
        return falling / math.factorial(degree)


def _sort(arrays: Sequence[Array]) -> list[Array]:
    """Sorts a few arrays against each other, element by element."""
    x = list(arrays)
    for end in range(len(x) - 1, 0, -1):
        for i in range(end):
            x[i], x[i + 1] = jnp.minimum(x[i], x[i + 1]), jnp.maximum(x[i], x[i + 1])
    return x
