"""Floating-point formats of at most 8 bits, and rounding to them."""

import dataclasses
import functools
import re

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

# Codes are stored in the first of these that holds them. XLA cannot compute with the 6-bit dtypes
# on a CPU. The last holds every format.
_STORAGE = (
    *(jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e5m2),
    *(jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz, jnp.float8_e3m4, jnp.bfloat16),
)
# These formats give some bit patterns to NaN or infinity, so their names do not fix their ranges.
FLOAT8 = {
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
    "e4m3fnuz": jnp.float8_e4m3fnuz,
    "e5m2fnuz": jnp.float8_e5m2fnuz,
}


def power_below(magnitude: Array) -> Array:
    """Returns the largest power of two that is at most `magnitude`, or 0 for a subnormal."""
    # This clears the mantissa. `exp2(floor(log2(x)))` would be off next to a power of two.
    fraction = jnp.finfo(magnitude.dtype).nmant
    bits = lax.bitcast_convert_type(magnitude, f"int{8 * magnitude.dtype.itemsize}")
    return lax.bitcast_convert_type(bits & -(1 << fraction), magnitude.dtype)


@dataclasses.dataclass(frozen=True)
class Minifloat:
    """The finite values of a signed format with subnormals."""

    mantissa_bits: int
    smallest_normal: float
    largest: float

    @classmethod
    def of(cls, dtype: DTypeLike) -> "Minifloat":
        """Returns the values of a floating-point dtype."""
        info = jnp.finfo(dtype)
        return cls(info.nmant, float(info.smallest_normal), float(info.max))

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return self.smallest_normal / 2**self.mantissa_bits

    @property
    def dtype(self) -> np.dtype:
        """The narrowest dtype that XLA can compute with and that holds every value."""
        return np.dtype(next(filter(self.fits, _STORAGE)))

    def fits(self, dtype: DTypeLike) -> bool:
        """Returns whether a floating-point dtype holds every value exactly."""
        other = Minifloat.of(dtype)
        has_range = other.smallest <= self.smallest and self.largest <= other.largest
        return has_range and self.mantissa_bits <= other.mantissa_bits

    def round(self, x: Array) -> Array:
        """Returns the nearest values, in the float32 or float64 of `x`.

        Ties go to the even code, overflow saturates, and NaN becomes 0.
        """
        x = jnp.clip(jnp.where(jnp.isnan(x), 0, x), -self.largest, self.largest)
        power = jnp.maximum(power_below(abs(x)), self.smallest_normal)
        step = power * 2.0**-self.mantissa_bits
        counts = x / step
        rounded = lax.round(counts, lax.RoundingMethod.TO_NEAREST_EVEN)
        if not self.mantissa_bits:
            # The code's last bit is then the exponent's. It is 1 for the smallest normal value.
            is_even = jnp.frexp(power / self.smallest_normal)[1] % 2 == 0
            rounded = jnp.where(is_even & (abs(counts) == 1.5), jnp.sign(x), rounded)
        return rounded * step


@functools.lru_cache(maxsize=64)
def named(name: str) -> Minifloat:
    """Returns the format of this name, or raises a `KeyError` if there is none."""
    if name in FLOAT8:
        return Minifloat.of(FLOAT8[name])
    match = re.fullmatch("e([1-7])m([0-6])", name)
    if not match or int(match[1]) + int(match[2]) > 7:
        raise KeyError(name)
    exponent_bits, mantissa_bits = map(int, match.groups())
    bias = 2 ** (exponent_bits - 1) - 1
    largest = (2 - 2.0**-mantissa_bits) * 2.0 ** (2**exponent_bits - 1 - bias)
    return Minifloat(mantissa_bits, 2.0 ** (1 - bias), largest)
