"""Rotary position embedding (Su et al., 2021).

It rotates `[..., heads, size]` by `[..., pairs]` cosines and sines. Features past the last pair are
left as they are.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator


def _pairs(x: Array, count: int, interleaved: bool) -> tuple[Array, Array]:
    """Returns the first and the second feature of each of `count` pairs."""
    if interleaved:
        pairs = x[..., : 2 * count].reshape(*x.shape[:-1], count, 2)
        return pairs[..., 0], pairs[..., 1]
    return x[..., :count], x[..., count : 2 * count]


def forward(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    count, wide = cos.shape[-1], accumulator(x, cos)
    a, b = (half.astype(wide) for half in _pairs(x, count, interleaved))
    cos, sin = cos[..., None, :], sin[..., None, :]
    turned = [(a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)]
    if interleaved:
        turned = [jnp.stack(turned, -1).reshape(*x.shape[:-1], 2 * count)]
    return jnp.concatenate([*turned, x[..., 2 * count :]], -1)


def backward_with(
    rotate: Callable[..., Array], x: Array, cos: Array, sin: Array, dy: Array, *, interleaved: bool
) -> tuple[Array, Array, Array]:
    """Returns the gradients of `x` and the tables. `rotate` is a backend's forward."""
    wide = accumulator(x, cos)
    (a, b), (da, db) = (_pairs(v.astype(wide), cos.shape[-1], interleaved) for v in (x, dy))
    # The transpose of a rotation is the rotation by the opposite angle.
    dx = rotate(dy, cos, -sin, interleaved=interleaved)
    # XLA drops the tables' gradients, and with them `x`, unless the frequencies are learnt.
    return dx, (da * a + db * b).sum(-2), (db * a - da * b).sum(-2)


backward = functools.partial(backward_with, forward)
