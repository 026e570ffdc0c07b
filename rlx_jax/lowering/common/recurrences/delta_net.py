"""The gated delta rule. What a chunk's steps write is the solution of one triangular system."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import (
    Chunked,
    first_state,
    last_state,
    of_columns,
    of_rows,
)
from rlx_jax.lowering.common.recurrences.decays import Decays


def _chunk(state: Array, weights: None, *pieces: Array) -> tuple[Array, Array]:
    value, query, key, gate, beta = (piece.swapaxes(1, 2) for piece in pieces)
    decays, beta = Decays.of(gate.mT), beta[..., None]
    since_start = decays.since_start.mT
    # Queries and keys meet the same two matrices, so they go through each product together.
    rows = jnp.concatenate([query * query.shape[-1] ** -0.5, key * beta], -2)
    if gate.shape[-1] == 1:
        reads, system = (p * decays.between.squeeze(2) for p in _halves(of_rows(rows, key)))
        recalled, predicted = (part * since_start for part in _halves(rows @ state))
    else:
        keys_left = key.mT[..., None, :] * decays.between
        reads, system = ((part.mT[..., None] * keys_left).sum(2) for part in _halves(rows))
        recalled, predicted = (part * since_start @ state for part in _halves(rows))
    written = _solved(jnp.tril(system, -1), beta * value - predicted)
    state = state * decays.whole[..., None] + of_columns(key * decays.until_end.mT, written)
    return state, (recalled + reads @ written).swapaxes(1, 2)


def _solved(lower: Array, right: Array) -> Array:
    """The `x` with `x + lower @ x = right`, where `lower` is strictly lower triangular.

    It is all products. On a CPU, `triangular_solve` starts LAPACK's threads, which then spin
    beside XLA's and halve the speed of the whole scan.
    """
    inverse = _inverse(lax.stop_gradient(lower))
    return lax.custom_linear_solve(
        lambda x: x + lower @ x,
        right,
        lambda _, right: inverse @ right,
        lambda _, right: of_columns(inverse, right),
    )


def _inverse(lower: Array) -> Array:
    """Of `1 + lower`. Each round joins the inverses of diagonal blocks in pairs."""
    steps = lower.shape[-1]
    rows, columns = np.indices((steps, steps))
    product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)

    def corners(size: int) -> Array:
        return jnp.where((rows ^ columns) // size == 1, lower, 0)

    inverse = jnp.eye(steps, dtype=lower.dtype) - corners(1)
    for level in range(1, (steps - 1).bit_length()):
        inverse -= product(product(inverse, corners(2**level)), inverse)
    return inverse


def _halves(rows: Array) -> list[Array]:
    return jnp.split(rows, 2, -2)


def _scan(gate: Array) -> Chunked:
    """With a gate for each channel, a chunk's work is elementwise and grows with its square."""
    return Chunked(_chunk, 32 if gate.shape[-1] == 1 else 16)


def forward(
    query: Array, key: Array, value: Array, gate: Array, beta: Array, given: Any
) -> tuple[Any, Any]:
    wide = accumulator(query, key, value, gate, beta, given)
    state = first_state(given, (key.shape[0], *key.shape[2:], value.shape[-1]), wide)
    y, state, firsts = _scan(gate).forward(state, None, value, query, key, gate, beta)
    return (y.astype(query.dtype), last_state(state, given)), (firsts,)


def backward(*inputs: Any) -> tuple[Any, ...]:
    query, key, value, gate, beta, _, (firsts,), dy, dstate = inputs
    dstate, _, parts = _scan(gate).backward(firsts, dy, dstate, None, value, query, key, gate, beta)
    return *parts[1:3], parts[0], *parts[3:], dstate
