"""The gated delta rule. What a chunk's steps write is the solution of one triangular system."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import Chunked, first_state, last_state
from rlx_jax.lowering.common.recurrences.decays import Decays


def _chunk(state: Array, weights: None, *pieces: Array) -> tuple[Array, Array]:
    value, query, key, gate, beta = (piece.swapaxes(1, 2) for piece in pieces)
    query, decays = query * query.shape[-1] ** -0.5, Decays.of(gate.mT)

    def overlaps(rows: Array) -> Array:
        """Of each row with each earlier key, as much of it as is left."""
        if gate.shape[-1] == 1:
            return rows @ key.mT * decays.between.squeeze(2)
        return (rows.mT[..., None] * key.mT[..., None, :] * decays.between).sum(2)

    since_start, beta = decays.since_start.mT, beta[..., None]
    errors = beta * (value - (key * since_start) @ state)
    system = jnp.tril(beta * overlaps(key), -1)
    written = lax.linalg.triangular_solve(
        system, errors, left_side=True, lower=True, unit_diagonal=True
    )
    y = (query * since_start) @ state + overlaps(query) @ written
    state = state * decays.whole[..., None] + (key.mT * decays.until_end) @ written
    return state, y.swapaxes(1, 2)


def _scan(gate: Array) -> Chunked:
    """With a gate for each channel, a chunk's work is elementwise and grows with its square."""
    return Chunked(_chunk, 64 if gate.shape[-1] == 1 else 16)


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
