"""The loops, branches and variables of the generated code."""

import contextlib
from collections.abc import Iterator

from rlx_jax.lowering.llvm.language.builder import builder
from rlx_jax.lowering.llvm.language.values import (
    INT64,
    Index,
    Operand,
    Value,
    as_value,
    convert,
    instruction,
    minimum,
)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, start: Operand) -> None:
        self._start = as_value(start)
        self._slot = f"%{builder().fresh()}"
        # LLVM turns an `alloca` into registers only if it is in the function's first block.
        builder().entry.append(f"{self._slot} = alloca {self._start.type}")
        self.value = start

    @property
    def value(self) -> Value:
        like = self._start
        return instruction(like.kind, like.lanes, f"load {like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        new = convert(new, self._start.kind, self._start.lanes)
        builder().emit(f"store {new}, ptr {self._slot}")


def _branch(condition: Value, then: str, otherwise: str) -> None:
    builder().emit(f"br {condition}, label %{then}, label %{otherwise}")


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Runs the block only if a scalar condition holds."""
    then, after = builder().fresh(), builder().fresh()
    _branch(as_value(condition), then, after)
    builder().emit(f"{then}:")
    yield
    builder().emit(f"br label %{after}\n{after}:")


@contextlib.contextmanager
def repeat_while(again: Variable) -> Iterator[None]:
    """Runs the block for as long as a boolean variable holds, which may be not at all."""
    body, after = builder().fresh(), builder().fresh()
    _branch(again.value, body, after)
    builder().emit(f"{body}:")
    yield
    _branch(again.value, body, after)
    builder().emit(f"{after}:")


def loop(first: Index, stop: "Index | None" = None, step: int = 1) -> Iterator[Index]:
    """Generates a loop like `range`, with a positive step. The `for` body is written once."""
    if stop is None:
        first, stop = 0, first
    # A loop that is known to run at most once needs no code, and its index stays a Python int.
    if isinstance(first, int) and isinstance(stop, int) and stop - first <= step:
        yield from range(first, stop, step)
        return
    counter = Variable(convert(first, INT64, 1))
    again = Variable(counter.value < stop)
    with repeat_while(again):
        index = counter.value
        yield index
        counter.value = index + step
        again.value = counter.value < stop


def blocks(count: Index, size: int) -> Iterator[tuple[Index, Index]]:
    """Loops over pieces of at most `size`, and gives the start and the length of each."""
    for start in loop(0, count, size):
        yield start, block_length(count, start, size)


def block_length(count: Index, start: Index, size: int) -> Index:
    """Returns the length of the piece at `start`, which is static if all pieces have the same."""
    if isinstance(count, int) and (count % size == 0 or count < size):
        return min(count, size)
    return minimum(count - start, size)
