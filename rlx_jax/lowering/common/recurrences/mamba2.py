"""Mamba-2's recurrence. Within a chunk it is attention with a decay, and so matrix products."""

from typing import Any

from jax import Array

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import (
    Chunked,
    first_state,
    last_state,
    of_columns,
    of_rows,
)
from rlx_jax.lowering.common.recurrences.decays import Decays


def _chunk(state: Array, a: Array, *pieces: Array) -> tuple[Array, Array]:
    x, dt, b, c = (piece.swapaxes(1, 2) for piece in pieces)
    decays, drive = Decays.of(dt * a[:, None]), x * dt[..., None]
    y = (of_rows(c, b) * decays.between) @ drive
    y += of_rows(c, state) * decays.since_start[..., None]
    state *= decays.whole[..., None, None]
    state += of_columns(drive * decays.until_end[..., None], b)
    return state, y.swapaxes(1, 2)


_SCAN = Chunked(_chunk, 64)


def forward(x: Array, dt: Array, a: Array, b: Array, c: Array, given: Any) -> tuple[Any, Any]:
    wide = accumulator(x, dt, a, b, c, given)
    state = first_state(given, (x.shape[0], *x.shape[2:], b.shape[-1]), wide)
    y, state, firsts = _SCAN.forward(state, a.astype(wide), x, dt, b, c)
    return (y, last_state(state, given)), (firsts,)


def backward(*inputs: Any) -> tuple[Any, ...]:
    x, dt, a, b, c, _, (firsts,), dy, dstate = inputs
    dstate, da, parts = _SCAN.backward(firsts, dy, dstate, a.astype(firsts.dtype), x, dt, b, c)
    return *parts[:2], da, *parts[2:], dstate
