"""Mamba's recurrence. Inside, a state is `[..., N, D]`, so that channels lie along the lanes."""

import functools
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
        return _row(self.c * state)

    def pull_back(self, before: Array, a: Array, dstate: Array, dy: Array) -> tuple[Any, ...]:
        """The gradients of the state before, of `a`, and of this step's inputs."""
        carried, drive = self.carried(before, a), self.dt * self.x
        dstate = dstate + self.c * dy
        dlog, ddrive = dstate * carried, _row(dstate * self.b)
        gradients = Step(
            ddrive * self.dt,
            ddrive * self.x + _row(dlog * a),
            _column(dstate * drive),
            _column((carried + self.b * drive) * dy),
            None,
        )
        return self.carried(dstate, a), dlog * self.dt, gradients


def _row(values: Array) -> Array:
    return values.sum(-2)[..., None, :]


def _column(values: Array) -> Array:
    return values.sum(-1)[..., None]


def _steps(x: Array, dt: Array, b: Array, c: Array, restarts: Any) -> Step:
    """A chunk's steps, with time first."""
    flags = None if restarts is None else restarts[..., None, None]
    steps = Step(x[..., None, :], dt[..., None, :], b[..., None], c[..., None], flags)
    return jax.tree.map(lambda array: array.swapaxes(0, 1), steps)


def _each_step(f: Callable[[Any, Any], Any], carry: Any, inputs: Any, **options: Any) -> Any:
    """A `lax.scan` that slices apart from `f`, which XLA:CPU would otherwise not vectorise."""
    return lax.scan(lambda c, i: f(c, lax.optimization_barrier(i)), carry, inputs, **options)


# XLA:CPU runs these matrix-vector products faster than the sums that they stand for.
_over_states = functools.partial(jnp.einsum, "bnk,bnd->bkd", precision=lax.Precision.HIGHEST)
_over_channels = functools.partial(jnp.einsum, "bnd,bkd->bnk", precision=lax.Precision.HIGHEST)


def _chunk(state: Array, a: Array, *pieces: Any) -> tuple[Array, Array]:
    def advance(state: Array, step: Step) -> tuple[Array, Array]:
        state = step.advance(state, a)
        return state, _over_states(step.c, state)

    state, y = _each_step(advance, state, _steps(*pieces))
    return state, y.squeeze(2).swapaxes(0, 1)


def _pull_back(dstate: Array, dy: Array, state: Array, a: Array, *pieces: Any) -> tuple[Any, ...]:
    """`Step.pull_back` over a chunk, in the fewest passes. It keeps one array a step, where
    autodiff keeps two, and its barriers stop XLA from computing a state once for each reader."""
    steps, dy = _steps(*pieces), dy.swapaxes(0, 1)[..., None, :]

    def advance(state: Array, inputs: Any) -> tuple[Array, Any]:
        step, dy = inputs
        carried = lax.optimization_barrier(step.carried(state, a))
        state = carried + step.b * (step.dt * step.x)
        return state, (carried, _over_channels(state, dy))

    def retreat(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (dstate, da), (step, dy, carried) = carry, inputs
        dstate = lax.optimization_barrier(dstate + step.c * dy)
        dlog = dstate * carried
        return (step.carried(dstate, a), da + dlog * step.dt), (
            _over_states(step.b, dstate),
            _over_states(jnp.ones_like(step.b), dlog * a),
            _over_channels(dstate, step.dt * step.x),
        )

    _, (carried, dc) = _each_step(advance, state, (steps, dy))
    last = dstate, jnp.zeros_like(state)
    (dstate, da), (ddrive, ddt, db) = _each_step(retreat, last, (steps, dy, carried), reverse=True)
    rows = (part.squeeze(2) for part in (ddrive * steps.dt, ddrive * steps.x + ddt))
    parts = *rows, db.squeeze(3), dc.squeeze(3)
    return dstate, da.sum(0), *(part.swapaxes(0, 1) for part in parts), None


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
