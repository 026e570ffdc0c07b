"""Mamba-2 and the gated delta rule, a step at a time, with the state's columns along the lanes.

A step costs three or four multiplications for each element of the state, which is no more than a
chunk's matmuls cost. The state stays in the cache, and no column of it depends on another. The
backward runs each chunk again, for a block of columns at a time. It keeps the states of a stretch,
which is as many steps as fit in the cache, and so first finds the state before each stretch.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.recurrences import delta_net, mamba2
from rlx_jax.lowering.common.recurrences.chunks import chunking
from rlx_jax.lowering.common.recurrences.linear_attention import Steps, chunk_length
from rlx_jax.lowering.contract import Launch, Lowering, NativeBody
from rlx_jax.lowering.llvm import machine as machines
from rlx_jax.lowering.llvm import selective_scan
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    block_length,
    ceil_div,
    copy,
    exp,
    fill,
    fma,
    lane_sum,
    lane_sums,
    loop,
    machine,
    round_up,
    spans,
    splat,
    when,
    where,
)
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like

_AHEAD = 4  # Steps are prefetched this far ahead, since one head's rows lie far apart.
_KEPT_ELEMENTS = 2**16  # The states of a stretch take 256 KiB.
_VECTORS = 4  # A block has this many, whose sums hide each other's latency.


class _Block:
    """Some columns of one head's state, and the step that is being taken.

    A list of vectors holds one value for each column.
    """

    def __init__(
        self, program: Program, steps: Steps, place: tuple[Index, Index], width: int, is_delta: bool
    ) -> None:
        batch, head = place
        self.is_delta, self.width, self.size = is_delta, width, steps.key.shape[3]
        self.restarts = steps.restarts and steps.restarts[batch]
        self.value, self.query, self.key, self.gate = (
            _of_head(ref, batch, head) for ref in steps[:4]
        )
        self.betas = steps.beta[batch].T[head]
        self.own = [Span(start) for start in range(0, width, machine().lanes)]
        """These index the block's columns in scratch, where those past the last one hold 0."""
        self.state = program.private(self.size, width)
        self.rows = program.private(3, self.size)
        """The step's query, key and decay in float32, from which each element is broadcast."""
        self.scale = self.size**-0.5 if is_delta else 1.0

    def move_to(self, first: Index) -> None:
        """Makes this the block that starts at column `first`."""
        count = block_length(self.value.shape[1], first, self.width)
        self.spans = [Span.of(first + own.start, count - own.start) for own in self.own]

    def load(self, state: Ref, source: Ref) -> None:
        for n in loop(self.size):
            for own, span in zip(self.own, self.spans, strict=True):
                state[n, own] = source[n, span]

    def save(self, target: Ref, state: Ref) -> None:
        for n in loop(self.size):
            self.write(target, n, [state[n, own] for own in self.own])

    def read(self, sequence: Ref, step: Index) -> list[Value]:
        for span in self.spans:
            sequence.prefetch(step + _AHEAD, span.start)
        return [sequence[step, span] for span in self.spans]

    def write(self, sequence: Ref, step: Index, vectors: list[Value]) -> None:
        for span, vector in zip(self.spans, vectors, strict=True):
            sequence[step, span] = vector

    def variables(self) -> list[Variable]:
        return [Variable(splat(0.0)) for _ in self.own]

    def clear_at_restart(self, state: Ref, step: Index) -> None:
        if self.restarts:
            with when(self.restarts[step]):
                fill(state, 0.0)

    def begin(self, step: Index) -> Callable[[Index], Value]:
        """Loads a step's query and key, and returns the function that gives each row's decay."""
        has_one_gate = self.gate.shape[1] == 1
        for span in spans(self.size):
            self.query.prefetch(step + _AHEAD, span.start)
            self.key.prefetch(step + _AHEAD, span.start)
            self.rows[0, span] = self.query[step, span] * self.scale
            self.rows[1, span] = self.key[step, span]
            if not has_one_gate:
                self.rows[2, span] = exp(self.gate[step, span])
        if not has_one_gate:
            return lambda n: self.rows[2, n]
        decay = exp(splat(self.gate[step, 0]))
        return lambda n: decay

    def advance(
        self, step: Index, visit: Callable[[Index, list[Value], list[Value]], None]
    ) -> list[Value]:
        """Takes a step, and returns its value less any prediction.

        `visit` gets each row's number, the row after the decay, and the row after the write.
        """
        self.clear_at_restart(self.state, step)
        decay, errors = self.begin(step), self.read(self.value, step)
        if self.is_delta:
            predicted = self.variables()
            for n in loop(self.size):
                weight = decay(n) * self.rows[1, n]
                for total, own in zip(predicted, self.own, strict=True):
                    total.value = fma(self.state[n, own], weight, total.value)
            errors = [value - p.value for value, p in zip(errors, predicted, strict=True)]
        written = [error * self.betas[step] for error in errors]
        for n in loop(self.size):
            key, factor = self.rows[1, n], decay(n)
            carried = [self.state[n, own] * factor for own in self.own]
            new = [fma(key, *pair) for pair in zip(written, carried, strict=True)]
            for own, vector in zip(self.own, new, strict=True):
                self.state[n, own] = vector
            visit(n, carried, new)
        return errors

    def output(self, step: Index) -> list[Value]:
        """Takes a step, and returns its output."""
        totals = self.variables()

        def read_out(n: Index, carried: list[Value], new: list[Value]) -> None:
            query = self.rows[0, n]
            for total, vector in zip(totals, new, strict=True):
                total.value = fma(query, vector, total.value)

        self.advance(step, read_out)
        return [total.value for total in totals]


def _of_head(sequence: Ref, batch: Index, head: Index) -> Ref:
    """Returns one head's `[T, size]` view. An array with a single head serves them all."""
    return sequence[batch].transpose(1, 0, 2)[head if sequence.shape[2] > 1 else 0]


def _dot(left: list[Value], right: list[Value]) -> Value:
    total = left[0] * right[0]
    for pair in zip(left[1:], right[1:], strict=True):
        total = fma(*pair, total)
    return total


def _scan(
    program: Program,
    first: Ref,
    steps: Steps,
    y: Ref,
    last: Ref,
    firsts: Ref | None,
    *,
    width: int,
    is_delta: bool,
) -> None:
    """Generates the forward. `firsts` gets each chunk's first state, if a backward needs it."""
    count = y.shape[1]
    chunks, length = chunking(count, chunk_length(steps, is_delta=is_delta))
    for batch, head, index in program.tasks(*first.shape[:2], ceil_div(y.shape[3], width)):
        block = _Block(program, steps, (batch, head), width, is_delta)
        block.move_to(index * width)
        block.load(block.state, first[batch, head])
        for chunk in loop(chunks):
            if firsts:
                block.save(firsts[chunk, batch, head], block.state)
            start = chunk * length
            for step in loop(start, start + block_length(count, start, length)):
                block.write(_of_head(y, batch, head), step, block.output(step))
        block.save(last[batch, head], block.state)


class _Stretch:
    """The backward's scratch, and its two sweeps over a stretch of steps."""

    def __init__(self, program: Program, block: _Block, dy: Ref, to: Steps, length: int) -> None:
        self.block, self.dy, self.to, lanes = block, dy, to, machine().lanes
        self.dstate = program.private(*block.state.shape)
        self.carried = program.private(length, *block.state.shape)
        self.errors = program.private(length, block.width)
        # Sums over the columns wait here, so that `lane_sums` can take several at once.
        self.lane_totals = program.private(2, round_up(block.size, lanes), lanes)

    def _add(self, target: Ref, index: Any, value: Value, first: Index) -> None:
        """Adds to a sum over the blocks, which holds garbage before the block of column 0."""
        target[index] = where(first > 0, target[index], 0.0) + value

    def _sum_columns(self, target: Ref, totals: Ref, first: Index, scale: float = 1.0) -> None:
        for span in spans(self.block.size):
            lines, count = totals.shifted(span.start), min(machine().lanes, self.block.size)
            sums = lane_sums([lines[i, Span(0)] for i in range(count)])
            self._add(target, span, sums * scale, first)

    def take_back(self, start: Index, count: Index, first: Index) -> None:
        """Differentiates some steps, given the state before them and its gradient after them."""
        for offset in loop(count):
            self._advance(start + offset, offset, first)
        for done in loop(count):
            self._retreat(start + (count - 1 - done), count - 1 - done, first)

    def _advance(self, step: Index, offset: Index, first: Index) -> None:
        """Takes a step again, keeps what `_retreat` needs, and finds the query's gradient."""
        block = self.block
        dys = block.read(self.dy, step)

        def keep(n: Index, carried: list[Value], new: list[Value]) -> None:
            for own, vector in zip(block.own, carried, strict=True):
                self.carried[offset, n, own] = vector
            self.lane_totals[0, n, Span(0)] = _dot(new, dys)

        for own, error in zip(block.own, block.advance(step, keep), strict=True):
            self.errors[offset, own] = error
        self._sum_columns(self.to.query[step], self.lane_totals[0], first, block.scale)

    def _retreat(self, step: Index, offset: Index, first: Index) -> None:
        """Turns the gradient of the state after a step into that of the state before it."""
        block, dstate, to = self.block, self.dstate, self.to
        decay, dys, sums = block.begin(step), block.read(self.dy, step), block.variables()
        for n in loop(block.size):
            query, key = block.rows[0, n], block.rows[1, n]
            for own, dy, total in zip(block.own, dys, sums, strict=True):
                dstate[n, own] = vector = fma(query, dy, dstate[n, own])
                total.value = fma(key, vector, total.value)
        beta, errors = block.betas[step], [self.errors[offset, own] for own in block.own]
        written, dvalues = [e * beta for e in errors], [total.value * beta for total in sums]
        block.write(to.value, step, dvalues)
        self._add(to.beta, step, lane_sum(_dot([total.value for total in sums], errors)), first)

        has_one_gate, dgate = to.gate.shape[1] == 1, Variable(splat(0.0))
        for n in loop(block.size):
            key, factor = block.rows[1, n], decay(n)
            row = [dstate[n, own] for own in block.own]
            carried = [self.carried[offset, n, own] for own in block.own]
            dkey = _dot(row, written)
            if block.is_delta:  # The prediction read the key and the state too.
                dkey -= _dot(carried, dvalues)
                row = [fma(-key, *pair) for pair in zip(dvalues, row, strict=True)]
            self.lane_totals[0, n, Span(0)] = dkey
            if has_one_gate:
                dgate.value += _dot(row, carried)
            else:
                self.lane_totals[1, n, Span(0)] = _dot(row, carried)
            for own, vector in zip(block.own, row, strict=True):
                dstate[n, own] = vector * factor
        self._sum_columns(to.key[step], self.lane_totals[0], first)
        if has_one_gate:
            self._add(to.gate, (step, 0), lane_sum(dgate.value), first)
        else:
            self._sum_columns(to.gate[step], self.lane_totals[1], first)
        block.clear_at_restart(dstate, step)


def _differentiate(
    program: Program,
    firsts: Ref,
    dy: Ref,
    dlast: Ref,
    steps: Steps,
    dfirst: Ref,
    gradients: Steps,
    *,
    width: int,
    is_delta: bool,
) -> None:
    """Generates the backward. A task takes all of a head's blocks, as they add to the same sums."""
    count = dy.shape[1]
    chunks, length = chunking(count, chunk_length(steps, is_delta=is_delta))
    for batch, head in program.tasks(*dlast.shape[:2]):
        block = _Block(program, steps, (batch, head), width, is_delta)
        own = [_of_head(ref, batch, head) for ref in gradients[:4]]
        to = Steps._make([*own, gradients.beta[batch].T[head], None])
        short = min(max(_KEPT_ELEMENTS // (block.size * width), 4), length)
        stretch = _Stretch(program, block, _of_head(dy, batch, head), to, short)
        befores = program.private(ceil_div(length, short), block.size, width)
        for first in loop(0, dy.shape[3], width):
            block.move_to(first)
            block.load(stretch.dstate, dlast[batch, head])
            for later in loop(chunks):
                start = (chunks - 1 - later) * length
                taken = block_length(count, start, length)
                parts = ceil_div(taken, short)
                block.load(block.state, firsts[chunks - 1 - later, batch, head])
                for part in loop(parts - 1):
                    copy(befores[part], block.state, block.size, width)
                    for offset in loop(short):
                        block.advance(start + part * short + offset, lambda *_: None)
                for done in loop(parts):
                    part = parts - 1 - done
                    with when(done > 0):
                        copy(block.state, befores[part], block.size, width)
                    stretch.take_back(
                        start + part * short, block_length(taken, part * short, short), first
                    )
            block.save(dfirst[batch, head], stretch.dstate)


@dataclasses.dataclass(frozen=True)
class _Scan:
    """Implements `linear_attention.Scan`."""

    launch: Launch
    is_delta: bool

    def forward(self, state: Array, steps: Steps) -> tuple[Array, Array, Array]:
        longest = chunk_length(steps, is_delta=self.is_delta)
        firsts = floats(chunking(steps.value.shape[1], longest)[0], *state.shape)
        # The delta rule's output has the query's dtype, and Mamba-2's the value's.
        y = like(steps.value, steps.query.dtype if self.is_delta else None)
        results = y, like(state), firsts if self.launch.training else None
        return self._run(_scan, (state, steps), results, steps)

    def backward(
        self, state: Array, steps: Steps, firsts: Array, dy: Array, dlast: Array
    ) -> tuple[Array, Steps]:
        # No two tasks may add to one element, so a shared query or key has a gradient in each head.
        rows = floats(*steps.beta.shape, steps.key.shape[3])
        gates = (like(array, jnp.float32) for array in (steps.gate, steps.beta))
        results = like(state), Steps(like(steps.value), rows, rows, *gates)
        dstate, found = self._run(_differentiate, (firsts, dy, dlast, steps), results, steps)
        if steps.key.shape[2] == 1:
            query, key = (array.sum(2, keepdims=True) for array in (found.query, found.key))
            found = found._replace(query=query, key=key)
        return dstate, found

    def _run(self, body: Callable[..., None], operands: Any, results: Any, steps: Steps) -> Any:
        lanes = machines.current().lanes
        width = min(ceil_div(steps.value.shape[3], lanes), _VECTORS) * lanes
        work = steps.value.size * steps.key.shape[3] // 4
        options = {"width": width, "is_delta": self.is_delta}
        return launch_kernel(self.launch, body, operands, results, work=work, **options)


def _passes(common: ModuleType, *, is_delta: bool) -> list[NativeBody]:
    def run(role: Callable[..., Any], launch: Launch, *inputs: Any) -> Any:
        return role(_Scan(launch, is_delta), *inputs)

    return [functools.partial(run, role) for role in (common.forward_with, common.backward_with)]


MAMBA2 = Lowering(*_passes(mamba2, is_delta=False), slower_reason=selective_scan.slower_reason)
DELTA_NET = Lowering(*_passes(delta_net, is_delta=True))
