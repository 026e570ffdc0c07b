"""`PlainAttention`'s checks and its dense formula, as a last stage of each kernel.

In jnp they would add a loop to every layer for XLA to compile, and reserve a copy of the keys and
values. Here a task checks one head, and computes it again a row at a time if it has to.
"""

import math
from collections.abc import Iterator
from typing import Any

from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.common.sources.attention import PlainAttention, is_masked
from rlx_jax.lowering.llvm.attention.heads import Head
from rlx_jax.lowering.llvm.few_rows import inner_products
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    copy,
    exp,
    fill,
    fma,
    lane_any,
    lane_max,
    lane_sum,
    loop,
    machine,
    maximum,
    round_up,
    soft_cap,
    spans,
    splat,
    when,
    where,
)


def is_generated(source: Any, call: Operands) -> bool:
    """Returns whether the kernel itself reproduces the `PlainAttention` that is its source."""
    # With a bias or `softmax(where=)`, a padded batch needs the dense formula for some rows of
    # every head. The jnp form is better at that.
    return call.bias is None and source.how != "softmax_where"


class _DenseHead:
    """Computes one head's rows by the dense formula, which skips no key."""

    def __init__(
        self, program: Program, call: Operands, head: Head, source: PlainAttention
    ) -> None:
        self.head, self.source, self.query = head, source, call.query
        self.is_masked, self.rows = is_masked(call, head.options), call.sizes["t"] * call.sizes["g"]
        self.can_leak = source.can_leak(call, head.options)
        room = round_up(head.all_keys, 16) + 16
        self.weights, self.slopes = program.private(1, room), program.private(room)

    def any_not_finite(self, *, keys: tuple[Ref, ...] = (), rows: tuple[Ref, ...] = ()) -> Value:
        """Returns whether any of this head's elements is NaN or infinite.

        `keys` are this head's matrices of keys or values. `rows` are whole arrays that are laid out
        like the queries.
        """
        # A finite number times 0 is 0, and any other gives NaN. So this sum cannot overflow.
        zeros = Variable(splat(0.0))

        def add(line: Ref) -> None:
            zeros.value += sum(
                (line[span] * 0.0 for span in _unrolled_spans(len(line))), splat(0.0)
            )

        for matrix in keys:
            for key in loop(len(matrix)):
                matrix.prefetch(key + 16)
                add(matrix[key])
        for array in rows:
            for row in loop(self.rows):
                add(self.head.vector(array, row))
        return lane_any(zeros.value.differs(0.0))

    def is_doubtful(self, row: Index, top: Ref, total: Ref) -> Value:
        """Returns whether a row's visible scores may fail to outweigh the fill."""
        place, fill = self.head.place(row), self.source.fill
        result = Variable(total[place].equals(0.0))
        if self.can_leak:
            # If the mask alone empties the row, the kernel's mean of the values is right.
            with when(result.value):
                seen = Variable(splat(False))
                for span in spans(self.head.all_keys):
                    seen.value |= self.head.sees(row)(span)
                result.value = lane_any(seen.value)
            result.value |= total[place].differs(0.0) & (top[place] <= fill / 2)
        return result.value

    def weigh(self, row: Index) -> Ref:
        """Returns the row's weights. `slopes` gets each score's derivative by its dot product."""
        head, weights, options = self.head, self.weights[0], self.head.options
        inner_products(
            self.weights, _as_matrix(head.vector(self.query, row)), head.key, head.all_keys
        )
        top, total, sees = Variable(splat(-math.inf)), Variable(splat(0.0)), head.sees(row)
        for span in spans(head.all_keys):
            scores, slope = soft_cap(weights[span] * options.scale, options.softcap)
            self.slopes[span] = options.scale if slope is None else slope * options.scale
            if self.is_masked:
                hidden = (
                    scores + self.source.fill if self.source.how == "adds" else self.source.fill
                )
                scores = where(sees(span), scores, hidden)
            weights[span] = scores
            # Unlike the kernel's, this top may be -inf, which gives NaN just as plain code does.
            top.value = maximum(span.keep(scores, -math.inf), top.value)
        highest = lane_max(top.value) if self.source.shifts else 0.0
        for span in spans(head.all_keys):
            weights[span] = weight = exp(weights[span] - highest)
            total.value += span.keep(weight, 0.0)
        summed = lane_sum(total.value)
        for span in spans(head.all_keys):
            weights[span] /= summed
        return weights


def _unrolled_spans(count: int) -> Iterator[Span]:
    """Yields the spans of `spans(count)` while the code is written, with no generated loop."""
    lanes = machine().lanes
    return (Span.of(start, count - start) for start in range(0, count, lanes))


def _as_matrix(vector: Ref) -> Ref:
    return vector.reshape(1, len(vector))


def _write_weighted_sum(target: Ref, weights: Ref, matrix: Ref) -> None:
    for span in spans(len(target)):
        total = Variable(splat(0.0))
        for key in loop(len(matrix)):
            total.value = fma(weights[key], matrix[key, span], total.value)
        target[span] = total.value


def _heads(
    program: Program, call: Operands, options: Options, source: PlainAttention
) -> Iterator[_DenseHead]:
    """Starts a new stage, with a task for each key head of each sequence."""
    program.barrier()
    for batch, index in program.tasks(call.sizes["b"], call.sizes["k"]):
        yield _DenseHead(program, call, Head(call, options, batch, index), source)


def redo_outputs(
    program: Program,
    call: Operands,
    options: Options,
    source: PlainAttention,
    results: tuple[Any, ...],
) -> None:
    """Adds a stage that overwrites the rows for which the plain code could give another output."""
    output, top, total = results
    for dense in _heads(program, call, options, source):
        head = dense.head
        skipped = tuple(getattr(head, name) for name in source.skipped_operands(call, options))
        is_spoilt = dense.any_not_finite(keys=skipped)
        for row in loop(dense.rows):
            with when(dense.is_doubtful(row, top, total) | is_spoilt):
                _write_weighted_sum(head.vector(output, row), dense.weigh(row), head.value)


def redo_gradients(
    program: Program,
    call: Operands,
    options: Options,
    source: PlainAttention,
    saved: Any,
    gradients: tuple[Ref, Ref, Ref],
) -> None:
    """Adds a stage that overwrites all of a head's gradients if any of its rows is in doubt."""
    for dense in _heads(program, call, options, source):
        head = dense.head
        is_spoilt = Variable(False)
        if dense.is_masked or not source.shifts:  # The output shows whether the values are finite.
            rows = call.query, saved.output, saved.cotangent
            is_spoilt.value = dense.any_not_finite(keys=(head.key,), rows=rows)
        for row in loop(dense.rows):
            is_spoilt.value |= dense.is_doubtful(row, saved.top, saved.total)
        with when(is_spoilt.value):
            _differentiate(program, dense, saved.cotangent, *gradients)


def _differentiate(
    program: Program, dense: _DenseHead, cotangent: Ref, dquery: Ref, dkey: Ref, dvalue: Ref
) -> None:
    """Writes one head's gradients by the dense formula, a row at a time."""
    head, dscores = dense.head, program.private(*dense.weights.shape)
    keys, line = head.all_keys, dscores[0]
    # Every row adds to the keys' and values' gradients, so they are summed in float32 scratch.
    sums = [program.private(*matrix.shape) for matrix in (head.key, head.value)]
    for each in sums:
        fill(each, 0.0)
    for row in loop(dense.rows):
        weights, seed, sees = dense.weigh(row), head.vector(cotangent, row), head.sees(row)
        inner_products(dscores, _as_matrix(seed), head.value, keys)
        parts = Variable(splat(0.0))
        for span in spans(keys):
            parts.value += span.keep(weights[span] * line[span], 0.0)
        overlap = lane_sum(parts.value)
        for span in spans(keys):
            gradient = weights[span] * (line[span] - overlap)
            if dense.is_masked and dense.source.how != "adds":
                # The fill replaced a hidden score, so nothing flows back to its dot product.
                gradient = where(sees(span), gradient, 0.0)
            line[span] = gradient * dense.slopes[span]
        _write_weighted_sum(head.vector(dquery, row), line, head.key)
        factors = (line, head.vector(dense.query, row)), (weights, seed)
        for total, (column, vector) in zip(sums, factors, strict=True):
            for key in loop(keys):
                for span in spans(len(vector)):
                    total[key, span] = fma(column[key], vector[span], total[key, span])
    for target, total in zip((dkey, dvalue), sums, strict=True):
        copy(head.of_keys(target), total, *total.shape)
