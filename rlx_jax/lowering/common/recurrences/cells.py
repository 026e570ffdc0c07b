"""Recurrent layers. Only the matmul with the last output is inside the loop, in both passes.

Operands are `(x, input_kernel, recurrent_kernel, bias, recurrent_bias, live, *state)`, where the
state ends in the output `h`. `live` marks the steps that are not padding, or is None. A step of
padding keeps the state and outputs 0. Its input is taken for 0, so that a NaN there harms nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.lowering.common.numerics import accumulator, activate
from rlx_jax.lowering.common.recurrences.chunks import first_state, last_state

State = tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Cell:
    """A kind of recurrent layer, with its forward and its backward."""

    update: Callable[..., State]
    """`(state, gates, **attrs)` gives the next state, elementwise."""
    mix: Callable[[Array, Array], Array] = jnp.add
    """Forms the gates from the projections of the input and of `h`. It must be linear."""

    def forward(
        self, *operands: Any, reverse: bool, **attrs: object
    ) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """Returns `(y, *last_state)`, and as residuals every step's gates and incoming state."""
        x, input_kernel, recurrent_kernel, bias, recurrent_bias, live, *given = operands
        x, wide = _choose(live, x, 0), accumulator(*operands)
        kernel = recurrent_kernel.astype(x.dtype)

        def step(state: State, inputs: Any) -> tuple[State, tuple[Array, Array, State]]:
            projected, is_live = inputs
            recurrent = _project(state[-1].astype(x.dtype), kernel, recurrent_bias, wide)
            gates = lax.optimization_barrier(self.mix(projected, recurrent))
            after = self.update(state, gates, **attrs)
            kept = tuple(_choose(is_live, *pair) for pair in zip(after, state, strict=True))
            return kept, (_choose(is_live, after[-1], 0).astype(x.dtype), gates, state)

        state = tuple(first_state(part, (x.shape[0], len(kernel)), wide) for part in given)
        # The input's projection does not depend on the state, so it is one matmul for all steps.
        projected = _project(x.swapaxes(0, 1), input_kernel.astype(x.dtype), bias, wide)
        inputs = projected, None if live is None else live.T
        state, (y, gates, before) = lax.scan(step, state, inputs, reverse=reverse)
        return (y.swapaxes(0, 1), *map(last_state, state, given)), (gates, *before)

    def backward(self, *inputs: Any, reverse: bool, **attrs: object) -> tuple[Array | None, ...]:
        """Returns each operand's gradient, by running the steps in the opposite order."""
        # Beside six operands, the residuals and `dy`, each part of the state appears twice: as an
        # operand and as a cotangent.
        count = (len(inputs) - 8) // 2
        x, input_kernel, recurrent_kernel, _, _, live = inputs[:6]
        x, ((gates, *before), dy, *dstate) = _choose(live, x, 0), inputs[6 + count :]
        wide, transposed = gates.dtype, recurrent_kernel.astype(x.dtype).T

        def unmix(dgates: Array) -> tuple[Array, Array]:
            projection = jax.ShapeDtypeStruct((*dgates.shape[:-1], len(transposed)), wide)
            return jax.linear_transpose(self.mix, projection, projection)(dgates)

        def step(dstate: State, saved: Any) -> tuple[State, Array]:
            state, gates, dy, is_live = saved
            _, pull_back = jax.vjp(lambda *args: self.update(*args, **attrs), state, gates)
            (*others, dh), dgates = pull_back((*dstate[:-1], dstate[-1] + dy.astype(wide)))
            dh += _project(unmix(dgates)[1].astype(x.dtype), transposed, None, wide)
            pairs = zip((*others, dh), dstate, strict=True)
            return tuple(_choose(is_live, *pair) for pair in pairs), _choose(is_live, dgates, 0)

        saved = tuple(before), gates, dy.swapaxes(0, 1), None if live is None else live.T
        start = tuple(part.astype(wide) for part in dstate)
        dstate, dgates = lax.scan(step, start, saved, reverse=not reverse)
        # The loop only collects the gates' gradients. Each weight's is then one large matmul.
        dprojected, drecurrent = unmix(dgates)

        def outer(rows: Array, gradient: Array) -> Array:
            operands = rows.astype(x.dtype), gradient.astype(x.dtype)
            return jnp.einsum("tbi,tbg->ig", *operands, preferred_element_type=wide)

        dx = _project(dprojected.astype(x.dtype), input_kernel.astype(x.dtype).T, None, wide)
        return (
            dx.swapaxes(0, 1),
            outer(x.swapaxes(0, 1), dprojected),
            outer(before[-1], drecurrent),
            dprojected.sum((0, 1)),
            drecurrent.sum((0, 1)),
            None,
            *dstate,
        )


def _choose(live: Array | None, new: Array, old: Array | int) -> Array:
    """Returns `new` for the rows that are live, and `old` for those of padding."""
    return new if live is None else jnp.where(live[..., None], new, old)


def _project(x: Array, kernel: Array, bias: Array | None, wide: DTypeLike) -> Array:
    y = jnp.dot(x, kernel, preferred_element_type=wide)
    return y if bias is None else y + bias.astype(wide)


def _lstm(state: State, gates: Array) -> State:
    # These are the input gate, the forget gate, the cell's candidate and the output gate.
    write, keep, candidate, show = jnp.split(gates, 4, -1)
    memory = lax.logistic(keep) * state[0] + lax.logistic(write) * jnp.tanh(candidate)
    return memory, lax.logistic(show) * jnp.tanh(memory)


def _gru_gates(projected: Array, recurrent: Array) -> Array:
    """Adds the projections, but keeps the candidate's apart, as the reset gate scales one."""
    (a, new), (b, old) = (jnp.split(p, [2 * p.shape[-1] // 3], -1) for p in (projected, recurrent))
    return jnp.concatenate([a + b, new, old], -1)


def _gru(state: State, gates: Array) -> State:
    reset, keep, new, old = jnp.split(gates, 4, -1)
    candidate = jnp.tanh(new + lax.logistic(reset) * old)
    return (candidate + lax.logistic(keep) * (state[0] - candidate),)


def _elman(state: State, gates: Array, *, activation: str | None) -> State:
    return (activate(activation, gates),)


LSTM, GRU, RNN = Cell(_lstm), Cell(_gru, _gru_gates), Cell(_elman)
