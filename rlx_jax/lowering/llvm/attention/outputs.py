"""The forward pass.

A task takes some rows through the tiles of keys, with a running maximum and total for each. A few
queries against a long cache would leave most cores idle, so there tasks also split the keys, and a
second stage merges their parts.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.operands import OUTPUT, ROWS, Operands, Options
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm.attention.heads import Head, keys_in_a_tile, work_of
from rlx_jax.lowering.llvm.attention.source import is_doubtful, is_generated, is_spoilt
from rlx_jax.lowering.llvm.few_rows import inner_products
from rlx_jax.lowering.llvm.language import (
    LOWEST,
    PADDING,
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    block_length,
    blocks,
    ceil_div,
    copy,
    copy_transposed,
    exp,
    fill,
    fma,
    lane_max,
    lane_sum,
    loop,
    machine,
    maximum,
    minimum,
    round_up,
    spans,
    splat,
    when,
    where,
)
from rlx_jax.lowering.llvm.language.values import as_value
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like
from rlx_jax.lowering.llvm.tiles import ROW_MULTIPLE, Tile, store_to
from rlx_jax.policy.configs import Config

_KEYS = 256  # A tile has this many keys, unless tuning chose otherwise.
_BLOCK_ROWS = 48  # The scores of this many rows exist at once. It is a multiple of ROW_MULTIPLE.
_TASK_ROWS = 576  # Enough to pay for packing each tile of keys.
_ROWS_IN_PLACE = 24  # For so few, packing the keys would cost more than it saves.
_FEW_ROWS = 128  # 16 queries, each in 8 heads.
# With fewer heads than enough, few rows split their keys into parts of at least `_SPLIT_KEYS`.
_SPLIT_KEYS, _MOST_SPLITS, _ENOUGH_HEADS = 256, 32, 16
_AHEAD = 8  # Rows are prefetched this far ahead.
# In a sweep over the keys, a block of rows visits none, those that it sees, or all of them.
_DONE, _SPARSE, _DENSE = 0.0, 1.0, 2.0


class Softmax(NamedTuple):
    """The running state of an online softmax, as in `common.attention.tile.Softmax`, in scratch.

    A row's total is kept as a vector, whose lanes are added only at the end.
    """

    top: Ref
    total: Ref
    weighted: Ref

    @classmethod
    def allocate(cls, make: Callable[..., Ref], *rows: int, size: int) -> "Softmax":
        return cls(make(*rows), make(*rows, machine().lanes), make(*rows, size))

    def clear(self) -> None:
        for ref, start in zip(self, (LOWEST, 0.0, 0.0), strict=True):
            fill(ref, start)

    def clear_rows(self, first: Index, count: Index) -> None:
        for row in loop(first, first + count):
            self.top[row] = LOWEST
            fill(self.total[row], 0.0)
            fill(self.weighted[row], 0.0)

    def at(self, *indices: Index) -> "Softmax":
        return Softmax(*(ref[indices] for ref in self))


@dataclasses.dataclass
class _Task:
    """The scratch of a task, and the steps that use it."""

    program: Program
    head: Head
    height: int
    """The task has at most this many rows."""
    keys: int
    """The number of keys in a tile."""

    def __post_init__(self) -> None:
        private, (size, value_size) = self.program.private, self._sizes
        self.block = min(self.height, _BLOCK_ROWS)
        self.over_keys = Tile.fit(self.block, self.keys)
        self.over_values = Tile.fit(self.block, value_size)
        room, width = (
            round_up(self.block, ROW_MULTIPLE),
            self.over_keys.pad_columns(self.keys) + PADDING,
        )
        self.queries = private(round_up(self.height, ROW_MULTIPLE), size)
        self.scores, self.highest, self.shrink = private(room, width), private(room), private(room)
        is_few, padded = self.height <= _ROWS_IN_PLACE, self.over_values.pad_columns(value_size)
        self.packed_keys = None if is_few else private(round_up(size, 16), width)
        # The matmul reads whole register tiles, so values of any other width must be copied.
        self.packed_values = None if is_few and padded == value_size else private(self.keys, padded)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.head.key.shape[1], self.head.value.shape[1]

    def attend(
        self, state: Softmax, query: Ref, top: Index, first: Index, stop: Index, *, is_part: bool
    ) -> None:
        """Folds a range of keys, which may be only a part, into the rows from `top` on."""
        head, rows = self.head, minimum(self.head.rows - top, self.height)
        state.clear()
        # Scaling the queries once spares a multiplication for every score.
        for row in loop(rows):
            for span in spans(self._sizes[0]):
                self.queries[row, span] = head.vector(query, top + row)[span] * head.options.scale
        if not head.is_filled:
            first, stop = head.allowed(top, rows, first, stop)
            first -= first % self.keys  # A row meets the same tiles, whichever task has it.
            self._sweep(state, top, rows, first, stop, lambda row: _SPARSE)
        elif is_part or self.height <= _ROWS_IN_PLACE:
            # For so few rows, checking the keys that could be skipped takes as long as using them.
            self._sweep(state, top, rows, first, minimum(stop, head.keys), lambda row: _DENSE)
        else:
            self._sweep_until_sure(state, top, rows)

    def _sweep_until_sure(self, state: Softmax, top: Index, rows: Index) -> None:
        """Sweeps once with skipping, and again densely for the blocks that then are in doubt."""
        head, modes = self.head, self.program.private(ceil_div(self.height, self.block))
        assert head.source
        skipped = [head.value] + [head.key] * (head.source.how == "adds")
        mode = where(is_spoilt(head, skipped, top, rows), _DENSE, _SPARSE)
        for block in loop(len(modes)):
            modes[block] = mode
        for _ in loop(2):
            self._sweep(state, top, rows, 0, head.keys, lambda row: modes[row // self.block])
            for row, count in blocks(rows, self.block):
                again = modes[row // self.block].equals(_SPARSE)
                again &= is_doubtful(head, state.top.shifted(row), count)
                modes[row // self.block] = where(again, _DENSE, _DONE)
                with when(again):
                    state.clear_rows(row, count)

    def _sweep(
        self,
        state: Softmax,
        top: Index,
        rows: Index,
        first: Index,
        stop: Index,
        mode_at: Callable[[Index], Value | float],
    ) -> None:
        """Takes each block of rows through the tiles of keys, in the mode that it is given."""
        head = self.head
        reads_hidden = bool(head.source and head.source.how == "adds")
        for tile, keys in blocks(stop - first, self.keys):
            start, is_packed = first + tile, Variable(False)
            for row, count in blocks(rows, self.block):
                mode = as_value(mode_at(row))
                with when(mode > _DONE):
                    low, high = head.live(top + row, count, start, start + keys)
                    sees_any, is_dense = as_value(low < high), mode > _SPARSE
                    with when(sees_any | is_dense):
                        # Packing waits for the first live block, so a masked tile is never read.
                        with when(~is_packed.value):
                            self._pack(start, keys)
                            is_packed.value = True
                        # Hidden keys at the start are skipped in whole register tiles.
                        skipped = (low - start) // self.over_keys.width * self.over_keys.width
                        live = high - start - skipped
                        if head.is_filled:
                            skipped, live = where(is_dense, 0, skipped), where(is_dense, keys, live)
                        own = Softmax(*(ref.shifted(row) for ref in state))
                        with when(sees_any | reads_hidden):  # Else the fill replaces every score.
                            self._multiply(self.queries.shifted(row), count, start, skipped, live)
                        self._exponentiate(own, top + row, count, start + skipped, live)
                        self._mix(own, count, start, skipped, live)

    def _pack(self, start: Index, keys: Index) -> None:
        if self.packed_keys:
            copy_transposed(self.packed_keys, self.head.key.shifted(start), keys, self._sizes[0])
        if self.packed_values:
            values = self.head.value.shifted(start)
            copy(self.packed_values, values, keys, self._sizes[1], ahead=_AHEAD)

    def _multiply(
        self, queries: Ref, rows: Index, start: Index, skipped: Index, keys: Index
    ) -> None:
        """Writes the dot products of some queries and keys to `scores`."""
        size = self._sizes[0]
        if self.packed_keys:
            packed = self.packed_keys.shifted(0, skipped)
            self.over_keys.matmul(queries, packed, rows, size, keys, store_to(self.scores))
        else:
            few = queries.reshape(self.height, size)
            inner_products(self.scores, few, self.head.key.shifted(start + skipped), keys)

    def _exponentiate(
        self, state: Softmax, top: Index, rows: Index, first: Index, keys: Index
    ) -> None:
        """Turns the dot products into weights, relative to each row's new maximum."""
        for row in loop(rows):
            highest = Variable(splat(state.top[row]))
            for span, scores, *_ in self.head.scores(top + row, self.scores[row], first, keys):
                if self.head.changes_products:
                    self.scores[row, Span(span.start)] = scores
                highest.value = maximum(scores, highest.value)  # A NaN reaches the total instead.
            self.highest[row] = lane_max(highest.value)
        for span in spans(rows):
            # Here the rows lie along the lanes, so one `exp` serves a vector of them.
            self.shrink[span] = exp(state.top[span] - self.highest[span])
            state.top[span] = self.highest[span]
        for row in loop(rows):
            total, highest = Variable(state.total[row, Span(0)] * self.shrink[row]), state.top[row]
            drop = self.head.dropout(top + row)
            for span in spans(keys):
                weights = exp(self.scores[row, Span(span.start)] - highest)
                self.scores[row, Span(span.start)] = drop(weights, span + first)
                total.value += span.keep(weights, 0.0)
            state.total[row, Span(0)] = total.value

    def _mix(self, state: Softmax, rows: Index, start: Index, skipped: Index, keys: Index) -> None:
        """Moves each row's weighted sum to its new maximum, and adds this tile's values."""

        def finish(row: Index, span: Span, more: Value) -> None:
            state.weighted[row, span] = fma(state.weighted[row, span], self.shrink[row], more)

        values = (self.packed_values or self.head.value.shifted(start)).shifted(skipped)
        self.over_values.matmul(self.scores, values, rows, keys, self._sizes[1], finish)


def _merge(merged: Softmax, parts: Softmax, rows: int) -> None:
    """Joins the states of several ranges of keys, which lie along the first axis."""
    merged.clear()
    for part in loop(len(parts.top)):
        for span in spans(rows):
            merged.top[span] = maximum(parts.top[part, span], merged.top[span])
    for part in loop(len(parts.top)):
        for row in loop(rows):
            shrink = exp(splat(parts.top[part, row] - merged.top[row]))
            for whole, own in zip(merged[1:], parts.at(part)[1:], strict=True):
                for span in spans(whole.shape[1]):
                    whole[row, span] = fma(own[row, span], shrink, whole[row, span])


def _average(mean: Ref, head: Head) -> None:
    """Writes the output of a query with no key, which is the mean of all the values.

    A NaN or an infinity in the padding counts as 0.
    """
    for span in spans(len(mean)):
        total = Variable(splat(0.0))
        for key in loop(head.all_keys):
            value = head.value[key, span]
            total.value += where((abs(value) < math.inf) | (key < head.keys), value, 0.0)
        mean[span] = total.value / head.all_keys


def _write(
    head: Head, state: Softmax, top: Index, rows: Index, results: tuple[Any, ...], mean: Ref | None
) -> None:
    """Divides each row's weighted sum by its total, and stores the output and the statistics."""
    (output, tops, totals), has_mean = results, Variable(False)
    for row in loop(rows):
        is_padding, own = top + row >= head.rows, head.vector(output, top + row)
        total = where(is_padding, 0.0, lane_sum(state.total[row, Span(0)]))
        # Plain code divides by a total of 0 like any other, which gives NaN.
        is_empty, share = total.equals(0.0) & (head.source is None), 1 / total
        for span in spans(len(own)):
            own[span] = where(is_empty, 0.0, state.weighted[row, span] * share)
        if tops:
            tops[head.place(top + row)], totals[head.place(top + row)] = state.top[row], total
        if mean:
            # Empty rows are rare, so the mean is computed only when the first one is met.
            with when(is_empty & (top + row < head.rows)):
                with when(~has_mean.value):
                    _average(mean, head)
                    has_mean.value = True
                for span in spans(len(own)):
                    own[span] = mean[span]


def _attend(
    program: Program,
    call: Operands,
    *results: Ref | None,
    options: Options,
    config: Config,
    source: PlainAttention | None,
) -> None:
    """Generates the forward kernel. `results` are the output, and the tops and totals or None."""
    sizes = call.sizes
    heads, rows, keys = (sizes["b"], sizes["k"]), sizes["t"] * sizes["g"], sizes["s"]
    # A head's rows are cut further, towards four tasks a core, while a task keeps about 192.
    pieces = max(
        ceil_div(rows, _TASK_ROWS), min(ceil_div(4 * program.cores, math.prod(heads)), rows // 192)
    )
    height = min(round_up(ceil_div(rows, pieces), ROW_MULTIPLE), rows)
    pieces, room = ceil_div(rows, height), round_up(height, ROW_MULTIPLE)
    tile = keys_in_a_tile(call, config.size("keys", _KEYS))
    size = Tile.fit(min(height, _BLOCK_ROWS), sizes["e"]).pad_columns(sizes["e"])
    # Splitting the keys changes the order of the sums, so it must not depend on the cores.
    is_split = rows <= _FEW_ROWS and math.prod(heads) < _ENOUGH_HEADS
    length = round_up(max(_SPLIT_KEYS, ceil_div(keys, _MOST_SPLITS)), tile) if is_split else keys
    splits = ceil_div(keys, length)

    def write(head: Head, state: Softmax, top: Index) -> None:
        averages = not source and masking.may_see_nothing(call, options)
        mean = program.private(sizes["e"]) if averages else None
        _write(head, state, top, block_length(rows, top, height), results, mean)

    parts = (
        Softmax.allocate(program.shared, *heads, splits, room, size=size) if splits > 1 else None
    )
    for batch, split, index, piece in program.tasks(heads[0], splits, heads[1], pieces):
        # Under a causal mask the last rows take longest, so they start first.
        head, top = Head(call, options, source, batch, index), (pieces - 1 - piece) * height
        if parts:
            state = parts.at(batch, index, split)
        else:
            state = Softmax.allocate(program.private, room, size=size)
        first, task = split * length, _Task(program, head, height, tile)
        task.attend(state, call.query, top, first, first + length, is_part=splits > 1)
        if not parts:
            write(head, state, top)
    if parts:
        program.barrier()
        for batch, index in program.tasks(*heads):
            state = Softmax.allocate(program.private, rows, size=size)
            _merge(state, parts.at(batch, index), rows)
            write(Head(call, options, source, batch, index), state, 0)


def forward(launch: Launch, *operands: Array | None, options: Options) -> passes.Results:
    call = Operands(*operands)
    if launch.source and not is_generated(launch.source, call):
        # The source's jnp form reads the statistics, which `training` makes the kernel keep.
        bare = functools.partial(forward, dataclasses.replace(launch, source=None, training=True))
        return launch.source.forward(bare, *operands, options=options)
    output = like(floats(*(call.sizes[dim] for dim in OUTPUT)), call.query.dtype)
    is_kept = launch.training or options.with_logsumexp
    rows = floats(*(call.sizes[dim] for dim in ROWS)) if is_kept else None
    attended = launch_kernel(
        launch,
        _attend,
        (call,),
        (output, rows, rows),
        work=work_of(call),
        options=options,
        config=launch.config,
        source=launch.source,
    )
    return passes.forward_results(options, attended)
