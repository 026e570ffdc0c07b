"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), a chunk at a time.

Each step writes the difference between its value and what the state predicts for its key. That
depends on the chunk's earlier writes, so together they solve one triangular system.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import (
    first_state,
    last_state,
    matmul_nt,
    matmul_tn,
)
from rlx_jax.lowering.common.recurrences.decays import Decays
from rlx_jax.lowering.common.recurrences.linear_attention import InChunks, Scan, Steps


def _chunk(
    state: Array, value: Array, query: Array, key: Array, gate: Array, beta: Array
) -> tuple[Array, Array]:
    """Returns the state after a chunk, and the chunk's outputs."""
    query, key = (jnp.broadcast_to(a, (*beta.shape, a.shape[-1])) for a in (query, key))
    decays, beta = Decays.of(gate.mT), beta[..., None]
    since_start = decays.since_start.mT
    # Queries and keys meet the same two matrices, so they go through each matmul together.
    rows = jnp.concatenate([query * query.shape[-1] ** -0.5, key * beta], -2)
    # `reads` and `system` pair the queries and the keys with the chunk's own keys. `recalled` and
    # `predicted` are what they find in the state that the chunk started with.
    if gate.shape[-1] == 1:
        reads, system = (p * decays.between.squeeze(2) for p in _halves(matmul_nt(rows, key)))
        recalled, predicted = (part * since_start for part in _halves(rows @ state))
    else:
        # A decay for each channel does not factor out of the dot products, so this is no matmul.
        keys_left = key.mT[..., None, :] * decays.between
        reads, system = ((part.mT[..., None] * keys_left).sum(2) for part in _halves(rows))
        recalled, predicted = (part * since_start @ state for part in _halves(rows))
    written = _solve(jnp.tril(system, -1), beta * value - predicted)
    state = state * decays.whole[..., None] + matmul_tn(key * decays.until_end.mT, written)
    return state, recalled + reads @ written


def _solve(lower: Array, right: Array) -> Array:
    """Returns the `x` with `x + lower @ x = right`, where `lower` is strictly lower triangular.

    It uses only matmuls. On a CPU, `triangular_solve` starts LAPACK's threads, which then spin
    beside XLA's and halve the speed of the whole scan.
    """
    # `custom_linear_solve` differentiates the equation, so no gradient passes through the inverse.
    inverse = _inverse(lax.stop_gradient(lower))
    return lax.custom_linear_solve(
        lambda x: x + lower @ x,
        right,
        lambda _, right: inverse @ right,
        lambda _, right: matmul_tn(inverse, right),
    )


def _inverse(lower: Array) -> Array:
    """Returns the inverse of `I + lower`. Each round joins diagonal blocks in pairs."""
    steps = lower.shape[-1]
    rows, columns = np.indices((steps, steps))
    matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)

    def corners(size: int) -> Array:
        """Keeps the entries that link two neighbouring diagonal blocks of `size` into a pair."""
        return jnp.where((rows ^ columns) // size == 1, lower, 0)

    # If D inverts the diagonal blocks and C holds the corners, `D - D C D` inverts the pairs.
    inverse = jnp.eye(steps, dtype=lower.dtype) - corners(1)
    for level in range(1, (steps - 1).bit_length()):
        inverse -= matmul(matmul(inverse, corners(2**level)), inverse)
    return inverse


def _halves(rows: Array) -> list[Array]:
    return jnp.split(rows, 2, -2)


def _start(steps: Steps, given: Array | None) -> Array:
    (batch, _, heads, size), wide = steps.value.shape, accumulator(*steps[:5], given)
    return first_state(given, (batch, heads, steps.key.shape[-1], size), wide)


def forward_with(scan: Scan, *operands: Any) -> tuple[tuple[Array, Array], tuple[Array]]:
    """Runs the scan. The operands are the `Steps`, and then the first state."""
    steps, given = Steps(*operands[:-1]).without_unused_gates(), operands[-1]
    y, state, firsts = scan.forward(_start(steps, given), steps)
    return (y.astype(steps.query.dtype), last_state(state, given)), (firsts,)


def backward_with(scan: Scan, *inputs: Any) -> tuple[Array | None, ...]:
    *sequences, given, (firsts,), dy, dlast = inputs
    steps = Steps(*sequences).without_unused_gates()
    dstate, gradients = scan.backward(_start(steps, given), steps, firsts, dy, dlast)
    return *gradients, dstate


_SCAN = InChunks(_chunk, is_delta=True)
forward = functools.partial(forward_with, _SCAN)
backward = functools.partial(backward_with, _SCAN)
