"""Mamba's recurrence (Gu and Dao, 2023), with channels along the lanes.

A task takes a block of one sequence's channels through time, with their state in the cache. As in
the common body, the forward keeps the state at the start of each chunk, and the backward runs each
chunk again.
"""

import functools
import operator
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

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

_AHEAD = 8  # Steps are prefetched this far ahead, since a block's rows lie far apart.


class Sequences(NamedTuple):
    """What the scan reads at each step, as arrays, types or `Ref`s. `restarts` may be None."""

    x: Any
    dt: Any
    b: Any
    c: Any
    restarts: Any


def slower_reason(launch: Launch, x: ShapeDtypeStruct, *_: object) -> str | None:
    is_one_step = x.shape[1] == 1 and not launch.training
    return "for one step, transposing the state costs more than it saves" if is_one_step else None


def _block_width(channels: int) -> int:
    """Returns how many channels a task takes."""
    target = machines.current()
    # Several vectors hide the latency of the exponential, as far as the registers allow.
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
        """These index the block's channels in the call's arrays."""
        self.own = [Span(start) for start in range(0, width, lanes)]
        """These index them in scratch, where the lanes past the last channel hold 0."""
        self.new_state = functools.partial(program.private, self.size, width)
        self.rates = self.new_state()
        self.load(self.rates, a)

    def read(self, sequence: Ref, step: Index, ahead: int = _AHEAD) -> list[Value]:
        """Loads the block's channels at one step, and prefetches those `ahead` steps later."""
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

    def apply_decay(self, state: Value, decay: Value, step: Index) -> Value:
        """Returns `state * decay`, or 0 at a restart, even if the state holds a NaN."""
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
    """Generates the forward. `firsts` gets each chunk's first state, if a backward needs it."""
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
                    # `b` and `c` are scalars here, so the sum over the states never crosses lanes.
                    gain, weight = b[step, n], c[step, n]
                    for i, own in enumerate(block.own):
                        carried = block.apply_decay(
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
        # Keeping each step's decay spares the second sweep the exponentials.
        self.decays, self.carried = (program.private(length, *self.state.shape) for _ in range(2))
        # The gradients of `b` and `c` are sums across lanes. They wait here, so that `lane_sums`
        # can take several at once.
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
                self.carried[offset, n, own] = carried = block.apply_decay(
                    self.state[n, own], decay, step
                )
                self.state[n, own] = new = fma(gain, drives[i], carried)
                total = fma(new, dys[i], total)
            self.lane_totals[n, Span(0)] = total
        self._sum_channels(dc[step])

    def retreat(self, step: Index, offset: Index, dx: Ref, ddt: Ref, db: Ref) -> None:
        """Takes the gradients back through one step, as `common.Step.pull_back` does."""
        block, (x, dt, b, c, _) = self.block, self.block.inputs
        # The chunk before this one is next, so that is what to prefetch.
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
                self.dstate[n, own] = block.apply_decay(dstate, self.decays[offset, n, own], step)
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
    """Generates the backward."""
    steps = dy.shape[1]
    chunks, length = chunking(steps, common.CHUNK)
    # No two tasks may add to one element. So `da` has a part for each sequence, the gradients of
    # `b` and `c` have one for each block, and XLA adds the parts up.
    for batch, index in program.tasks(*gradients.b.shape[:2]):
        block = _Block(program, a, inputs, batch, index, width)
        chunk, (dx, ddt, db, dc) = (
            _Chunk(program, block, dy[batch], length),
            (ref[batch] for ref in gradients[:4]),
        )
        block.load(chunk.dstate, dlast[batch])
        fill(chunk.drates, 0.0)
        # Chunks go from last to first. `dstate` always holds the gradient of the state after the
        # step that is next to be taken back.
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


def forward(launch: Launch, *operands: Any) -> common.Results:
    def scan(state: Array, a: Array, x: Array, *others: Array | None) -> tuple[Array, Array, Array]:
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


def backward(launch: Launch, *inputs: object) -> tuple[Array | None, ...]:
    def scan(
        firsts: Array,
        dy: Array,
        dstate: Array,
        a: Array,
        x: Array,
        dt: Array,
        *others: Array | None,
    ) -> tuple[Array, Array, list[Array]]:
        width = _block_width(dy.shape[2])
        parts = floats(len(x), ceil_div(x.shape[2], width), x.shape[1], len(a))
        dstate, da, (dx, ddt, db, dc, _) = launch_kernel(
            launch,
            _differentiate,
            (firsts, dy, dstate, a, Sequences(x, dt, *others)),
            (like(dstate), like(dstate), Sequences(like(x), like(dt), parts, parts, None)),
            work=3 * x.size * len(a),
            width=width,
        )
        return dstate, da.sum(0), [dx, ddt, db.sum(1), dc.sum(1)]

    return common.backward_with(scan, *inputs)


LOWERING = Lowering(forward, backward, slower_reason=slower_reason)
