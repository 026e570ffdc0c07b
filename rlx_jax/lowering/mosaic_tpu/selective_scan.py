"""Mamba's recurrence (Gu and Dao, 2023, arXiv:2312.00752).

The grid is sequences by blocks of channels by chunks of time, and the state stays in VMEM from
chunk to chunk. The forward saves only each chunk's first state, from which the backward runs the
chunk again into scratch memory.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.lowering.common.numerics import pad_last
from rlx_jax.lowering.common.recurrences import selective_scan
from rlx_jax.lowering.common.recurrences.chunks import chunking, pad_time
from rlx_jax.lowering.common.recurrences.selective_scan import CHUNK, Step
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked
from rlx_jax.lowering.pallas import Ref
from rlx_jax.policy.configs import grid

_WIDEST = 512
_LARGEST_STATE = 128

_Sequences = tuple[Array, Array, Array, Array, Array | None]
"""The operands that have a time axis: `x`, `dt`, `b`, `c` and `restarts`."""


def unsupported_reason(
    launch: Launch, x: ShapeDtypeStruct, dt: ShapeDtypeStruct, a: ShapeDtypeStruct, *others: object
) -> str | None:
    if a.shape[1] > _LARGEST_STATE:
        return f"a chunk's states of {a.shape[1]} do not fit in VMEM; the most is {_LARGEST_STATE}"
    return None


class _Grid:
    """Cuts arrays into the grid's blocks. A method that is given no array describes an output.

    Arrays are padded to whole blocks with zeros, and a step of zeros leaves the state as it is.
    They are made float32, because a single row cannot be read from a 16-bit block.
    """

    def __init__(self, launch: Launch, x: Array, a: Array, *, backwards: bool) -> None:
        (self.batch, self.steps, self.channels), self.size = x.shape, len(a)
        self.count, self.length = chunking(self.steps, CHUNK)
        # A larger state gets fewer channels, since the backward keeps a whole chunk of states.
        widest = launch.config.size("channels", _WIDEST if self.size <= 32 else blocks.LANES)
        self.width = min(self.channels, max(widest, blocks.LANES))
        self.shape = (self.batch, pl.cdiv(self.channels, self.width), self.count)
        self.chunk = (lambda k: self.count - 1 - k) if backwards else (lambda k: k)

    def new(self, *shape: int) -> ShapeDtypeStruct:
        """Returns the type of an output with this shape, and then an axis of padded channels."""
        return ShapeDtypeStruct((*shape, self.shape[1] * self.width), jnp.float32)

    def widen(self, array: Array) -> Array:
        """Converts an array to float32, and pads its channels to whole blocks."""
        return pad_last(array.astype(jnp.float32), self.shape[1] * self.width)

    def rows(self, array: Array | None = None) -> Blocked:
        """Cuts a `[batch, time, channels]` array, in which a step is a row."""
        steps = self.count * self.length
        whole = self.new(self.batch, steps) if array is None else self.widen(pad_time(array, steps))
        return Blocked(
            whole, (None, self.length, self.width), lambda i, j, k: (i, self.chunk(k), j)
        )

    def columns(self, array: Array) -> Blocked:
        """Cuts a `[batch, time, N]` array, transposed so that a step is a column."""
        whole = pad_time(array.astype(jnp.float32), self.count * self.length)
        whole = whole.reshape(self.batch, self.count, self.length, self.size).mT
        return Blocked(
            whole, (None, None, self.size, self.length), lambda i, j, k: (i, self.chunk(k), 0, 0)
        )

    def state(self, array: Array | None = None) -> Blocked:
        """Cuts a `[batch, N, channels]` state, whose block is the same for every chunk."""
        whole = self.new(self.batch, self.size) if array is None else self.widen(array)
        return Blocked(whole, (None, self.size, self.width), lambda i, j, k: (i, 0, j))

    def firsts(self, array: Array | None = None) -> Blocked:
        """Cuts the chunks' first states, which are `[chunks, batch, N, channels]`."""
        whole = self.new(self.count, self.batch, self.size) if array is None else self.widen(array)
        return Blocked(
            whole, (None, None, self.size, self.width), lambda i, j, k: (self.chunk(k), i, 0, j)
        )

    def inputs(
        self, a: Array, x: Array, dt: Array, b: Array, c: Array, restarts: Array | None
    ) -> list[Blocked | Step]:
        """Cuts the inputs that both kernels take first: `a`, and the sequences as a `Step`."""
        flags = (
            None
            if restarts is None
            else self.columns(jnp.broadcast_to(restarts[..., None], b.shape))
        )
        steps = Step(self.rows(x), self.rows(dt), self.columns(b), self.columns(c), flags)
        return [Blocked(self.widen(a), (self.size, self.width), lambda i, j, k: (0, j)), steps]

    def unpad(self, rows: Array) -> Array:
        return rows[:, : self.steps, : self.channels]


def _is_now(ref: Ref, time: Array) -> Array:
    """Returns a mask of the column for `time`, in a block that has time along its lanes."""
    return lax.broadcasted_iota(jnp.int32, ref.shape, 1) == time


def _step(refs: Step, time: Array) -> Step:
    """Loads the inputs of one step of a chunk."""

    def column(ref: Ref) -> Array:
        # A lane cannot be sliced at a traced index, so a masked sum picks the column.
        return jnp.where(_is_now(ref, time), ref[...], 0.0).sum(1, keepdims=True)

    x, dt = (ref[pl.ds(time, 1), :] for ref in refs[:2])
    # The flags are broadcast as floats, because Mosaic cannot broadcast booleans.
    flags = None if refs.restarts is None else column(refs.restarts) + jnp.zeros_like(x)
    return Step(x, dt, column(refs.b), column(refs.c), flags)


def _scan(
    launch: Launch, state: Array, a: Array, *sequences: *_Sequences
) -> tuple[Array, Array, Array]:
    """Returns the output, the last state, and the first state of each chunk."""
    grid = _Grid(launch, sequences[0], a, backwards=False)

    def kernel(
        a_ref: Ref, refs: Step, first_ref: Ref, y_ref: Ref, state_ref: Ref, firsts_ref: Ref
    ) -> None:
        @pl.when(pl.program_id(2) == 0)
        def begin() -> None:
            state_ref[...] = first_ref[...]

        def advance(time: Array, state: Array) -> Array:
            step = _step(refs, time)
            state = step.advance(state, a_ref[...])
            y_ref[pl.ds(time, 1), :] = step.output(state)
            return state

        # The state's output block does not depend on the chunk, so it still holds what the last
        # chunk left.
        firsts_ref[...] = state_ref[...]
        state_ref[...] = lax.fori_loop(0, grid.length, advance, state_ref[...])

    y, state, firsts = blocks.launch_kernel(
        launch,
        kernel,
        [*grid.inputs(a, *sequences), grid.state(state)],
        [grid.rows(), grid.state(), grid.firsts()],
        name="selective_scan_forward",
        grid=grid.shape,
        accumulates=True,
    )
    kept = slice(grid.channels)
    return grid.unpad(y).astype(sequences[0].dtype), state[..., kept], firsts[..., kept]


def _scan_back(
    launch: Launch, firsts: Array, dy: Array, dstate: Array, a: Array, *sequences: *_Sequences
) -> tuple[Array, Array, list[Array]]:
    """Returns the gradients of the first state, of `a`, and of `x`, `dt`, `b` and `c`."""
    grid = _Grid(launch, dy, a, backwards=True)

    def kernel(
        a_ref: Ref,
        refs: Step,
        first_ref: Ref,
        dy_ref: Ref,
        dlast_ref: Ref,
        dstate_ref: Ref,
        da_ref: Ref,
        row_refs: Sequence[Ref],
        column_refs: Sequence[Ref],
        states_ref: Ref,
    ) -> None:
        @pl.when(pl.program_id(2) == 0)
        def begin() -> None:
            dstate_ref[...], da_ref[...] = dlast_ref[...], jnp.zeros(da_ref.shape, da_ref.dtype)

        def advance(time: Array, state: Array) -> Array:
            states_ref[time] = state
            return _step(refs, time).advance(state, a_ref[...])

        def retreat(turn: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            # The carry is the gradient of the state after this step, that of `a` so far, and those
            # of the chunk's `b` and `c`, which gain a column at each step.
            (dstate, da, *columns), time = carry, grid.length - 1 - turn
            now = pl.ds(time, 1), slice(None)
            dstate, more, parts = _step(refs, time).pull_back(
                states_ref[time], a_ref[...], dstate, dy_ref[now]
            )
            row_refs[0][now], row_refs[1][now] = parts[:2]
            pairs = zip(parts[2:4], columns, strict=True)
            return dstate, da + more, *(jnp.where(_is_now(refs.b, time), *pair) for pair in pairs)

        # The first loop records the state before each step, and the second reads those in reverse.
        lax.fori_loop(0, grid.length, advance, first_ref[...])
        carry = dstate_ref[...], da_ref[...], *[jnp.zeros(refs.b.shape, jnp.float32)] * 2
        results = lax.fori_loop(0, grid.length, retreat, carry)
        for ref, result in zip((dstate_ref, da_ref, *column_refs), results, strict=True):
            ref[...] = result

    # All channels share `b` and `c`. Each block of them writes its own part of those gradients, and
    # XLA adds the parts.
    shared = Blocked(
        ShapeDtypeStruct((*grid.shape, grid.size, grid.length), jnp.float32),
        (None, None, None, grid.size, grid.length),
        lambda i, j, k: (i, j, grid.chunk(k), 0, 0),
    )
    states = (grid.length, grid.size, grid.width)
    dstate, da, rows, columns = blocks.launch_kernel(
        launch,
        kernel,
        [*grid.inputs(a, *sequences), grid.firsts(firsts), grid.rows(dy), grid.state(dstate)],
        [grid.state(), grid.state(), [grid.rows()] * 2, [shared] * 2],
        name="selective_scan_backward",
        grid=grid.shape,
        scratch=[pltpu.VMEM(states, jnp.float32)],
        accumulates=True,
    )
    summed = [c.sum(1).mT.reshape(grid.batch, -1, grid.size)[:, : grid.steps] for c in columns]
    kept = slice(grid.channels)
    return dstate[..., kept], da.sum(0)[..., kept], [*map(grid.unpad, rows), *summed]


def forward(launch: Launch, *operands: Any) -> tuple[tuple[Array, Array], tuple[Array]]:
    return selective_scan.forward_with(functools.partial(_scan, launch), *operands)


def backward(launch: Launch, *inputs: Any) -> tuple[Array | None, ...]:
    return selective_scan.backward_with(functools.partial(_scan_back, launch), *inputs)


LOWERING = Lowering(
    forward, backward, unsupported_reason=unsupported_reason, configs=grid(channels=(256, 1024))
)
