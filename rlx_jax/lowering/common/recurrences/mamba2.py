"""Mamba-2's recurrence (Dao and Gu, 2024).

It is linear attention with `c` as the queries, `b` as the keys and `x` as the values. Within a
chunk that is causal attention with a decay in place of the softmax, and so all matmuls.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import first_state, last_state, matmul_nt, matmul_tn
from rlx_jax.lowering.common.recurrences.decays import Decays
from rlx_jax.lowering.common.recurrences.linear_attention import InChunks, Scan, Steps


def _chunk(
    state: Array, x: Array, c: Array, b: Array, gate: Array, dt: Array
) -> tuple[Array, Array]:
    """Returns the state after a chunk, and the chunk's outputs."""
    decays, drive = Decays.of(gate[..., 0]), x * dt[..., None]
    y = (matmul_nt(c, b) * decays.between) @ drive
    # Earlier chunks contribute only through the state.
    y += c @ state * decays.since_start[..., None]
    state *= decays.whole[..., None, None]
    return state + matmul_tn(b, drive * decays.until_end[..., None]), y


def _as_attention(
    x: Array, dt: Array, a: Array, b: Array, c: Array, given: Array | None, restarts: Array | None
) -> tuple[Array, Steps]:
    """Returns the first state and the steps. Mamba-2's state is the transpose of attention's."""
    wide = accumulator(x, dt, a, b, c, given)
    state = first_state(given, (x.shape[0], *x.shape[2:], b.shape[-1]), wide)
    dt = dt.astype(wide)
    steps = Steps(x, c, b, (dt * a.astype(wide))[..., None], dt, restarts)
    return state.mT, steps.without_unused_gates()


def forward_with(scan: Scan, *operands: Any) -> tuple[tuple[Array, Array], tuple[Array]]:
    y, state, firsts = scan.forward(*_as_attention(*operands))
    return (y, last_state(state.mT, operands[5])), (firsts,)


def backward_with(scan: Scan, *inputs: Any) -> tuple[Array | None, ...]:
    *operands, (firsts,), dy, dlast = inputs
    state, steps = _as_attention(*operands)
    dstate, (dx, dc, db, dgate, dbeta, _) = scan.backward(state, steps, firsts, dy, dlast.mT)
    # The gate is `dt · a`, and beta is `dt`.
    ddt = dbeta + dgate[..., 0] * operands[2].astype(dgate.dtype)
    return dx, ddt, (dgate[..., 0] * steps.beta).sum((0, 1)), db, dc, dstate.mT, None


def forward(*operands: Any) -> tuple[tuple[Array, Array], tuple[Array]]:
    if operands[0].shape[1] != 1:
        return forward_with(_SCAN, *operands)
    # One step of decoding is taken as it is written, with no transpose of the state.
    first, (x, c, b, gate, dt, _) = _as_attention(*operands)
    drive, b, c = (array[:, 0].astype(first.dtype) for array in (x * dt[..., None], b, c))
    state = first.mT * jnp.exp(gate[:, 0, ..., None]) + drive[..., None] * b[:, :, None]
    y = jnp.einsum("...pn,...n->...p", state, c)[:, None].astype(x.dtype)
    return (y, last_state(state, operands[5])), (first[None],)


_SCAN = InChunks(_chunk, is_delta=False)
backward = functools.partial(backward_with, _SCAN)
