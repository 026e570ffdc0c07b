"""Real spherical harmonics up to degree 3, with the order and signs of 3DGS scenes."""

import math
from typing import Any

COEFFICIENT_COUNTS = (1, 4, 9, 16)
"""A scene of degree 0, 1, 2 or 3 has this many coefficients for each colour."""


def _weight(numerator: int, denominator: int) -> float:
    return math.sqrt(numerator / (denominator * math.pi))


CONSTANT = _weight(1, 4)
"""The harmonic of degree 0 has this value in every direction."""


def basis(x: Any, y: Any, z: Any, count: int) -> list[Any]:
    """Returns the first `count` harmonics at a unit vector, given as NumPy or JAX arrays."""
    values: list[Any] = [CONSTANT]
    if count > 1:
        values += [-_weight(3, 4) * y, _weight(3, 4) * z, -_weight(3, 4) * x]
    if count > 4:
        values += [
            _weight(15, 4) * x * y,
            -_weight(15, 4) * y * z,
            _weight(5, 16) * (3 * z * z - 1),
            -_weight(15, 4) * x * z,
            _weight(15, 16) * (x * x - y * y),
        ]
    if count > 9:
        values += [
            -_weight(35, 32) * y * (3 * x * x - y * y),
            _weight(105, 4) * x * y * z,
            -_weight(21, 32) * y * (5 * z * z - 1),
            _weight(7, 16) * z * (5 * z * z - 3),
            -_weight(21, 32) * x * (5 * z * z - 1),
            _weight(105, 16) * z * (x * x - y * y),
            -_weight(35, 32) * x * (x * x - 3 * y * y),
        ]
    return values
