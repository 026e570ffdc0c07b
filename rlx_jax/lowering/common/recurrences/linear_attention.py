"""What Mamba-2 and the gated delta rule have in common.

In both, each head has a state `S` of `[N, E]`. A step decays it, adds `outer(key, written)`, and
outputs `Sᵀ query`. Mamba-2 writes `beta · value`. The delta rule first subtracts from the value
what the state predicts for the key.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import spoil
from rlx_jax.lowering.common.recurrences.chunks import Chunked


class Steps(NamedTuple):
    """What the scan reads at each step, as arrays, their types, or references to them."""

    value: Any
    """`[B, T, H, E]`."""
    query: Any
    """`[B, T, H, N]`, or `[B, T, 1, N]` if all the heads share it. So is the key."""
    key: Any
    gate: Any
    """The logarithm of the decay: `[B, T, H, 1]`, or `[B, T, H, N]` for each row of the state."""
    beta: Any
    """`[B, T, H]`."""
    restarts: Any = None
    """`[B, T]`, true at the steps before which the state is cleared."""

    def without_unused_gates(self) -> "Steps":
        """Clears the gate at each restart, where a NaN or an overflow must not meet the zeros."""
        if self.restarts is None:
            return self
        return self._replace(gate=jnp.where(self.restarts[..., None, None], 0, self.gate))


class Scan(Protocol):
    """One backend's loops. Every backend saves the same states."""

    def forward(self, state: Array, steps: Steps) -> tuple[Array, Array, Array]:
        """Returns the output, the last state, and the first state of each chunk."""
        ...

    def backward(
        self, state: Array, steps: Steps, firsts: Array, dy: Array, dlast: Array
    ) -> tuple[Array, Steps]:
        """Returns the gradients of the first state and of the steps."""
        ...


def chunk_length(steps: Steps, *, is_delta: bool) -> int:
    """Returns the most steps between two saved states."""
    # The delta rule solves a system of this size. With a gate for each channel, a chunk's work is
    # elementwise and grows with its square.
    return 64 if not is_delta else 32 if steps.gate.shape[-1] == 1 else 16


@dataclasses.dataclass(frozen=True)
class InChunks:
    """The `Scan` that does a chunk of steps at a time, by matmuls.

    Those multiply the steps of other segments by 0, which does not cancel a NaN. So with restarts
    it takes whatever is not finite for 0, and afterwards spoils the segment that held it.
    """

    chunk: Callable[..., tuple[Array, Array]]
    """`(state, value, query, key, gate, beta)`, with the heads before time, gives the next state
    and the output."""
    is_delta: bool

    def forward(self, state: Array, steps: Steps) -> tuple[Array, Array, Array]:
        if steps.restarts is None:
            return self._chunked(steps).forward(state, None, *steps[:5])
        y, last, firsts = self._chunked(steps).forward(_finite(state), None, *_cleaned(steps))
        spoilt = _within_segment(_not_finite(state, steps), steps.restarts)
        return spoil(y, spoilt), spoil(last, spoilt[:, -1]), firsts

    def backward(
        self, state: Array, steps: Steps, firsts: Array, dy: Array, dlast: Array
    ) -> tuple[Array, Steps]:
        chunked = self._chunked(steps)
        if steps.restarts is None:
            dstate, _, parts = chunked.backward(firsts, dy, dlast, None, *steps[:5])
            return dstate, Steps(*parts)
        clean = map(_finite, (firsts, dy, dlast))
        dstate, _, parts = chunked.backward(*clean, None, *_cleaned(steps))
        is_bad = _not_finite(state, steps) | ~jnp.isfinite(dy).all(-1)
        is_bad = is_bad.at[:, -1].max(~jnp.isfinite(dlast).all((2, 3)))
        spoilt = _within_segment(is_bad, steps.restarts)
        spoilt |= _within_segment(is_bad, steps.restarts, reverse=True)
        shared = spoilt.any(2, keepdims=True)
        parts = [spoil(p, shared if p.shape[2] == 1 else spoilt) for p in parts]
        return spoil(dstate, spoilt[:, 0]), Steps(*parts)

    def _chunked(self, steps: Steps) -> Chunked:
        def chunk(state: Array, weights: None, *pieces: Array) -> tuple[Array, Array]:
            state, y = self.chunk(state, *(piece.swapaxes(1, 2) for piece in pieces))
            return state, y.swapaxes(1, 2)

        return Chunked(chunk, chunk_length(steps, is_delta=self.is_delta))


def _finite(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _cleaned(steps: Steps) -> list[Array]:
    """Returns finite sequences, in which a restart is a decay to 0."""
    gate = jnp.where(steps.gate < jnp.inf, steps.gate, 0)
    gate = jnp.where(steps.restarts[..., None, None], -jnp.inf, gate)
    return [*map(_finite, steps[:3]), gate, _finite(steps.beta)]


def _not_finite(state: Array, steps: Steps) -> Array:
    """Returns the steps of each head at which a NaN or an infinity enters, as `[B, T, H]`."""
    is_good = jnp.isfinite(steps.beta) & (steps.gate < jnp.inf).all(-1)
    for array in steps[:3]:
        is_good &= jnp.isfinite(array).all(-1)
    return ~is_good.at[:, 0].min(jnp.isfinite(state).all((2, 3)))


def _within_segment(marks: Array, restarts: Array, *, reverse: bool = False) -> Array:
    """Spreads each mark to the end of its segment, or in reverse to the start."""
    segments = restarts.cumsum(1, jnp.int32)[..., None] * (-1 if reverse else 1)
    lowest = jnp.iinfo(jnp.int32).min
    return lax.cummax(jnp.where(marks, segments, lowest), 1, reverse=reverse) == segments
