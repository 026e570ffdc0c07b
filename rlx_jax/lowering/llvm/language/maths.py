"""Transcendental functions of float32 scalars and vectors, good to a few units in the last place.

Each reduces its argument to a short interval, and evaluates a polynomial there. Like XLA's, they
take subnormal numbers for zero.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from rlx_jax.lowering.llvm.language.builder import machine
from rlx_jax.lowering.llvm.language.values import (
    FLOAT,
    INT32,
    Value,
    as_value,
    call,
    constant,
    fma,
    intrinsic,
    maximum,
    minimum,
    where,
)

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**12) / 2**12  # So short that its product with an exponent is exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits of a float32.


def _polynomial(
    f: Callable[[float], float], low: float, high: float, degree: int
) -> Callable[..., Value]:
    """Returns a function that generates a polynomial approximation of `f` on an interval.

    The polynomial meets `f` at the Chebyshev points, which nearly minimises its largest error.
    """

    @functools.cache
    def coefficients() -> list[float]:
        series = Chebyshev.interpolate(np.vectorize(f), degree, (low, high))
        return series.convert(kind=Polynomial).coef.tolist()

    def evaluate(x: Value, factor: float = 1.0) -> Value:
        *lower, top = (factor * c for c in coefficients())
        return functools.reduce(lambda total, c: fma(total, x, c), lower[::-1], as_value(top))

    return evaluate


def _of_square(f: Callable[[float], float]) -> Callable[[float], float]:
    """Returns the `g` with `f(x) = x · g(x²)`, for an odd function `f`."""
    return lambda square: f(math.sqrt(square)) / math.sqrt(square)


_exp_slope = _polynomial(lambda r: math.expm1(r) / r, -_LN2 / 2, _LN2 / 2, 5)
_small_atanh = _polynomial(_of_square(math.atanh), 0, 0.03, 3)
_small_tanh = _polynomial(_of_square(math.tanh), 0, 0.55**2, 5)
_small_erf = _polynomial(_of_square(math.erf), 0, 1, 6)
# With t = 2 / (2 + x), this is erfc(x) · exp(x²) / t, for x up to where erfc underflows.
_erfc_factor = _polynomial(
    lambda t: math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t, 1 / 6, 1, 9
)


def exp(x: Value) -> Value:
    """Computes `exp(x)`, which is exactly 1 at 0, and exactly 0 below about -87."""
    has_scaling = machine().has_avx512 and x.lanes == 16
    # Past these bounds the result is inf or 0 anyway. In this order, the clamps keep a NaN.
    x = minimum(89.0, maximum(-104.0 if has_scaling else -126 * _LN2, x))
    # Write x = whole · ln 2 + rest. Taking ln 2 in two parts keeps `rest` accurate (Cody and
    # Waite).
    shifted = fma(x, 1 / _LN2, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = fma(whole, _LN2_HIGH - _LN2, fma(whole, -_LN2_HIGH, x))
    if has_scaling:
        # AVX-512 scales by a power of two in one instruction. The options ask for all lanes, and
        # for the current rounding mode.
        series, options = (
            fma(_exp_slope(rest), rest, 1.0),
            (constant(-1, "i16"), constant(4, INT32)),
        )
        return call(
            "llvm.x86.avx512.mask.scalef.ps.512", FLOAT, 16, series, whole, series, *options
        )
    # The bits are those of half the power of two, so that 2¹²⁸ fits and 2⁻¹²⁶ becomes 0.
    half_power = ((shifted.cast("bitcast", INT32) + 126) << 23).cast("bitcast", FLOAT)
    return fma(_exp_slope(rest, 2.0), rest, 2.0) * half_power


def expm1(x: Value) -> Value:
    """Computes `exp(x) - 1`, without the cancellation near 0."""
    return where(abs(x) < _LN2 / 2, x * _exp_slope(x), exp(x) - 1)


def log(x: Value) -> Value:
    """Computes `log(x)`."""
    # With x = m · 2ⁿ and m between √½ and √2, log m = 2 atanh((m - 1) / (m + 1)). The offset makes
    # the exponent's bits carry at √2 and not at 2.
    lowest = int(np.float32(math.sqrt(0.5)).view(np.int32))
    bits = x.cast("bitcast", INT32) + ((127 << 23) - lowest)
    power = ((bits >> 23) - 127).cast("sitofp", FLOAT)
    mantissa = ((bits & (2**23 - 1)) + lowest).cast("bitcast", FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = fma(power, _LN2, ratio * _small_atanh(ratio * ratio, 2.0))
    special = where(x.equals(0.0), -math.inf, where(x > 0.0, math.inf, math.nan))
    return where((x > 0.0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    """Computes `log(1 + x)`, accurately for small `x` too."""
    # The quotient `x / (total - 1)` undoes the rounding of this sum.
    total = x + 1
    return where(total.equals(1.0) | x.equals(math.inf), x, log(total) * (x / (total - 1)))


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    large = intrinsic("copysign", 1 - 2 / (exp(2 * abs(x)) + 1), x)
    # Near 0 that difference cancels, so a polynomial takes over.
    return where(abs(x) < 0.55, x * _small_tanh(x * x), large)


def soft_cap(x: Value, cap: float | None) -> tuple[Value, Value | None]:
    """Returns `cap · tanh(x / cap)` and its derivative. Without a cap, it returns `x` and None."""
    if not cap:
        return x, None
    bent = tanh(x * (1 / cap))
    return bent * cap, 1 - bent * bent


def _positive_erfc(x: Value) -> Value:
    t = 2 / (2 + x)
    return exp(-x * x) * t * _erfc_factor(t)


def erfc(x: Value) -> Value:
    tail = _positive_erfc(abs(x))
    return where(x < 0.0, 2 - tail, tail)


def erf(x: Value) -> Value:
    large = intrinsic("copysign", 1 - _positive_erfc(abs(x)), x)
    return where(abs(x) < 1.0, x * _small_erf(x * x), large)
