"""Mamba's recurrence (Gu and Dao, 2023): `state = exp(dt · a) · state + b · dt · x`.

A step's output is `c · state`, summed over N. Inside this module a state is `[..., N, D]`, so that
the D channels lie along the vector lanes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.recurrences.chunks import Chunked, first_state, last_state

Carry = TypeVar("Carry")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")

CHUNK = 32
"""Every backend saves the state once in this many steps, so any backward can follow any forward."""


class Step(NamedTuple):
    """One step's inputs. `x` and `dt` are rows, `b` and `c` columns, and `restarts` may be None.

    The Pallas kernels also keep their references in it, so its fields are untyped.
    """

    x: Any
    dt: Any
    b: Any
    c: Any
    restarts: Any

    def decay(self, state: Array, a: Array) -> Array:
        """Returns what is left of the state before. A restart drops it even if it holds a NaN."""
        decayed = jnp.exp(self.dt * a) * state
        return decayed if self.restarts is None else jnp.where(self.restarts != 0, 0.0, decayed)

    def advance(self, state: Array, a: Array) -> Array:
        """Returns the state after this step."""
        return self.decay(state, a) + self.b * (self.dt * self.x)

    def output(self, state: Array) -> Array:
        return _row(self.c * state)

    def pull_back(
        self, before: Array, a: Array, dstate: Array, dy: Array
    ) -> tuple[Array, Array, "Step"]:
        """Returns the gradients of the state before, of `a`, and of this step's inputs."""
        carried, drive = self.decay(before, a), self.dt * self.x
        dstate = dstate + self.c * dy
        # `dlog` is the gradient of the decay's logarithm, `dt · a`.
        dlog, ddrive = dstate * carried, _row(dstate * self.b)
        gradients = Step(
            ddrive * self.dt,
            ddrive * self.x + _row(dlog * a),
            _column(dstate * drive),
            _column((carried + self.b * drive) * dy),
            None,
        )
        # The decay is elementwise and linear in the state, so it is its own transpose.
        return self.decay(dstate, a), dlog * self.dt, gradients


def _row(values: Array) -> Array:
    return values.sum(-2)[..., None, :]


def _column(values: Array) -> Array:
    return values.sum(-1)[..., None]


def _steps(x: Array, dt: Array, b: Array, c: Array, restarts: Array | None) -> Step:
    """Returns a chunk's steps, with time as the first axis."""
    flags = None if restarts is None else restarts[..., None, None]
    steps = Step(x[..., None, :], dt[..., None, :], b[..., None], c[..., None], flags)
    return jax.tree.map(lambda array: array.swapaxes(0, 1), steps)


def _each_step(
    f: Callable[[Carry, Inputs], tuple[Carry, Outputs]],
    carry: Carry,
    inputs: Inputs,
    *,
    reverse: bool = False,
) -> tuple[Carry, Outputs]:
    """Runs a `lax.scan` whose slicing stays apart from `f`, or XLA:CPU would not vectorise `f`."""
    return lax.scan(lambda c, i: f(c, lax.optimization_barrier(i)), carry, inputs, reverse=reverse)


# XLA:CPU runs these matrix-vector products faster than the sums that they stand for.
_over_states = functools.partial(jnp.einsum, "bnk,bnd->bkd", precision=lax.Precision.HIGHEST)
_over_channels = functools.partial(jnp.einsum, "bnd,bkd->bnk", precision=lax.Precision.HIGHEST)


def _chunk(state: Array, a: Array, *pieces: Array) -> tuple[Array, Array]:
    def advance(state: Array, step: Step) -> tuple[Array, Array]:
        state = step.advance(state, a)
        return state, _over_states(step.c, state)

    state, y = _each_step(advance, state, _steps(*pieces))
    return state, y.squeeze(2).swapaxes(0, 1)


def _pull_back(
    dstate: Array, dy: Array, state: Array, a: Array, *pieces: Array
) -> tuple[Array | None, ...]:
    """Computes `Step.pull_back` over a chunk, in the fewest passes.

    It keeps one array a step, where autodiff keeps two. Its barriers stop XLA from computing a
    state once for each reader.
    """
    steps, dy = _steps(*pieces), dy.swapaxes(0, 1)[..., None, :]

    def advance(state: Array, inputs: tuple[Step, Array]) -> tuple[Array, tuple[Array, Array]]:
        step, dy = inputs
        carried = lax.optimization_barrier(step.decay(state, a))
        state = carried + step.b * (step.dt * step.x)
        return state, (carried, _over_channels(state, dy))

    def retreat(
        carry: tuple[Array, Array], inputs: tuple[Step, Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
        (dstate, da), (step, dy, carried) = carry, inputs
        dstate = lax.optimization_barrier(dstate + step.c * dy)
        dlog = dstate * carried
        return (step.decay(dstate, a), da + dlog * step.dt), (
            _over_states(step.b, dstate),
            _over_states(jnp.ones_like(step.b), dlog * a),
            _over_channels(dstate, step.dt * step.x),
        )

    # The first sweep runs the chunk again. The gradient of `c` needs only the states, so it is
    # taken there. The second sweep carries the state's gradient back.
    _, (carried, dc) = _each_step(advance, state, (steps, dy))
    last = dstate, jnp.zeros_like(state)
    (dstate, da), (ddrive, ddt, db) = _each_step(retreat, last, (steps, dy, carried), reverse=True)
    rows = (part.squeeze(2) for part in (ddrive * steps.dt, ddrive * steps.x + ddt))
    parts = *rows, db.squeeze(3), dc.squeeze(3)
    return dstate, da.sum(0), *(part.swapaxes(0, 1) for part in parts), None


_SCAN = Chunked(_chunk, CHUNK, _pull_back)

Forward = Callable[..., tuple[Array, Array, Array]]
Backward = Callable[..., tuple[Array, Array, list[Any]]]
Results = tuple[tuple[Array, Array], tuple[Array]]
"""Holds the output and the last state, and as the one residual each chunk's first state."""


def _rates(a: Array, wide: DTypeLike) -> Array:
    """Returns `a` as `[N, D]`, clamped above -inf so that a step of zeros keeps the state."""
    return jnp.maximum(a.T.astype(wide), jnp.finfo(wide).min)


def forward_with(
    scan: Forward,
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    given: Array | None,
    restarts: Array | None,
) -> Results:
    """Runs the forward with a backend's `scan`, which is called as `Chunked.forward` is."""
    wide = accumulator(x, dt, a, b, c, given)
    state = first_state(given, (x.shape[0], *a.shape), wide).mT
    y, state, firsts = scan(state, _rates(a, wide), x, dt, b, c, restarts)
    return (y, last_state(state.mT, given)), (firsts,)


def backward_with(scan: Backward, *inputs: Any) -> tuple[Array | None, ...]:
    """Runs the backward with a backend's `scan`, which is called as `Chunked.backward` is."""
    x, dt, a, b, c, _, restarts, (firsts,), dy, dstate = inputs
    wide = firsts.dtype
    dstate, da, parts = scan(
        firsts, dy, dstate.mT.astype(wide), _rates(a, wide), x, dt, b, c, restarts
    )
    return *parts[:2], da.T, *parts[2:4], dstate.mT, None


def forward(*operands: Any) -> Results:
    return forward_with(_SCAN.forward, *operands)


def backward(*inputs: Any) -> tuple[Array | None, ...]:
    return backward_with(_SCAN.backward, *inputs)
