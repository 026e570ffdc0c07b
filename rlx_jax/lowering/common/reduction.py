"""Reductions over any axes, for XLA and for backends that only reduce rows."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator, pad_last
from rlx_jax.lowering.common.rows import FoldingRows

OPS = ("sum", "mean", "max", "min", "prod")
_NEUTRAL = {"sum": 0.0, "max": -math.inf, "min": math.inf, "prod": 1.0}


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Returns the axes as distinct, non-negative numbers in ascending order."""
    return tuple(sorted({axis % rank for axis in axes}))


def by_rows(
    reduce_rows: Callable[[Array], Array],
    x: Array,
    axes: Iterable[int],
    *,
    at_once: bool = False,
) -> Array:
    """Reduces `axes` with a function that only reduces the last one.

    The highest goes first, so that the others keep their places. `at_once` merges them into one
    row instead, as a maximum needs if its gradient is to be shared equally among ties.
    """
    axes, result = normalize_axes(axes, x.ndim), x
    for group in [axes] if at_once and axes else [(axis,) for axis in reversed(axes)]:
        result = reduce_rows(as_rows(result, group))
    return result


def as_rows(x: Array, axes: Sequence[int]) -> Array:
    """Moves `axes` to the end, and merges them into one."""
    kept = x.ndim - len(axes)
    moved = jnp.moveaxis(x, axes, range(kept, x.ndim))
    return moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))


def kept_shape(x: Array, axes: Sequence[int]) -> list[int]:
    """Returns the shape of a reduction over `axes` with `keepdims`."""
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def forward(x: Array, *, op: str, axes: tuple[int, ...], rank: int) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return getattr(jnp, op)(x, axes)
    return getattr(jnp, op)(x.astype(accumulator(x)), axes).astype(x.dtype)


def _product(values: Array) -> Array:
    """Multiplies along the last axis, by halving it if its width is a power of two."""
    # Triton and Mosaic TPU have no reduction by multiplication, and get only such widths.
    if values.shape[-1].bit_count() > 1:
        return values.prod(-1)[:, None]
    while values.shape[-1] > 1:
        values = jnp.multiply(*jnp.split(values, 2, -1))
    return values


def _fold(
    op: str, length: int, state: Sequence[Array], index: Array, x: Array
) -> tuple[Array, ...]:
    """Adds one piece of some rows to their state. Elements past `length` count as neutral."""
    x = jnp.where(index < length, x, _NEUTRAL[op])
    if op == "sum":
        return (state[0] + x.sum(-1)[:, None],)
    if op == "prod":
        return (state[0] * _product(x),)
    # A GPU's maximum skips a NaN, so those are summed apart.
    best = getattr(jnp, f"{op}imum")(state[0], getattr(x, op)(-1)[:, None])
    return best, state[1] + jnp.where(x == x, 0.0, x).sum(-1)[:, None]


def _reduce_rows(rows: FoldingRows, op: str, x: Array) -> Array:
    length, start = x.shape[-1], [_NEUTRAL[op]] + [0.0] * (op in ("max", "min"))
    if op == "prod":
        x = _pad_for_halving(x)
    state = rows.fold(functools.partial(_fold, op, length), start, [x], [], accumulator(x))
    return state[0] if len(state) == 1 else jnp.where(jnp.isnan(state[1]), jnp.nan, state[0])


def _pad_for_halving(x: Array) -> Array:
    """Pads a short row to a power of two. Every backend cuts a longer one into such pieces."""
    return pad_last(x, 2 ** (x.shape[-1] - 1).bit_length()) if x.shape[-1] < 2048 else x


def slower_reason(*_: object, **attrs: object) -> str:
    """Returns why XLA is preferred to every native reduction."""
    return "XLA reduces any axis in one read, with no transpose, and fuses what feeds it"


def forward_with(
    rows: FoldingRows, x: Array, *, op: str, axes: tuple[int, ...], rank: int
) -> Array:
    result = by_rows(functools.partial(_reduce_rows, rows, "sum" if op == "mean" else op), x, axes)
    return (result / (x.size // result.size) if op == "mean" else result).astype(x.dtype)


def backward_with(
    rows: FoldingRows, x: Array, dy: Array, *, op: str, axes: tuple[int, ...], **_: object
) -> Array:
    """Returns the gradient of `x`. It saves nothing, and reduces `x` again where it must."""
    matrix, wide = as_rows(x, axes), accumulator(x)
    length, dy = matrix.shape[-1], dy.astype(wide)

    def count_equal(state: Sequence[Array], index: Array, x: Array, wanted: Array) -> tuple[Array]:
        return (state[0] + jnp.where((index < length) & (x == wanted), 1.0, 0.0).sum(-1)[:, None],)

    def fold_nonzero(state: Sequence[Array], index: Array, x: Array) -> tuple[Array, ...]:
        return _fold("prod", length, state, index, jnp.where(x == 0, 1.0, x))

    if op == "prod":
        # An element's gradient is the product of the others. Dividing the whole product by the
        # element would fail at a zero, so the zeros are counted apart.
        (zeros,) = rows.fold(count_equal, [0.0], [matrix], [jnp.zeros_like(dy)], wide)
        (rest,) = rows.fold(fold_nonzero, [1.0], [_pad_for_halving(matrix)], [], wide)
        columns = [jnp.where(zeros == count, dy * rest, 0.0) for count in (0, 1)]
    elif op in ("max", "min"):
        # Ties share the gradient equally, as in JAX.
        best = _reduce_rows(rows, op, matrix)
        columns = [best, dy / rows.fold(count_equal, [0.0], [matrix], [best], wide)[0]]
    else:
        columns = [dy / length if op == "mean" else dy]

    def gradient(index: Array, x: Array, first: Array, second: Any = None) -> list[Array]:
        if op == "prod":  # The others' product, if there is no zero and if this is the only one.
            return [jnp.where(x == 0, second, first / x)]
        if op in ("max", "min"):
            return [jnp.where(x == first, 1.0, 0.0) * second]
        return [jnp.broadcast_to(first, x.shape)]

    (dx,) = rows.map(gradient, [matrix], columns, [x.dtype], wide)
    dx = dx.reshape(*dy.shape, *(x.shape[axis] for axis in axes))
    return jnp.moveaxis(dx, range(dy.ndim, x.ndim), axes)
