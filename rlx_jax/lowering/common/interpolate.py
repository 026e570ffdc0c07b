"""Nearest-neighbour resizing of `[..., depth, height, width, channels]` to any size.

Along each axis, output `i` reads input `floor(i · old / new)`, as in PyTorch.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator

_FEW_READERS = 8
Size = tuple[int, ...]


def _take(x: Array, places: np.ndarray, axis: int) -> Array:
    return jnp.take(x, places.astype(np.int32), axis, mode="clip")


def forward(x: Array, *, old: Size, new: Size) -> Array:
    # The innermost axis goes first, as its gather has the shortest runs and so should be smallest.
    for axis, before, after in zip((-2, -3, -4), old[::-1], new[::-1], strict=True):
        if after % before == 0:
            x = jnp.repeat(x, after // before, axis)
        else:
            x = _take(x, np.arange(after) * before // after, axis)
    return x


def _sum_readers(dy: Array, before: int, after: int, axis: int) -> Array:
    """Gives each input the sum over the run of outputs that read it."""
    edges = -(-np.arange(before + 1) * after // before)
    counts = np.diff(edges)
    if counts.max() > _FEW_READERS:
        sums = jnp.zeros((*dy.shape[:axis], before, *dy.shape[axis + 1 :]), dy.dtype)
        places = (np.arange(after) * before // after).astype(np.int32)
        return sums.at[(slice(None),) * axis + (places,)].add(dy, indices_are_sorted=True)

    # XLA:CPU is much quicker at adding a few slices than at a scatter or a short reduction.
    def nth(n: int) -> Array:
        if after % before == 0:
            return lax.slice_in_dim(dy, n, None, after // before, axis)
        has_one = (counts > n).reshape(-1, *[1] * (dy.ndim - axis - 1))
        return jnp.where(has_one, _take(dy, edges[:-1] + n, axis), 0)

    return functools.reduce(operator.add, map(nth, range(counts.max())))


def backward(dy: Array, *, old: Size, new: Size) -> Array:
    dx = dy if jnp.iscomplexobj(dy) else dy.astype(accumulator(dy))
    for axis, before, after in zip(range(dy.ndim - 4, dy.ndim - 1), old, new, strict=True):
        dx = _sum_readers(dx, before, after, axis)
    return dx.astype(dy.dtype)
