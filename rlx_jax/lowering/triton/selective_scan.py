"""Mamba's recurrence. A program takes some channels of one sequence, with their state in registers.

The backward needs each step's state, in reverse. It runs a chunk once to mark the state at each
burst of steps, and then each burst again, so that no state is ever written to memory.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common.recurrences import selective_scan
from rlx_jax.lowering.common.recurrences.chunks import chunking
from rlx_jax.lowering.common.recurrences.selective_scan import CHUNK, Step
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import like
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_WIDEST = 32
_TILE = 512  # Two elements of the state for each of 256 threads. More would spill.
_BURST = 4  # Unrolled, so that its loads are in flight together.
_LARGEST_STATE = 64


def unsupported_reason(launch: Launch, x: Any, dt: Any, a: Any, *others: Any) -> str | None:
    if a.shape[1] > _LARGEST_STATE:
        return f"a state of {a.shape[1]} does not fit in registers; the most is {_LARGEST_STATE}"
    return None


def _cut(launch: Launch, a: Any) -> tuple[int, int, int]:
    """For `[N, D]`: the height and width of a program's state, and how many of those cover it."""
    height = pl.next_power_of_2(a.shape[0])
    width = launch.config.size("channels", min(_WIDEST, _TILE // height))
    return height, width, pl.cdiv(a.shape[1], width)


class _Program:
    """One program's place. Steps past the end read as zeros, which leave the state as it is."""

    def __init__(self, launch: Launch, a_ref: Any, refs: Step) -> None:
        height, width, blocks = _cut(launch, a_ref)
        self.refs = refs
        self.sequence, self.block = tiles.unravel_program(refs.x.shape[0], blocks)
        self.states, self.channels = span(0, height), span(self.block, width)
        self.a = self.tile().load(a_ref)

    def tile(self, *leading: Any) -> Tile:
        return Tile(self.states, self.channels, leading)

    def row(self, time: Any) -> Tile:
        return Tile(span(time, 1), self.channels, (self.sequence,))

    def step(self, time: Any) -> Step:
        def spread(ref: Any, index: Array) -> Array:
            """Loaded in the state's shape, so that it needs no rearranging."""
            index = jnp.broadcast_to(index, self.a.shape)
            inside = jnp.where(time < ref.shape[1], index, ref.shape[2])
            return tiles.load_line(ref, self.sequence, jnp.minimum(time, ref.shape[1] - 1), inside)

        x, dt, b, c, restarts = self.refs
        across, down = self.channels[None], self.states[:, None]
        flags = None if restarts is None else spread(restarts, jnp.int32(0))
        return Step(spread(x, across), spread(dt, across), spread(b, down), spread(c, down), flags)


def _launch(launch: Launch, kernel: Any, inputs: list[Any], outputs: list[Any], name: str) -> Any:
    a, steps = inputs[:2]
    height, width, blocks = _cut(launch, a)
    warps, programs = max(1, height * width // 64), len(steps.x) * blocks
    name = f"selective_scan_{name}"
    return tiles.launch_kernel(
        launch, kernel, inputs, outputs, name=name, programs=programs, warps=warps
    )


def _steps(x: Array, dt: Array, b: Array, c: Array, restarts: Any) -> Step:
    return Step(x, dt, b, c, None if restarts is None else restarts[..., None].astype(jnp.int32))


def _scan(launch: Launch, state: Array, a: Array, *sequences: Any) -> tuple[Array, Array, Array]:
    count, length = chunking(sequences[0].shape[1], CHUNK)

    def kernel(a_ref: Any, refs: Step, first_ref: Any, *output_refs: Any) -> None:
        (y_ref, last_ref, firsts_ref), program = output_refs, _Program(launch, a_ref, refs)

        def chunk(index: Array, state: Array) -> Array:
            def burst(number: Array, state: Array) -> Array:
                for time in (index * length + number * _BURST + i for i in range(_BURST)):
                    step = program.step(time)
                    state = step.advance(state, program.a)
                    program.row(time).store(y_ref, step.output(state))
                return state

            if firsts_ref is not None:
                program.tile(index, program.sequence).store(firsts_ref, state)
            return lax.fori_loop(0, pl.cdiv(length, _BURST), burst, state)

        own = program.tile(program.sequence)
        own.store(last_ref, lax.fori_loop(0, count, chunk, own.load(first_ref)))

    firsts = ShapeDtypeStruct((count, *state.shape), state.dtype) if launch.training else None
    outputs = [like(sequences[0]), like(state), firsts]
    return _launch(launch, kernel, [a, _steps(*sequences), state], outputs, "forward")


def _scan_back(
    launch: Launch, firsts: Array, dy: Array, dstate: Array, a: Array, *sequences: Any
) -> tuple[Array, Array, list[Any]]:
    count, length = chunking(dy.shape[1], CHUNK)
    bursts = pl.cdiv(length, _BURST)

    def kernel(a_ref: Any, refs: Step, firsts_ref: Any, dy_ref: Any, *others: Any) -> None:
        (dlast_ref, dfirst_ref, da_ref, gradient_refs), program = (
            others,
            _Program(launch, a_ref, refs),
        )
        slots = span(0, pl.next_power_of_2(bursts))[:, None, None]

        def states_in(start: Array, state: Array) -> tuple[list[Step], list[Array]]:
            steps, states = [program.step(start + i) for i in range(_BURST)], [state]
            for step in steps:
                states.append(step.advance(states[-1], program.a))
            return steps, states

        def chunk(turn: Array, carry: Any) -> Any:
            index = count - 1 - turn

            def mark(number: Array, carry: Any) -> Any:
                marks, state = carry
                after = states_in(index * length + number * _BURST, state)[1][-1]
                return jnp.where(slots == number, state[None], marks), after

            def burst(turn: Array, carry: Any) -> Any:
                (dstate, da), number = carry, bursts - 1 - turn
                start = index * length + number * _BURST
                steps, states = states_in(start, jnp.where(slots == number, marks, 0.0).sum(0))
                for i in reversed(range(_BURST)):
                    row = program.row(start + i)
                    dstate, more, parts = steps[i].pull_back(
                        states[i], program.a, dstate, row.load(dy_ref)
                    )
                    da += more
                    for ref, part in zip(gradient_refs[:2], parts[:2], strict=True):
                        # Its factors were loaded for every row of the state, so all rows are equal.
                        row.store(
                            ref, jnp.where(program.states[:, None] == 0, part, 0.0).sum(0)[None]
                        )
                    column = Tile(
                        span(start + i, 1), program.states, (program.block, program.sequence)
                    )
                    for ref, part in zip(gradient_refs[2:], parts[2:4], strict=True):
                        column.store(ref, part.sum(1)[None])
                return dstate, da

            first = program.tile(index, program.sequence).load(firsts_ref)
            blank = jnp.zeros((slots.size, *first.shape), first.dtype)
            marks, _ = lax.fori_loop(0, bursts, mark, (blank, first))
            return lax.fori_loop(0, bursts, burst, carry)

        own = program.tile(program.sequence)
        dstate, da = lax.fori_loop(
            0, count, chunk, (own.load(dlast_ref), jnp.zeros_like(program.a))
        )
        own.store(dfirst_ref, dstate)
        own.store(da_ref, da)

    x, dt, b = sequences[:3]
    shared = ShapeDtypeStruct((_cut(launch, a)[2], *b.shape), jnp.float32)
    outputs = [like(dstate), like(dstate), [like(x), like(dt), shared, shared]]
    inputs = [a, _steps(*sequences), firsts, dy, dstate]
    dstate, da, (dx, ddt, db, dc) = _launch(launch, kernel, inputs, outputs, "backward")
    return dstate, da.sum(0), [dx, ddt, db.sum(0), dc.sum(0)]


def forward(launch: Launch, *operands: Any) -> Any:
    return selective_scan.forward_with(functools.partial(_scan, launch), *operands)


def backward(launch: Launch, *inputs: Any) -> Any:
    return selective_scan.backward_with(functools.partial(_scan_back, launch), *inputs)


LOWERING = Lowering(
    forward, backward, unsupported_reason=unsupported_reason, configs=grid(channels=(8, 16, 32, 64))
)
