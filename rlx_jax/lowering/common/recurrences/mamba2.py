"""Mamba-2's recurrence (Dao and Gu, 2024).

Within a chunk it is causal attention with a decay in place of the softmax, and so all matmuls.
"""

from jax import Array

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import (
    Chunked,
    first_state,
    last_state,
    matmul_nt,
    matmul_tn,
)
from rlx_jax.lowering.common.recurrences.decays import Decays


def _chunk(state: Array, a: Array, *pieces: Array) -> tuple[Array, Array]:
    """Returns the state after a chunk, and the chunk's outputs."""
    x, dt, b, c = (piece.swapaxes(1, 2) for piece in pieces)
    decays, drive = Decays.of(dt * a[:, None]), x * dt[..., None]
    # `c` acts as the queries, `b` as the keys, and `x · dt` as the values.
    y = (matmul_nt(c, b) * decays.between) @ drive
    # Earlier chunks contribute only through the state.
    y += matmul_nt(c, state) * decays.since_start[..., None]
    state *= decays.whole[..., None, None]
    state += matmul_tn(drive * decays.until_end[..., None], b)
    return state, y.swapaxes(1, 2)


_SCAN = Chunked(_chunk, 64)


def forward(
    x: Array, dt: Array, a: Array, b: Array, c: Array, given: Array | None
) -> tuple[tuple[Array, Array], tuple[Array]]:
    wide = accumulator(x, dt, a, b, c, given)
    state = first_state(given, (x.shape[0], *x.shape[2:], b.shape[-1]), wide)
    y, state, firsts = _SCAN.forward(state, a.astype(wide), x, dt, b, c)
    return (y, last_state(state, given)), (firsts,)


def backward(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    given: Array | None,
    saved: tuple[Array],
    dy: Array,
    dstate: Array,
) -> tuple[Array, ...]:
    (firsts,) = saved
    dstate, da, parts = _SCAN.backward(firsts, dy, dstate, a.astype(firsts.dtype), x, dt, b, c)
    return *parts[:2], da, *parts[2:], dstate
