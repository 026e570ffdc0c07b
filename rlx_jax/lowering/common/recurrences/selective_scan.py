"""Mamba's recurrence. Inside, a state is `[..., N, D]`, so that channels lie along the lanes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import Chunked, first_state, last_state

CHUNK = 32


class Step(NamedTuple):
    """One step's inputs. `x` and `dt` are rows, `b` and `c` columns, and `restarts` may be None."""

    x: Any
    dt: Any
    b: Any
    c: Any
    restarts: Any

    def carried(self, state: Array, a: Array) -> Array:
        """What is left of the state before. A restart drops it even if it holds a NaN."""
        decayed = jnp.exp(self.dt * a) * state
        return decayed if self.restarts is None else jnp.where(self.restarts != 0, 0.0, decayed)

    def advance(self, state: Array, a: Array) -> Array:
        return self.carried(state, a) + self.b * (self.dt * self.x)

    def output(self, state: Array) -> Array:
        return self.row(self.c, state)

    def pull_back(self, before: Array, a: Array, dstate: Array, dy: Array) -> tuple[Any, ...]:
        """The gradients of the state before, of `a`, and of this step's inputs."""
        carried, drive = self.carried(before, a), self.dt * self.x
        dstate = dstate + self.c * dy
        dlog, ddrive = dstate * carried, self.row(self.b, dstate)
        gradients = Step(
            ddrive * self.dt,
            ddrive * self.x + self.row(a, dlog),
            self.column(dstate, drive),
            self.column(carried + self.b * drive, dy),
            None,
        )
        return self.carried(dstate, a), dlog * self.dt, gradients

    @staticmethod
    def row(weights: Array, values: Array) -> Array:
        return (weights * values).sum(-2)[..., None, :]

    @staticmethod
    def column(values: Array, weights: Array) -> Array:
        return (values * weights).sum(-1)[..., None]


class _ProductStep(Step):
    """Takes its sums as matrix-vector products, which XLA:CPU runs faster than reductions."""

    @staticmethod
    def row(weights: Array, values: Array) -> Array:
        if weights.ndim == 2:  # The rates, which differ between channels.
            weights, values = jnp.ones_like(values[..., :1]), weights * values
        return jnp.einsum("bnk,bnd->bkd", weights, values, precision=lax.Precision.HIGHEST)

    @staticmethod
    def column(values: Array, weights: Array) -> Array:
        return jnp.einsum("bnd,bkd->bnk", values, weights, precision=lax.Precision.HIGHEST)


def _steps(x: Array, dt: Array, b: Array, c: Array, restarts: Any) -> Step:
    """A chunk's steps, with time first."""
    flags = None if restarts is None else restarts[..., None, None]
    steps = _ProductStep(x[..., None, :], dt[..., None, :], b[..., None], c[..., None], flags)
    return jax.tree.map(lambda array: array.swapaxes(0, 1), steps)


def _each_step(f: Callable[[Any, Any], Any], carry: Any, inputs: Any, **options: Any) -> Any:
    """A `lax.scan` that slices apart from `f`, which XLA:CPU would otherwise not vectorise."""
    return lax.scan(lambda c, i: f(c, lax.optimization_barrier(i)), carry, inputs, **options)


def _chunk(state: Array, a: Array, *pieces: Any) -> tuple[Array, Array]:
    def advance(state: Array, step: Step) -> tuple[Array, Array]:
        state = step.advance(state, a)
        return state, step.output(state)

    state, y = _each_step(advance, state, _steps(*pieces))
    return state, y.squeeze(2).swapaxes(0, 1)


def _pull_back(dstate: Array, dy: Array, state: Array, a: Array, *pieces: Any) -> tuple[Any, ...]:
    """Autodiff would keep each step's decay beside its state, which is twice the memory traffic."""
    steps = _steps(*pieces)
    _, befores = _each_step(lambda state, step: (step.advance(state, a), state), state, steps)

    def retreat(carry: Any, inputs: Any) -> tuple[Any, Step]:
        (dstate, da), (step, before, dy) = carry, inputs
        dstate, more, gradients = step.pull_back(before, a, dstate, dy)
        return (dstate, da + more), gradients

    inputs = steps, befores, dy.swapaxes(0, 1)[..., None, :]
    (dstate, da), parts = _each_step(retreat, (dstate, jnp.zeros_like(state)), inputs, reverse=True)
    dx, ddt, db, dc = (part.swapaxes(0, 1) for part in parts[:4])
    return dstate, da.sum(0), dx.squeeze(2), ddt.squeeze(2), db.squeeze(3), dc.squeeze(3), None


_SCAN = Chunked(_chunk, CHUNK, _pull_back)

Forward = Callable[..., tuple[Array, Array, Array]]
Backward = Callable[..., tuple[Array, Array, list[Any]]]


def _rates(a: Array, wide: Any) -> Array:
    """Finite, so that a step of zeros leaves the state as it is."""
    return jnp.maximum(a.T.astype(wide), jnp.finfo(wide).min)


def forward_with(
    scan: Forward, x: Array, dt: Array, a: Array, b: Array, c: Array, given: Any, restarts: Any
) -> tuple[Any, Any]:
    """`scan` is called as `Chunked.forward` is."""
    wide = accumulator(x, dt, a, b, c, given)
    state = first_state(given, (x.shape[0], *a.shape), wide).mT
    y, state, firsts = scan(state, _rates(a, wide), x, dt, b, c, restarts)
    return (y, last_state(state.mT, given)), (firsts,)


def backward_with(scan: Backward, *inputs: Any) -> tuple[Any, ...]:
    x, dt, a, b, c, _, restarts, (firsts,), dy, dstate = inputs
    wide = firsts.dtype
    dstate, da, parts = scan(
        firsts, dy, dstate.mT.astype(wide), _rates(a, wide), x, dt, b, c, restarts
    )
    return *parts[:2], da.T, *parts[2:4], dstate.mT, None


def forward(*operands: Any) -> tuple[Any, Any]:
    return forward_with(_SCAN.forward, *operands)


def backward(*inputs: Any) -> tuple[Any, ...]:
    return backward_with(_SCAN.backward, *inputs)
