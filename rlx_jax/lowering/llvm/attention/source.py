"""When a kernel that stands in for plain code may skip masked keys.

In the tiles that it visits, such a kernel fills masked scores just as the plain code does. So it
differs from that code only by what it skips. That matters if a skipped operand is not finite, or
if a row's visible scores are as low as the fill, as with left padding. The blocks of rows that
either touches visit every key instead, and are called dense.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from rlx_jax.lowering.common.attention.operands import Operands
from rlx_jax.lowering.llvm.attention.heads import Head
from rlx_jax.lowering.llvm.language import (
    Index,
    Ref,
    Span,
    Value,
    Variable,
    lane_any,
    loop,
    machine,
    spans,
    splat,
)

_AHEAD = 16  # Keys are prefetched this far ahead.


def is_generated(source: Any, call: Operands) -> bool:
    """Returns whether the kernel itself reproduces the `PlainAttention` that is its source."""
    # The kernel takes no gradient for a bias that is the same for all keys, but a fill gives one.
    is_shift = call.bias is not None and call.bias.shape[-1] == 1
    # And a softmax that subtracts no maximum treats an infinite score otherwise than the kernel.
    is_usual = source.how != "softmax_where" and source.shifts
    return is_usual and not is_shift and not source.can_drop_nans(call)


def is_spoilt(head: Head, matrices: Iterable[Ref], top: Index, rows: Index) -> Value:
    """Returns whether a matrix is not finite, or the bias of some rows could outweigh the fill."""
    # A finite number times 0 is 0, and any other gives NaN. So this sum cannot overflow.
    zeros, is_high = Variable(splat(0.0)), Variable(splat(False))
    for matrix in matrices:
        for key in loop(len(matrix)):
            matrix.prefetch(key + _AHEAD)
            line = matrix[key]
            zeros.value += sum((line[span] * 0.0 for span in _unrolled(len(line))), splat(0.0))
    if head.bias and (limit := head.bias_limit) is not None:
        for row in loop(top, top + (rows if any(head.bias.strides[:2]) else 1)):
            for span in spans(head.all_keys):
                is_high.value |= ~(head.bias[*head.place(row)[2:], span] < limit)
    return lane_any(zeros.value.differs(0.0) | is_high.value)


def is_doubtful(head: Head, tops: Ref, rows: Index) -> Value:
    """Returns whether any row's largest score is too low to leave the fill a weight of 0."""
    assert head.source, "only plain code has a fill"
    is_low = Variable(splat(False))
    for span in spans(rows):
        is_low.value |= span.keep(tops[span] <= head.source.fill / 2, False)
    return lane_any(is_low.value)


def _unrolled(count: int) -> Iterator[Span]:
    """Yields the spans of `spans(count)` while the code is written, with no generated loop."""
    return (Span.of(start, count - start) for start in range(0, count, machine().lanes))
