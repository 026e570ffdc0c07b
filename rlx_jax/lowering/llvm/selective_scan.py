"""Mamba's recurrence (Gu and Dao, 2023), with channels along the lanes.

A task takes a block of one sequence's channels through time, with their state in the cache. As in
the common body, the forward keeps the state at the start of each chunk, and the backward runs each
chunk again.
"""

import functools
import operator
from typing import Any, NamedTuple

from jax import Array

from rlx_jax.lowering.common.recurrences import selective_scan as common
from rlx_jax.lowering.common.recurrences.chunks import chunking
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm import machine as machines
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    block_length,
    ceil_div,
    exp,
    fill,
    fma,
    lane_sums,
    loop,
    machine,
    round_up,
    spans,
    splat,
    where,
)
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like

_AHEAD = 8


class Sequences(NamedTuple):
    """What the scan reads at each step."""

    x: Any
    dt: Any
    b: Any
    c: Any
    restarts: Any


def slower_reason(launch: Launch, x: Any, *_: Any) -> str | None:
    is_one_step = x.shape[1] == 1 and not launch.training
    return "for one step, transposing the state costs more than it saves" if is_one_step else None


def _block_width(channels: int) -> int:
    """Several vectors hide the latency of the exponential, as far as the registers allow."""
    target = machines.current()
    return min(target.registers // 8, ceil_div(channels, target.lanes)) * target.lanes


class _Block:
    """Some channels of one sequence. A list of vectors holds one value for each."""

    def __init__(
        self, program: Program, a: Ref, inputs: Sequences, batch: Index, block: Index, width: int
    ) -> None:
        (self.size, channels), lanes, first = a.shape, machine().lanes, block * width
        self.inputs = Sequences(*(ref and ref[batch] for ref in inputs))
        count = block_length(channels, first, width)
        self.spans = [Span.of(first + start, count - start) for start in range(0, width, lanes)]
        """Of the channels, in the call's arrays. In scratch, lanes past the last one hold 0."""
        self.own = [Span(start) for start in range(0, width, lanes)]
        self.new_state = functools.partial(program.private, self.size, width)
        self.rates = self.new_state()
        self.load(self.rates, a)

    def read(self, sequence: Ref, step: Index, ahead: int = _AHEAD) -> list[Value]:
        for span in self.spans:
            sequence.prefetch(step + ahead, span.start)
        return [sequence[step, span] for span in self.spans]

    def write(self, sequence: Ref, step: Index, vectors: list[Value]) -> None:
        for span, vector in zip(self.spans, vectors, strict=True):
            sequence[step, span] = vector

    def load(self, state: Ref, source: Ref) -> None:
        for n in loop(self.size):
            for own, span in zip(self.own, self.spans, strict=True):
                state[n, own] = source[n, span]

    def save(self, target: Ref, state: Ref) -> None:
        for n in loop(self.size):
            self.write(target, n, [state[n, own] for own in self.own])

    def decayed(self, state: Value, decay: Value, step: Index) -> Value:
        """A restart drops the state even if it holds a NaN."""
        restarts = self.inputs.restarts
        return (
            where(splat(restarts[step]).differs(0), 0.0, state * decay)
            if restarts
            else state * decay
        )

    def variables(self) -> list[Variable]:
        return [Variable(splat(0.0)) for _ in self.own]


def _scan(
    program: Program,
    first: Ref,
    a: Ref,
    inputs: Sequences,
    y: Ref,
    last: Ref,
    firsts: Ref | None,
    *,
    width: int,
) -> None:
    steps = y.shape[1]
    chunks, length = chunking(steps, common.CHUNK)
    for batch, index in program.tasks(len(y), ceil_div(y.shape[2], width)):
        block = _Block(program, a, inputs, batch, index, width)
        state, (x, dt, b, c, _) = block.new_state(), block.inputs
        block.load(state, first[batch])
        for chunk in loop(chunks):
            if firsts:
                block.save(firsts[chunk, batch], state)
            start = chunk * length
            for step in loop(start, start + block_length(steps, start, length)):
                dts, outputs = block.read(dt, step), block.variables()
                drives = list(map(operator.mul, dts, block.read(x, step)))
                for n in loop(block.size):
                    gain, weight = b[step, n], c[step, n]
                    for i, own in enumerate(block.own):
                        carried = block.decayed(
                            state[n, own], exp(dts[i] * block.rates[n, own]), step
                        )
                        state[n, own] = new = fma(gain, drives[i], carried)
                        outputs[i].value = fma(weight, new, outputs[i].value)
                block.write(y[batch], step, [output.value for output in outputs])
        block.save(last[batch], state)


class _Chunk:
    """The backward's scratch, and its two sweeps over a chunk's steps."""

    def __init__(self, program: Program, block: _Block, dy: Ref, length: int) -> None:
        self.block, self.dy, lanes = block, dy, machine().lanes
        self.state, self.dstate, self.drates = (block.new_state() for _ in range(3))
        self.decays, self.carried = (program.private(length, *self.state.shape) for _ in range(2))
        self.lane_totals = program.private(round_up(block.size, lanes), lanes)

    def _sum_channels(self, target: Ref) -> None:
        """Finishes the sums over channels, of which `lane_totals` has a vector for each state."""
        for span in spans(self.block.size):
            lines = self.lane_totals.shifted(span.start)
            count = min(machine().lanes, self.block.size)
            target[span] = lane_sums([lines[i, Span(0)] for i in range(count)])

    def advance(self, step: Index, offset: Index, dc: Ref) -> None:
        """Runs a step again, and keeps what `retreat` needs."""
        block, (x, dt, b, _, _) = self.block, self.block.inputs
        dts, dys = block.read(dt, step), block.read(self.dy, step)
        drives = list(map(operator.mul, dts, block.read(x, step)))
        for n in loop(block.size):
            total, gain = splat(0.0), b[step, n]
            for i, own in enumerate(block.own):
                self.decays[offset, n, own] = decay = exp(dts[i] * block.rates[n, own])
                self.carried[offset, n, own] = carried = block.decayed(
                    self.state[n, own], decay, step
                )
                self.state[n, own] = new = fma(gain, drives[i], carried)
                total = fma(new, dys[i], total)
            self.lane_totals[n, Span(0)] = total
        self._sum_channels(dc[step])

    def retreat(self, step: Index, offset: Index, dx: Ref, ddt: Ref, db: Ref) -> None:
        """`common.Step.pull_back`, for one step."""
        block, (x, dt, b, c, _) = self.block, self.block.inputs
        # The chunk before this one is next.
        xs, dts, dys = (block.read(ref, step, -common.CHUNK) for ref in (x, dt, self.dy))
        drives, ddrives, ddts = (
            list(map(operator.mul, dts, xs)),
            block.variables(),
            block.variables(),
        )
        for n in loop(block.size):
            total, gain, weight = splat(0.0), b[step, n], c[step, n]
            for i, own in enumerate(block.own):
                dstate = fma(weight, dys[i], self.dstate[n, own])
                dlog = dstate * self.carried[offset, n, own]
                self.dstate[n, own] = block.decayed(dstate, self.decays[offset, n, own], step)
                self.drates[n, own] = fma(dlog, dts[i], self.drates[n, own])
                ddts[i].value = fma(dlog, block.rates[n, own], ddts[i].value)
                ddrives[i].value = fma(dstate, gain, ddrives[i].value)
                total = fma(dstate, drives[i], total)
            self.lane_totals[n, Span(0)] = total
        self._sum_channels(db[step])
        indices = range(len(block.own))
        block.write(dx, step, [ddrives[i].value * dts[i] for i in indices])
        block.write(ddt, step, [fma(ddrives[i].value, xs[i], ddts[i].value) for i in indices])


def _differentiate(
    program: Program,
    firsts: Ref,
    dy: Ref,
    dlast: Ref,
    a: Ref,
    inputs: Sequences,
    dfirst: Ref,
    da: Ref,
    gradients: Sequences,
    *,
    width: int,
) -> None:
    """`da` has a part for each sequence, and the gradients of `b` and `c` one for each block."""
    steps = dy.shape[1]
    chunks, length = chunking(steps, common.CHUNK)
    for batch, index in program.tasks(*gradients.b.shape[:2]):
        block = _Block(program, a, inputs, batch, index, width)
        chunk, (dx, ddt, db, dc) = (
            _Chunk(program, block, dy[batch], length),
            (ref[batch] for ref in gradients[:4]),
        )
        block.load(chunk.dstate, dlast[batch])
        fill(chunk.drates, 0.0)
        for later in loop(chunks):
            start = (chunks - 1 - later) * length
            count = block_length(steps, start, length)
            block.load(chunk.state, firsts[chunks - 1 - later, batch])
            for offset in loop(count):
                chunk.advance(start + offset, offset, dc[index])
            for done in loop(count):
                offset = count - 1 - done
                chunk.retreat(start + offset, offset, dx, ddt, db[index])
        block.save(dfirst[batch], chunk.dstate)
        block.save(da[batch], chunk.drates)


def forward(launch: Launch, *operands: Any) -> Any:
    def scan(state: Array, a: Array, x: Array, *others: Any) -> Any:
        firsts = floats(chunking(x.shape[1], common.CHUNK)[0], *state.shape)
        return launch_kernel(
            launch,
            _scan,
            (state, a, Sequences(x, *others)),
            (like(x), like(state), firsts if launch.training else None),
            work=x.size * len(a),
            width=_block_width(x.shape[2]),
        )

    return common.forward_with(scan, *operands)


def backward(launch: Launch, *inputs: Any) -> Any:
    def scan(firsts: Array, dy: Array, dstate: Array, a: Array, *sequences: Any) -> Any:
        (x, dt, *_), width = sequences, _block_width(dy.shape[2])
        parts = floats(len(x), ceil_div(x.shape[2], width), x.shape[1], len(a))
        dstate, da, (dx, ddt, db, dc, _) = launch_kernel(
            launch,
            _differentiate,
            (firsts, dy, dstate, a, Sequences(*sequences)),
            (like(dstate), like(dstate), Sequences(like(x), like(dt), parts, parts, None)),
            work=3 * x.size * len(a),
            width=width,
        )
        return dstate, da.sum(0), [dx, ddt, db.sum(1), dc.sum(1)]

    return common.backward_with(scan, *inputs)


LOWERING = Lowering(forward, backward, slower_reason=slower_reason)
