"""The backward pass, which forms each tile of weights again and uses it for all the gradients.

A task owns some tiles of one head's keys, and so their gradients, and takes every row past them.
Where heads are few, several tasks share one. Each then has its own sum for the queries' gradient,
and a second stage adds those in order.
"""

import dataclasses
import functools
import math
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.attention.operands import ROWS, Operands, Options, arrange
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm.attention.heads import Head, keys_in_a_tile, work_of
from rlx_jax.lowering.llvm.attention.source import is_doubtful, is_generated, is_spoilt
from rlx_jax.lowering.llvm.language import (
    PADDING,
    Index,
    Program,
    Ref,
    Span,
    Variable,
    block_length,
    blocks,
    ceil_div,
    copy,
    copy_transposed,
    exp,
    fill,
    fma,
    lane_any,
    lane_sum,
    loop,
    machine,
    minimum,
    round_up,
    spans,
    splat,
    when,
    where,
)
from rlx_jax.lowering.llvm.row_loops import each_row
from rlx_jax.lowering.llvm.runtime.launch import launch_kernel, like
from rlx_jax.lowering.llvm.tiles import ROW_MULTIPLE, Tile, add_to, store_to
from rlx_jax.policy.configs import Config

T = TypeVar("T")

_KEYS = 128  # A tile has this many keys, unless tuning chose otherwise.
_BLOCK_ROWS = 96  # The weights of this many rows exist at once. It is a multiple of ROW_MULTIPLE.
_MOST_PARTS = 8  # Each holds a gradient of all the queries.
_AHEAD = 8  # Rows are prefetched this far ahead.


class Saved(NamedTuple, Generic[T]):
    """The forward's residuals and its results' cotangents, as arrays or as `Ref`s to them."""

    output: T
    top: T
    total: T
    cotangent: T
    dlogsumexp: T | None = None


@dataclasses.dataclass
class _Task:
    """The scratch of a task, and the steps that use it."""

    program: Program
    head: Head
    height: int
    """The number of the head's rows, padding included."""
    keys: int
    """The number of keys in a tile."""
    dbias: Ref | None

    def __post_init__(self) -> None:
        private, size, value_size = self.program.private, *self._sizes
        self.block = min(self.height, _BLOCK_ROWS)
        # Each register tile is named for the axis that lies along its lanes.
        self.over_keys = Tile.fit(self.block, self.keys)
        self.over_size, self.over_values = (Tile.fit(ROW_MULTIPLE, n) for n in self._sizes)
        padded, padded_values = (
            self.over_size.pad_columns(size),
            self.over_values.pad_columns(value_size),
        )
        rows, width = (
            round_up(self.height, ROW_MULTIPLE),
            self.over_keys.pad_columns(self.keys) + 2 * PADDING,
        )
        self.queries, self.cotangents = private(rows, padded), private(rows, padded_values)
        self.top, self.share, self.overlap = (private(rows) for _ in range(3))
        # This is the gradient that every value gets from the queries that see no key.
        self.spread = private(padded_values)
        self.weights, self.dscores = (
            private(round_up(self.block, ROW_MULTIPLE), width) for _ in "ws"
        )
        self.key_columns, self.value_columns = (
            private(round_up(n, 16), width) for n in self._sizes
        )
        # The keys are packed both ways: as columns for the scores, and as rows for `dquery`.
        self.key_rows = private(self.keys, padded)
        # A register tile is at most 8 rows high, so the last one passes the last key by under 8.
        self.dkey, self.dvalue = (private(self.keys + 8, n) for n in (padded, padded_values))
        self.is_spoilt = Variable(False)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.head.key.shape[1], self.head.value.shape[1]

    def pack_rows(self, query: Ref, saved: Saved[Ref]) -> None:
        """Gathers the head's rows, with `Σ output · cotangent` for each."""
        head, (size, value_size) = self.head, self._sizes
        fill(self.spread, 0.0)
        zeros = Variable(splat(0.0))  # It turns NaN if any row's operands are not finite.
        for row in loop(head.rows):
            for array in (query, saved.output, saved.cotangent):
                for start in loop(0, array.shape[-1], 64 // array.dtype.itemsize):
                    head.vector(array, row + _AHEAD).prefetch(start)
            for span in spans(size):
                self.queries[row, span] = own = head.vector(query, row)[span] * head.options.scale
                zeros.value += own * 0.0
            overlap, total = Variable(splat(0.0)), saved.total[head.place(row)]
            for span in spans(value_size):
                self.cotangents[row, span] = seed = head.vector(saved.cotangent, row)[span]
                overlap.value = fma(seed, head.vector(saved.output, row)[span], overlap.value)
            zeros.value += overlap.value * 0.0
            is_empty = total.equals(0.0) & (head.source is None)
            self.top[row] = saved.top[head.place(row)]
            self.share[row] = where(is_empty, 0.0, 1 / total)
            summed = lane_sum(overlap.value)
            if saved.dlogsumexp:
                summed -= head.vector(saved.dlogsumexp, row)
            self.overlap[row] = where(is_empty, 0.0, summed)
            with when(is_empty):  # Its output was the mean of the values.
                for span in spans(value_size):
                    self.spread[span] += self.cotangents[row, span] / head.all_keys
        if head.is_filled:  # The output shows whether the values are finite.
            self.is_spoilt.value = lane_any(zeros.value.differs(0.0))
            self.is_spoilt.value |= is_spoilt(head, [head.key], 0, head.rows)

    def differentiate(self, start: Index, dqueries: Ref, dkey: Ref, dvalue: Ref) -> None:
        """Writes the gradients of the tile of keys at `start`, and adds to that of the queries."""
        head, (size, value_size) = self.head, self._sizes
        keys, is_packed = block_length(head.all_keys, start, self.keys), Variable(False)
        fill(self.dkey, 0.0)
        fill(self.dvalue, 0.0)
        for row, count in blocks(head.rows, self.block):
            low, high = head.live(row, count, start, start + keys)
            if head.is_filled:
                is_dense = self.is_spoilt.value | is_doubtful(head, self.top.shifted(row), count)
                low, high = where(is_dense, start, low), where(is_dense, start + keys, high)
            with when(low < high):
                # Packing waits for the first live block, so a wholly masked tile is never read.
                with when(~is_packed.value):
                    self._pack_keys(start, minimum(keys, head.keys - start))
                    is_packed.value = True
                # Hidden keys at the start are skipped in whole register tiles.
                skipped = (low - start) // self.over_keys.width * self.over_keys.width
                self._block(row, count, start, skipped, high - start - skipped, dqueries)
        copy(dkey.shifted(start), self.dkey, keys, size)
        for key in loop(keys):
            for span in spans(value_size):
                dvalue[start + key, span] = self.dvalue[key, span] + self.spread[span]

    def _pack_keys(self, start: Index, keys: Index) -> None:
        size, value_size = self._sizes
        copy(self.key_rows, self.head.key.shifted(start), keys, size, ahead=_AHEAD)
        copy_transposed(self.key_columns, self.key_rows, keys, size)
        copy_transposed(self.value_columns, self.head.value.shifted(start), keys, value_size)

    def _block(
        self, top: Index, rows: Index, start: Index, skipped: Index, keys: Index, dqueries: Ref
    ) -> None:
        """Runs the five matmuls of some rows and some keys of the tile."""
        size, value_size = self._sizes
        queries, cotangents = self.queries.shifted(top), self.cotangents.shifted(top)
        # The first two form the scores and the weights' gradient.
        for left, right, depth, result in (
            (queries, self.key_columns, size, self.weights),
            (cotangents, self.value_columns, value_size, self.dscores),
        ):
            self.over_keys.matmul(
                left, right.shifted(0, skipped), rows, depth, keys, store_to(result)
            )
        for row in loop(rows):
            self._through_softmax(
                top + row, self.weights[row], self.dscores[row], start + skipped, keys
            )
        # The other three add to the gradients of the values, the keys and the queries.
        dkey, dvalue, key_rows = (
            ref.shifted(skipped) for ref in (self.dkey, self.dvalue, self.key_rows)
        )
        self.over_values.matmul(self.weights.T, cotangents, keys, rows, value_size, add_to(dvalue))
        self.over_size.matmul(self.dscores.T, queries, keys, rows, size, add_to(dkey))
        self.over_size.matmul(
            self.dscores, key_rows, rows, keys, size, add_to(dqueries.shifted(top))
        )

    def _through_softmax(
        self, row: Index, weights: Ref, dscores: Ref, first: Index, keys: Index
    ) -> None:
        """Takes one row through the softmax and back, in place.

        `weights` comes in as the dot products of the query and the keys, and leaves as the weights.
        `dscores` comes in as the weights' gradient, and leaves as that of the dot products.
        """
        top, share, overlap = self.top[row], self.share[row], self.overlap[row]
        dbias = self.dbias and self.dbias.broadcast()[self.head.place(row)]
        drop = self.head.dropout(row)
        is_bias_filled = self.head.source and self.head.source.how == "replaces"
        for span, scores, slope, seen in self.head.scores(row, weights, first, keys):
            whole, weight = Span(span.start), exp(scores - top) * share
            weights[whole] = drop(weight, span + first)
            gradient = weight * (drop(dscores[whole], span + first) - overlap)
            # Nothing flows back to what a fill replaced.
            unfilled = gradient if seen is None else where(seen, gradient, 0.0)
            if dbias:
                dbias[span + first] += unfilled if is_bias_filled else gradient
            dscores[whole] = unfilled if slope is None else unfilled * slope
        # The keys are the rows of two matmuls, whose last tiles pass the last key.
        for past in range(0, 8, machine().lanes):
            weights[Span(keys + past)] = dscores[Span(keys + past)] = 0.0


def _write_queries(dquery: Ref, head: Head, parts: Ref, height: int) -> None:
    """Adds the parts of the queries' gradient in order, and scales it. Padded rows get 0."""
    for row in loop(height):
        own = head.vector(dquery, row)
        for span in spans(len(own)):
            total = sum((parts[i, row, span] for i in range(1, len(parts))), parts[0, row, span])
            own[span] = where(row < head.rows, total * head.options.scale, 0.0)


def _differentiate(
    program: Program,
    call: Operands,
    saved: Saved[Ref],
    dquery: Ref,
    dkey: Ref,
    dvalue: Ref,
    dbias: Ref | None,
    *,
    options: Options,
    config: Config,
    source: PlainAttention | None,
) -> None:
    """Generates the backward kernel."""
    sizes = call.sizes
    heads, rows, keys = (sizes["b"], sizes["k"]), sizes["t"] * sizes["g"], sizes["s"]
    # Heads that share a bias add to one gradient, so one task takes them in turn.
    apart = dbias.shape[:2] if dbias else heads
    tile = keys_in_a_tile(call, config.size("keys", _KEYS))
    # Heads are split until there are about two tasks a thread. The split changes the order of a
    # sum, so it goes by `slots` and not by `cores`.
    wanted = ceil_div(2 * program.slots, math.prod(apart))
    parts = min(2 ** (wanted - 1).bit_length(), program.slots, _MOST_PARTS, ceil_div(keys, tile))
    shape = parts, round_up(rows, ROW_MULTIPLE), Tile.fit(rows, sizes["h"]).pad_columns(sizes["h"])
    shared = program.shared(*heads, *shape) if parts > 1 else None

    if dbias:
        lines = dbias.reshape(-1, keys)
        for line in each_row(program, len(lines), keys):
            fill(lines[line], 0.0)
        program.barrier()
    for *firsts, part in program.tasks(*apart, parts):
        # Each of these two loops runs once, unless the bias is shared along its axis.
        for batch in loop(firsts[0], heads[0], apart[0]):
            for index in loop(firsts[1], heads[1], apart[1]):
                head = Head(call, options, source, batch, index)
                sums = shared[batch, index] if shared else program.private(*shape)
                task = _Task(program, head, rows, tile, dbias)
                task.pack_rows(call.query, saved)
                fill(sums[part], 0.0)
                own_keys, own_values = head.of_keys(dkey), head.of_keys(dvalue)
                # The parts take tiles in turn, so that a causal mask leaves them similar work.
                for start in loop(part * tile, keys, parts * tile):
                    task.differentiate(start, sums[part], own_keys, own_values)
                if not shared:
                    _write_queries(dquery, head, sums, rows)
    if shared:
        program.barrier()
        for batch, index in program.tasks(*heads):
            head = Head(call, options, source, batch, index)
            _write_queries(dquery, head, shared[batch, index], rows)


def _gradient_of_a_shift(bias: Array, saved: Saved[Array]) -> Array:
    """Returns the gradient of a bias that is the same for all keys.

    Such a bias leaves the softmax as it is, and moves only the logsumexp.
    """
    if saved.dlogsumexp is None:
        return jnp.zeros_like(bias)
    rows = jnp.where(saved.total == 0, 0, arrange(saved.dlogsumexp, "btkg", ROWS))[..., None]
    shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return rows.sum(shared, jnp.float32, keepdims=True)


def backward(launch: Launch, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
    count = len(Operands._fields)
    call, saved = Operands(*inputs[:count]), Saved(*inputs[count], *inputs[count + 1 :])
    if launch.source and not is_generated(launch.source, call):
        bare = functools.partial(backward, dataclasses.replace(launch, source=None))
        return launch.source.backward(bare, *inputs, options=options)
    has_dbias = launch.wanted[3] and call.bias.shape[-1] > 1
    *gradients, dbias = launch_kernel(
        launch,
        _differentiate,
        (call, saved),
        (*map(like, call[:3]), like(call.bias, jnp.float32) if has_dbias else None),
        work=3 * work_of(call),
        options=options,
        config=launch.config,
        source=launch.source,
    )
    if launch.wanted[3] and not has_dbias:
        dbias = _gradient_of_a_shift(call.bias, saved)
    return *gradients, dbias, *[None] * (count - 4)
