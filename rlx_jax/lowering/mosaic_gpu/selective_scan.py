"""Mamba's recurrence (Gu and Dao, 2023, arXiv:2312.00752).

A program takes some channels of one sequence, and keeps their state in registers, as a tile with a
column for each channel. The forward saves only the state at the start of each chunk of time.

The backward needs each step's state, in reverse. It runs a chunk once to mark the state at each
burst of steps in shared memory, and then each burst again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.lowering.common.numerics import pad_last
from rlx_jax.lowering.common.recurrences import selective_scan
from rlx_jax.lowering.common.recurrences.chunks import chunking
from rlx_jax.lowering.common.recurrences.selective_scan import CHUNK, Step
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import launching
from rlx_jax.lowering.mosaic_gpu.blocks import Block, Span
from rlx_jax.lowering.mosaic_gpu.formulas import compute
from rlx_jax.lowering.mosaic_gpu.launching import THREADS, launch_kernel
from rlx_jax.lowering.mosaic_gpu.registers import Line, Registers, thread_layout
from rlx_jax.lowering.pallas import Index, Ref, like

_BURST = 4  # This many steps are unrolled, so that their loads are in flight together.
_LARGEST_STATE = 64
_TILE = 512  # The backward holds seven tiles of up to about this many elements.

_Sequences = tuple[Array, Array, Array, Array, Array | None]
"""The operands that have a time axis: `x`, `dt`, `b`, `c` and `restarts`."""
_Pair = tuple[Array, Array]


def unsupported_reason(launch: Launch, *operands: Any) -> str | None:
    if (size := operands[2].shape[1]) > _LARGEST_STATE:
        return f"a state of {size} does not fit in registers; the most is {_LARGEST_STATE}"
    return launching.unsupported_reason(launch, *operands)


class _Cut:
    """Pads the state's size N and the channels D with zeros, so that tiles divide them."""

    def __init__(self, launch: Launch, a: Array) -> None:
        self.launch, (self.states, self.channels) = launch, a.shape
        height = max(pl.next_power_of_2(self.states), 4)
        width = min(_TILE // height, 32)
        down = THREADS // width
        # A warp holds every state of its channels, so that the output's sum is a few shuffles.
        layout = thread_layout(down, width, 1, lanes_across=width // 4)
        self.registers = Registers(launch, (height, width), layout)
        self.blocks = pl.cdiv(self.channels, width)

    def pad_channels(self, array: Array) -> Array:
        return pad_last(array, self.blocks * self.registers.shape[1])

    def pad_state(self, array: Array) -> Array:
        """Pads an array that is `[..., N, D]`."""
        return pad_last(self.pad_channels(array).mT, self.registers.shape[0]).mT

    def trim_state(self, array: Array) -> Array:
        return array[..., : self.states, : self.channels]

    def steps(self, x: Array, dt: Array, b: Array, c: Array, restarts: Array | None) -> Step:
        b, c = (pad_last(array, self.registers.shape[0]) for array in (b, c))
        flags = None if restarts is None else restarts.astype(jnp.int32)
        return Step(self.pad_channels(x), self.pad_channels(dt), b, c, flags)

    def run(self, kernel: Callable[..., None], inputs: list[Any], *others: Any, **kw: Any) -> Any:
        """Runs `kernel(program, *refs)`. The first two inputs are `a` and the steps."""

        def body(sequence: Array, block: Array, a_ref: Ref, refs: Step, *rest: object) -> None:
            kernel(_Program(self.registers, sequence, block, a_ref, refs), *rest)

        grid = len(inputs[1].x), self.blocks
        return launch_kernel(self.launch, body, inputs, *others, grid=grid, fast_math=True, **kw)


class _Program:
    """The sequence and the channels that one program takes, and its access to them."""

    def __init__(
        self, registers: Registers, sequence: Array, block: Array, a_ref: Ref, refs: Step
    ) -> None:
        self.registers, self.sequence, self.block, self.refs = registers, sequence, block, refs
        self.length = refs.x.shape[1]
        self.a = self.tile().load(a_ref)

    def tile(self, *leading: Index) -> Block:
        """Returns this program's tile of an array that is `[*leading, N, D]`."""
        height, width = self.registers.shape
        return Block(self.registers, Span(0, height), Span(self.block * width, width), leading)

    def row(self, ref: Ref, time: Array) -> Line:
        """Loads this program's channels at one time. Past the end, they are zeros."""
        line = self.tile().per_column(ref, self.sequence, jnp.minimum(time, self.length - 1))
        if self.length % _BURST == 0:
            return line
        return compute(self.registers, lambda v: jnp.where(time < self.length, v, 0.0), line)

    def step(self, time: Array) -> Step:
        """Loads one step's inputs. A step of zeros leaves the state as it is."""
        x, dt, b, c, restarts = self.refs
        last = jnp.minimum(time, self.length - 1)
        b, c = self.tile().per_row((b, c), self.sequence, last)
        flag = (
            None if restarts is None else jnp.where(time == last, restarts[self.sequence, last], 0)
        )
        return Step(self.row(x, time), self.row(dt, time), b, c, flag)

    def burst(self, start: Array, state: Array) -> tuple[list[Step], list[Array]]:
        """Returns a burst's steps, and the states from before the first to after the last."""
        steps, states = [self.step(start + i) for i in range(_BURST)], [state]
        for step in steps:
            states.append(compute(self.registers, Step.advance, step, states[-1], self.a))
        return steps, states

    def store(self, time: Array, *writes: tuple[Ref, tuple[Index, ...], Line]) -> None:
        """Stores each line at `ref[*leading, sequence, time]`, unless that is past the end."""

        def write() -> None:
            for ref, leading, line in writes:
                self.tile().store_line(ref, *leading, self.sequence, time, line=line)

        pl.when(self.length % _BURST == 0 or time < self.length)(write)

    def bursts(self, chunk: Array, length: int) -> Array:
        """Returns how many bursts of a chunk start before the sequence's end."""
        return lax.div(jnp.minimum(self.length - chunk * length, length) + _BURST - 1, _BURST)


def _scan(
    launch: Launch, state: Array, a: Array, *sequences: *_Sequences
) -> tuple[Array, Array, Any]:
    """Returns the output, the last state and, in training, the first state of each chunk."""
    cut, (count, length) = _Cut(launch, a), chunking(sequences[0].shape[1], CHUNK)

    def kernel(
        program: _Program, first_ref: Ref, y_ref: Ref, last_ref: Ref, firsts_ref: Ref | None
    ) -> None:
        def chunk(index: Array, state: Array) -> Array:
            def burst(number: Array, state: Array) -> Array:
                start = index * length + number * _BURST
                steps, states = program.burst(start, state)
                for i, (step, after) in enumerate(zip(steps, states[1:], strict=True)):
                    y = compute(cut.registers, Step.output, step, after)
                    program.store(start + i, (y_ref, (), y))
                return states[-1]

            if firsts_ref is not None:
                program.tile(index, program.sequence).store(firsts_ref, state)
            # `CHUNK` is a whole number of bursts, so a burst can overrun only the sequence's end.
            return lax.fori_loop(0, program.bursts(index, length), burst, state)

        own = program.tile(program.sequence)
        own.store(last_ref, lax.fori_loop(0, count, chunk, own.load(first_ref)))

    steps, state = cut.steps(*sequences), cut.pad_state(state)
    firsts = ShapeDtypeStruct((count, *state.shape), state.dtype) if launch.training else None
    inputs, outputs = [cut.pad_state(a), steps, state], [like(steps.x), like(state), firsts]
    y, last, firsts = cut.run(kernel, inputs, outputs, name="selective_scan_forward")
    firsts = firsts if firsts is None else cut.trim_state(firsts)
    return y[..., : cut.channels], cut.trim_state(last), firsts


def _scan_back(
    launch: Launch, firsts: Array, dy: Array, dstate: Array, a: Array, *sequences: *_Sequences
) -> tuple[Array, Array, list[Array]]:
    """Returns the gradients of the first state, of `a`, and of `x`, `dt`, `b` and `c`."""
    cut, (count, length) = _Cut(launch, a), chunking(dy.shape[1], CHUNK)
    registers = cut.registers

    def kernel(
        program: _Program,
        firsts_ref: Ref,
        dy_ref: Ref,
        dlast_ref: Ref,
        dfirst_ref: Ref,
        da_ref: Ref,
        gradient_refs: Sequence[Ref],
        marks: Ref,
    ) -> None:
        def chunk(turn: Array, carry: _Pair) -> _Pair:
            # The carry is the gradient of the state after this chunk, and that of `a` so far.
            index = count - 1 - turn
            bursts = program.bursts(index, length)

            def mark(number: Array, state: Array) -> Array:
                # A thread reads back only what it wrote itself, so this needs no barrier.
                registers.store(marks.at[number], state)
                return program.burst(index * length + number * _BURST, state)[1][-1]

            def burst(turn: Array, carry: _Pair) -> _Pair:
                (dstate, da), number = carry, bursts - 1 - turn
                start = index * length + number * _BURST
                steps, states = program.burst(start, registers.load(marks.at[number]))
                seeds = [program.row(dy_ref, start + i) for i in range(_BURST)]
                for i in reversed(range(_BURST)):
                    known = steps[i], states[i], program.a, dstate, seeds[i]
                    dstate, more, parts = compute(registers, Step.pull_back, *known)
                    da += more
                    leading = [(), (), (program.block,), (program.block,)]
                    program.store(start + i, *zip(gradient_refs, leading, parts[:4], strict=True))
                return dstate, da

            lax.fori_loop(0, bursts, mark, program.tile(index, program.sequence).load(firsts_ref))
            return lax.fori_loop(0, bursts, burst, carry)

        own = program.tile(program.sequence)
        dstate, da = lax.fori_loop(0, count, chunk, (own.load(dlast_ref), registers.full(0)))
        own.store(dfirst_ref, dstate)
        own.store(da_ref, da)

    steps, dstate = cut.steps(*sequences), cut.pad_state(dstate)
    # All channels share `b` and `c`, and all sequences share `a`. Each program writes its own part
    # of those gradients, and XLA adds the parts.
    parts = ShapeDtypeStruct((cut.blocks, *steps.b.shape), jnp.float32)
    dstate, da, (dx, ddt, db, dc) = cut.run(
        kernel,
        [cut.pad_state(a), steps, cut.pad_state(firsts), cut.pad_channels(dy), dstate],
        [like(dstate), like(dstate), [like(steps.x), like(steps.dt), parts, parts]],
        shared=[plgpu.SMEM((math.ceil(length / _BURST), *registers.shape), jnp.float32)],
        name="selective_scan_backward",
    )
    rows = [array[..., : cut.channels] for array in (dx, ddt)]
    columns = [array.sum(0)[..., : cut.states] for array in (db, dc)]
    return cut.trim_state(dstate), cut.trim_state(da.sum(0)), [*rows, *columns]


def forward(launch: Launch, *operands: Any) -> tuple[_Pair, tuple[Array]]:
    return selective_scan.forward_with(functools.partial(_scan, launch), *operands)


def backward(launch: Launch, *inputs: Any) -> tuple[Array | None, ...]:
    return selective_scan.backward_with(functools.partial(_scan_back, launch), *inputs)


LOWERING = Lowering(forward, backward, unsupported_reason=unsupported_reason)
