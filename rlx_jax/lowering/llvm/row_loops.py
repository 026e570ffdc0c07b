"""Stages that go over the rows of a matrix, and may sum its columns for a weight's gradient."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    block_length,
    ceil_div,
    fill,
    loop,
    round_up,
    spans,
    splat,
)

_TASK_ELEMENTS = 2**16
_MOST_PARTS = 128
_FEWEST_SUMMED_ROWS = 16  # So that the partial sums are far smaller than the matrix.
_LONGEST_SUM = 2048
_COLUMNS = 1024

Add = Callable[[Span, Sequence[Value | None]], None]
"""Adds a vector to each of some totals. A total whose vector is None is left as it is."""


def as_rows(array: Any) -> Any:
    """An array as a matrix, with its last axis for the columns. None stays None."""
    return None if array is None else array.reshape(-1, array.shape[-1])


def each_row(program: Program, rows: int, width: int) -> Iterator[Index]:
    """A stage that loops over rows, with enough of them in a task to be worth its ticket."""
    height = ceil_div(_TASK_ELEMENTS, width)
    for task in program.tasks(ceil_div(rows, height)):
        first = task * height
        yield from loop(first, first + block_length(rows, first, height))


def each_row_with_sums(
    program: Program, rows: int, width: int, totals: Sequence[Ref | None]
) -> Iterator[tuple[Index, Add]]:
    """`each_row`, with a function that adds a vector to each of `totals` that is not None.

    Each task has sums of its own, which a second stage adds in order.
    """
    wanted = [index for index, total in enumerate(totals) if total]
    if not wanted:
        yield from ((row, lambda span, values: None) for row in each_row(program, rows, width))
        return
    height = max(ceil_div(_TASK_ELEMENTS, width), ceil_div(rows, _MOST_PARTS), _FEWEST_SUMMED_ROWS)
    height = min(height, _LONGEST_SUM)
    partial = program.shared(ceil_div(rows, height), len(wanted), round_up(width, 16))

    for task in program.tasks(len(partial)):
        own, first = partial[task], task * height

        def add(span: Span, values: Sequence[Value | None], own: Ref = own) -> None:
            for place, index in enumerate(wanted):
                if (value := values[index]) is not None:
                    own[place, Span(span.start)] += value

        fill(own, 0.0)
        for row in loop(first, first + block_length(rows, first, height)):
            yield row, add

    program.barrier()
    for block in program.tasks(ceil_div(width, _COLUMNS)):
        first = block * _COLUMNS
        for span in spans(block_length(width, first, _COLUMNS), first):
            sums = [Variable(splat(0.0)) for _ in wanted]
            for part in loop(len(partial)):
                for place, total in enumerate(sums):
                    total.value += partial[part, place, Span(span.start)]
            for target, total in zip(filter(None, totals), sums, strict=True):
                target[span] = total.value
