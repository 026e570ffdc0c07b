"""Stages that go over the rows of a matrix, and may sum its columns for a weight's gradient."""

from collections.abc import Callable, Iterator, Sequence
from typing import overload

from jax import Array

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

_TASK_ELEMENTS = 2**16  # A task has enough elements to repay the cost of taking it.
_MOST_PARTS = 128  # The second stage adds at most this many, unless `_LONGEST_SUM` needs more.
_FEWEST_SUMMED_ROWS = 16  # So that the partial sums are far smaller than the matrix.
_LONGEST_SUM = 2048  # The rounding error of a running sum grows with its length.
_COLUMNS = 1024  # A task of the second stage takes this many columns.

Add = Callable[[Span, Sequence[Value | None]], None]
"""Adds a vector to each of some totals. A total whose vector is None is left as it is."""


@overload
def as_rows(array: Array) -> Array: ...
@overload
def as_rows(array: None) -> None: ...
def as_rows(array: Array | None) -> Array | None:
    """Reshapes an array to a matrix, with its last axis for the columns. None stays None."""
    return None if array is None else array.reshape(-1, array.shape[-1])


def each_row(
    program: Program, rows: int, width: int, task_elements: int = _TASK_ELEMENTS
) -> Iterator[Index]:
    """Shares out the rows in tasks of about `task_elements`, and loops over the rows of one."""
    height = ceil_div(task_elements, width)
    for task in program.tasks(ceil_div(rows, height)):
        first = task * height
        yield from loop(first, first + block_length(rows, first, height))


def each_row_with_sums(
    program: Program, rows: int, width: int, totals: Sequence[Ref | None]
) -> Iterator[tuple[Index, Add]]:
    """Loops like `each_row`, with a function that adds to those of `totals` that are not None.

    Each task has sums of its own, which a second stage adds in order.
    """
    wanted = [index for index, total in enumerate(totals) if total]
    if not wanted:
        yield from ((row, lambda span, values: None) for row in each_row(program, rows, width))
        return
    # The split depends on the shape alone, so the sums have the same bits on any number of cores.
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


def add_parts(program: Program, parts: Ref, total: Ref) -> None:
    """Adds a stage that sums the rows of `parts`, in order."""
    program.barrier()
    for block in program.tasks(ceil_div(len(total), 8 * _COLUMNS)):
        first = block * 8 * _COLUMNS
        for span in spans(block_length(len(total), first, 8 * _COLUMNS), first):
            running = Variable(splat(0.0))
            for part in loop(len(parts)):
                running.value += parts[part, span]
            total[span] = running.value
