"""A rotary embedding with the tables of the plain code that it replaces.

The tables have as many axes as `x`, and size 1 along those that share them, such as the heads. They
have an entry for each pair, or one for each feature that turns. In the second case nothing says
that a pair's two entries are equal, so a pair `(a, b)` becomes

    (a · cos₁ - b · sin₁, b · cos₂ + a · sin₂).
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator

FEWEST_ELEMENTS = 2**15
"""A smaller array, as in decoding one token, is left to XLA, which fuses it with its neighbours."""


@dataclasses.dataclass(frozen=True)
class Rotation:
    """The static options of a call. `rank` is that of `x`, and `dtype` is the output's."""

    rank: int
    rotary_dim: int
    interleaved: bool
    dtype: np.dtype


def _split(array: Array, spec: Rotation, wide: np.dtype) -> tuple[Array, Array]:
    """Returns what an array or a table holds for the first and the second feature of each pair."""
    array, count = array.astype(wide), spec.rotary_dim // 2
    if array.shape[-1] == count:
        return array, array
    if spec.interleaved:
        pairs = array[..., : 2 * count].reshape(*array.shape[:-1], count, 2)
        return pairs[..., 0], pairs[..., 1]
    return array[..., :count], array[..., count : 2 * count]


def _join(a: Array, b: Array, spec: Rotation) -> Array:
    if spec.interleaved:
        return jnp.stack([a, b], -1).reshape(*a.shape[:-1], spec.rotary_dim)
    return jnp.concatenate([a, b], -1)


def _with_rest(turned: Array, x: Array, dtype: np.dtype) -> Array:
    """Appends the features of `x` that do not turn."""
    return jnp.concatenate([turned.astype(dtype), x[..., turned.shape[-1] :].astype(dtype)], -1)


def forward(x: Array, cos: Array, sin: Array, *, spec: Rotation) -> Array:
    wide = accumulator(x, cos, sin, spec.dtype)
    (a, b), (cos1, cos2), (sin1, sin2) = (_split(array, spec, wide) for array in (x, cos, sin))
    return _with_rest(_join(a * cos1 - b * sin1, b * cos2 + a * sin2, spec), x, spec.dtype)


def table_gradients(x: Array, table: Array, dy: Array, spec: Rotation) -> tuple[Array, Array]:
    """Returns the gradients of the cosines and the sines, which both have the shape of `table`."""
    wide = accumulator(x, table, dy)
    (a, b), (da, db) = _split(x, spec, wide), _split(dy, spec, wide)
    shared = tuple(axis for axis, size in enumerate(table.shape[:-1]) if size == 1)

    def total(first: Array, second: Array) -> Array:
        first, second = first.sum(shared, keepdims=True), second.sum(shared, keepdims=True)
        return _join(first, second, spec) if table.shape[-1] == spec.rotary_dim else first + second

    return total(da * a, db * b), total(-da * b, db * a)


def backward(
    x: Array, cos: Array, sin: Array, dy: Array, *, spec: Rotation
) -> tuple[Array, Array, Array]:
    wide = accumulator(x, cos, sin, dy)
    (da, db), (cos1, cos2), (sin1, sin2) = (_split(array, spec, wide) for array in (dy, cos, sin))
    dx = _with_rest(_join(da * cos1 + db * sin2, db * cos2 - da * sin1, spec), dy, x.dtype)
    # XLA drops the tables' gradients, and with them `x`, unless the tables are learnt.
    return dx, *table_gradients(x, cos, dy, spec)
