"""Matmuls of a few float32 rows with a large matrix, as in decoding.

They are bound by memory, so the weights are never packed. Each is read once, in its own dtype and
in the order in which it is stored, for all the rows together.
"""

import numpy as np

from rlx_jax.lowering.llvm.gemm import FinishRow
from rlx_jax.lowering.llvm.language import (
    PADDING,
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    block_length,
    ceil_div,
    fma,
    lane_sums,
    loop,
    machine,
    minimum,
    round_up,
    spans,
    splat,
)
from rlx_jax.policy.configs import Config

_AHEAD_BYTES = 1024  # Each stream of weights is prefetched this far ahead.
_IN_FLIGHT_BYTES = 8192  # All the streams together are prefetched no further than this.
_TASK_BYTES = 2**17  # Work is split into tasks of no less than about this many bytes of weights.
_SUMS = 2**15  # A task has at most this many sums, so that they stay in the second-level cache.


def few_rows(program: Program, x: Ref, weights: Ref, finish: FinishRow, config: Config) -> None:
    """Adds the stages that finish `x @ weights`, where `weights` may be a transposed view."""
    task_size = config.size("task_bytes", _TASK_BYTES) // weights.dtype.itemsize
    if weights.strides[1] == 1 and weights.shape[1] > 1:
        _weighted_rows(program, x, weights, finish, task_size)
    else:
        _inner_products(program, x, weights.T, finish, task_size)


def _streams(rows: int) -> int:
    """Returns how many rows of `[in, out]` weights to read side by side.

    More of them mean fewer loads and stores of the sums, and more for the hardware to fetch ahead.
    The numbers were measured on Zen 5 and Ice Lake.
    """
    if machine().cpu.startswith("znver"):
        return 4 if rows <= 4 else 8
    return 16


def _weighted_rows(
    program: Program, x: Ref, weights: Ref, finish: FinishRow, task_size: int
) -> None:
    """Multiplies by `[in, out]` weights, as a weighted sum of their rows.

    Tasks split the depth, and a second stage adds their sums in order.
    """
    (rows, depth), width = x.shape, weights.shape[1]
    streams = _streams(rows)
    columns = round_up(ceil_div(width, ceil_div(rows * width, _SUMS)), 32)
    across = ceil_div(width, columns)
    # Splitting the depth changes the order of the sums, so it goes by `slots` and not `cores`.
    wanted = min(ceil_div(depth * columns, task_size), ceil_div(2 * program.slots, across))
    # A part is at least 8 times as deep as `x` has rows, so its sums are far fewer than its
    # weights.
    steps = round_up(max(ceil_div(depth, wanted), 8 * rows), streams)
    partial = program.shared(ceil_div(depth, steps), rows, across * columns + PADDING)

    for part, block in program.tasks(len(partial), across):
        start, first = part * steps, block * columns
        count, live = block_length(width, first, columns), block_length(depth, start, steps)
        sums = partial[part].shifted(0, first)
        for row in loop(rows):
            for span in spans(columns):
                sums[row, span] = 0.0
        # Several rows of the weights are read side by side. Each is the next of a long run, which
        # the hardware learns to fetch ahead.
        run = live // streams
        for step in loop(start, start + run):
            _add_rows(
                sums, x, weights.shifted(0, first), [step + i * run for i in range(streams)], count
            )
        if depth % streams:
            for step in loop(start + run * streams, start + live):
                _add_rows(sums, x, weights.shifted(0, first), [step], count)

    program.barrier()
    for block in program.tasks(across):
        first = block * columns
        count, totals = block_length(width, first, columns), program.private(columns)
        for row in loop(rows):
            for span in spans(columns):
                total = Variable(splat(0.0))
                for part in loop(len(partial)):
                    total.value += partial[part, row, span + first]
                totals[span] = total.value
            finish(row, first, count, totals)


def _add_rows(sums: Ref, x: Ref, weights: Ref, steps: list[Index], columns: Index) -> None:
    """Adds `x[:, steps] @ weights[steps, :columns]`."""
    # Side by side, the factors need one address between them.
    factors = Ref.on_stack(np.float32, len(x), len(steps))
    for row in loop(len(x)):
        for index, step in enumerate(steps):
            factors[row, index] = x[row, step]
    lines = [weights[step] for step in steps]
    ahead = min(_AHEAD_BYTES, _IN_FLIGHT_BYTES // len(steps)) // weights.dtype.itemsize
    for span in spans(columns):
        totals = [sums[row, Span(span.start)] for row in range(len(x))]
        for index, line in enumerate(lines):
            line.prefetch(span.start + ahead)
            vector = line[span]
            totals = [fma(factors[row, index], vector, total) for row, total in enumerate(totals)]
        for row, total in enumerate(totals):
            sums[row, Span(span.start)] = total


def _inner_products(
    program: Program, x: Ref, weights: Ref, finish: FinishRow, task_size: int
) -> None:
    """Multiplies by `[out, in]` weights, as dot products of rows. Tasks split the outputs."""
    (rows, depth), width, lanes = x.shape, len(weights), machine().lanes
    # Tasks are long, for the sake of their streams, unless that would leave a core idle.
    shared_out = max(ceil_div(width, 4 * program.cores), task_size // depth)
    columns = round_up(min(ceil_div(8 * task_size, depth), shared_out, _SUMS // rows, width), 16)
    for block in program.tasks(ceil_div(width, columns)):
        first = block * columns
        count, sums = block_length(width, first, columns), program.private(rows, columns + lanes)
        inner_products(sums, x, weights.shifted(first), count, streaming=True)
        for row in loop(rows):
            finish(row, first, count, sums[row])


def inner_products(
    sums: Ref, x: Ref, others: Ref, count: Index, *, streaming: bool = False
) -> None:
    """Sets `sums[i, j]` to `x[i] · others[j]`, for `j < count`. A row needs a vector to spare.

    Several of `others` are read side by side. They are neighbours, or with `streaming` each is the
    next of a long run, which main memory delivers faster.
    """
    (rows, depth), registers = x.shape, machine().registers
    # The sums of `height` rows against `group` others take at most half the registers.
    height = ceil_div(rows, ceil_div(rows, registers // 8))
    group = min(machine().lanes, 8 if height == 1 else 4)
    steps = (count + (group - 1)) // group
    ahead = _AHEAD_BYTES // others.dtype.itemsize if streaming else group * others.strides[0]
    for step in loop(steps):
        places = [step + j * steps if streaming else step * group + j for j in range(group)]
        # A place past the end repeats the last one, and so does no harm. Likewise, the last band of
        # rows is moved back to fit.
        places = [minimum(place, count - 1) for place in places]
        lines = [others[place] for place in places]
        for top in loop(0, rows, height):
            top = minimum(top, rows - height)
            totals = [[Variable(splat(0.0)) for _ in lines] for _ in range(height)]
            for span in spans(depth):
                for line in lines:
                    line.prefetch(span.start + ahead)
                vectors: list[Value] = [line[span] for line in lines]
                for i, own in enumerate(totals):
                    factor = x[top + i, span]
                    for vector, total in zip(vectors, own, strict=True):
                        total.value = fma(factor, vector, total.value)
            for i, own in enumerate(totals):
                products = lane_sums([total.value for total in own])
                if streaming:
                    _scatter(sums[top + i], places, products)
                else:  # The next step overwrites the unused lanes.
                    sums[top + i, Span(step * group)] = products


def _scatter(row: Ref, places: list[Index], values: Value) -> None:
    """Stores lane `i` of `values` at `row[places[i]]`."""
    lanes = Ref.on_stack(np.float32, machine().lanes)
    lanes[Span(0)] = values
    for lane, place in enumerate(places):
        row[place] = lanes[lane]
