"""Mamba's recurrence (Gu and Dao, 2023, arXiv:2312.00752).

A program takes some channels of one sequence, and keeps their state in registers. The forward saves
only the state at the start of each chunk of time.

The backward needs each step's state, in reverse. It runs a chunk once to mark the state at each
burst of steps, and then each burst again, so that no further state is ever written to memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common.recurrences import selective_scan
from rlx_jax.lowering.common.recurrences.chunks import chunking
from rlx_jax.lowering.common.recurrences.selective_scan import CHUNK, Step
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import Index, Ref, like
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_WIDEST = 32
_TILE = 512  # Each of 256 threads holds two elements of the state. More would spill registers.
_BURST = 4  # This many steps are unrolled, so that their loads are in flight together.
_LARGEST_STATE = 64

_Sequences = tuple[Array, Array, Array, Array, Array | None]
"""The operands that have a time axis: `x`, `dt`, `b`, `c` and `restarts`."""
_Pair = tuple[Array, Array]


def unsupported_reason(
    launch: Launch, x: ShapeDtypeStruct, dt: ShapeDtypeStruct, a: ShapeDtypeStruct, *others: object
) -> str | None:
    if a.shape[1] > _LARGEST_STATE:
        return f"a state of {a.shape[1]} does not fit in registers; the most is {_LARGEST_STATE}"
    return None


def _cut(launch: Launch, a: Array | Ref) -> tuple[int, int, int]:
    """Returns the height and width of a program's state, and how many of those cover `a`.

    `a` is `[N, D]`, for a state of size N in each of D channels. A program takes all of N.
    """
    height = pl.next_power_of_2(a.shape[0])
    width = launch.config.size("channels", min(_WIDEST, _TILE // height))
    return height, width, pl.cdiv(a.shape[1], width)


class _Program:
    """The sequence and the channels that one program takes, and its access to them."""

    def __init__(self, launch: Launch, a_ref: Ref, refs: Step) -> None:
        height, width, blocks = _cut(launch, a_ref)
        self.refs = refs
        self.sequence, self.block = tiles.unravel_program(refs.x.shape[0], blocks)
        self.states, self.channels = span(0, height), span(self.block, width)
        self.a = self.tile().load(a_ref)

    def tile(self, *leading: Index) -> Tile:
        """Returns this program's tile of an array that is `[*leading, N, D]`."""
        return Tile(self.states, self.channels, leading)

    def row(self, time: Index) -> Tile:
        """Returns this program's channels at one time, in an array that is `[batch, time, D]`."""
        return Tile(span(time, 1), self.channels, (self.sequence,))

    def step(self, time: Index) -> Step:
        """Loads one step's inputs. Past the end they are zeros, which leave the state as it is."""

        def spread(ref: Ref, index: Array) -> Array:
            """Loads an input in the state's shape, so that it needs no rearranging."""
            index = jnp.broadcast_to(index, self.a.shape)
            # `load_line` masks only the last index, so a time past the end pushes that one out.
            inside = jnp.where(time < ref.shape[1], index, ref.shape[2])
            return tiles.load_line(ref, self.sequence, jnp.minimum(time, ref.shape[1] - 1), inside)

        x, dt, b, c, restarts = self.refs
        across, down = self.channels[None], self.states[:, None]
        flags = None if restarts is None else spread(restarts, jnp.int32(0))
        return Step(spread(x, across), spread(dt, across), spread(b, down), spread(c, down), flags)


def _launch(
    launch: Launch,
    kernel: Callable[..., None],
    a: Array,
    steps: Step,
    others: Sequence[Array],
    outputs: Sequence[object],
    name: str,
) -> list[Any]:
    """Runs `kernel(a_ref, step_refs, *other_refs, *output_refs)` for each `_Program`."""
    height, width, blocks = _cut(launch, a)
    warps, programs = max(1, height * width // 64), len(steps.x) * blocks
    name = f"selective_scan_{name}"
    return tiles.launch_kernel(
        launch, kernel, [a, steps, *others], outputs, name=name, programs=programs, warps=warps
    )


def _steps(x: Array, dt: Array, b: Array, c: Array, restarts: Array | None) -> Step:
    """Returns the sequences as a `Step`, in which each has three axes."""
    return Step(x, dt, b, c, None if restarts is None else restarts[..., None].astype(jnp.int32))


def _scan(
    launch: Launch, state: Array, a: Array, *sequences: *_Sequences
) -> tuple[Array, Array, Array]:
    """Returns the output, the last state and, in training, the first state of each chunk."""
    count, length = chunking(sequences[0].shape[1], CHUNK)

    def kernel(
        a_ref: Ref, refs: Step, first_ref: Ref, y_ref: Ref, last_ref: Ref, firsts_ref: Ref | None
    ) -> None:
        program = _Program(launch, a_ref, refs)

        def chunk(index: Array, state: Array) -> Array:
            def burst(number: Array, state: Array) -> Array:
                for time in (index * length + number * _BURST + i for i in range(_BURST)):
                    step = program.step(time)
                    state = step.advance(state, program.a)
                    program.row(time).store(y_ref, step.output(state))
                return state

            if firsts_ref is not None:
                program.tile(index, program.sequence).store(firsts_ref, state)
            # `CHUNK` is a whole number of bursts, so a burst can overrun only the sequence's end.
            return lax.fori_loop(0, pl.cdiv(length, _BURST), burst, state)

        own = program.tile(program.sequence)
        own.store(last_ref, lax.fori_loop(0, count, chunk, own.load(first_ref)))

    firsts = ShapeDtypeStruct((count, *state.shape), state.dtype) if launch.training else None
    outputs = [like(sequences[0]), like(state), firsts]
    y, last, firsts = _launch(launch, kernel, a, _steps(*sequences), [state], outputs, "forward")
    return y, last, firsts


def _scan_back(
    launch: Launch, firsts: Array, dy: Array, dstate: Array, a: Array, *sequences: *_Sequences
) -> tuple[Array, Array, list[Array]]:
    """Returns the gradients of the first state, of `a`, and of `x`, `dt`, `b` and `c`."""
    count, length = chunking(dy.shape[1], CHUNK)
    bursts = pl.cdiv(length, _BURST)

    def kernel(
        a_ref: Ref,
        refs: Step,
        firsts_ref: Ref,
        dy_ref: Ref,
        dlast_ref: Ref,
        dfirst_ref: Ref,
        da_ref: Ref,
        gradient_refs: Sequence[Ref],
    ) -> None:
        program = _Program(launch, a_ref, refs)
        # Registers cannot be indexed by a loop counter. So the marks are one array with a slot for
        # each burst, which is written by a select and read by a masked sum.
        slots = span(0, pl.next_power_of_2(bursts))[:, None, None]

        def states_in(start: Array, state: Array) -> tuple[list[Step], list[Array]]:
            """Returns a burst's steps, and the states from before the first to after the last."""
            steps, states = [program.step(start + i) for i in range(_BURST)], [state]
            for step in steps:
                states.append(step.advance(states[-1], program.a))
            return steps, states

        def chunk(turn: Array, carry: _Pair) -> _Pair:
            # The carry is the gradient of the state after this chunk, and that of `a` so far.
            index = count - 1 - turn

            def mark(number: Array, carry: _Pair) -> _Pair:
                marks, state = carry
                after = states_in(index * length + number * _BURST, state)[1][-1]
                return jnp.where(slots == number, state[None], marks), after

            def burst(turn: Array, carry: _Pair) -> _Pair:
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
                        # The step's inputs were loaded in the state's shape, so this gradient has
                        # equal rows. The masked sum picks the first.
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
    # All channels share `b` and `c`, and all sequences share `a`. Each program writes its own part
    # of those gradients, and XLA adds the parts.
    shared = ShapeDtypeStruct((_cut(launch, a)[2], *b.shape), jnp.float32)
    outputs = [like(dstate), like(dstate), [like(x), like(dt), shared, shared]]
    steps, others = _steps(*sequences), [firsts, dy, dstate]
    dstate, da, (dx, ddt, db, dc) = _launch(launch, kernel, a, steps, others, outputs, "backward")
    return dstate, da.sum(0), [dx, ddt, db.sum(0), dc.sum(0)]


def forward(launch: Launch, *operands: Any) -> tuple[_Pair, tuple[Array]]:
    return selective_scan.forward_with(functools.partial(_scan, launch), *operands)


def backward(launch: Launch, *inputs: Any) -> tuple[Array | None, ...]:
    return selective_scan.backward_with(functools.partial(_scan_back, launch), *inputs)


LOWERING = Lowering(
    forward, backward, unsupported_reason=unsupported_reason, configs=grid(channels=(8, 16, 32, 64))
)
