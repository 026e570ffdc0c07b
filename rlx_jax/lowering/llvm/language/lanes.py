"""Operations across the lanes of vectors."""

import operator
from collections.abc import Callable, Iterable, Sequence

from rlx_jax.lowering.llvm.language.builder import machine
from rlx_jax.lowering.llvm.language.values import (
    BOOL,
    INT32,
    Operand,
    Value,
    as_value,
    call,
    convert,
    instruction,
    maximum,
)


def _integers(numbers: Iterable[int]) -> Value:
    items = [f"i32 {number}" for number in numbers]
    return Value(INT32, len(items), f"<{', '.join(items)}>")


def iota() -> Value:
    """Returns a vector that holds the number of each lane."""
    return _integers(range(machine().lanes))


def splat(x: Operand) -> Value:
    """Returns a vector with `x` in every lane."""
    return convert(x, as_value(x).kind, machine().lanes)


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    """Returns the lanes `picks` of `a` and `b`, which are numbered as one vector."""
    order = _integers(picks)
    return instruction(a.kind, order.lanes, f"shufflevector {a}, {b}, {order}")


def swap_pairs(x: Value) -> Value:
    """Exchanges each even lane with the odd lane after it."""
    return shuffle(x, x, (lane ^ 1 for lane in range(x.lanes)))


def _reduce(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Combines all the lanes into a scalar, by halving the vector in a fixed order."""
    while (half := x.lanes // 2) > 1:
        x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, 2 * half)))
    return combine(*(instruction(x.kind, 1, f"extractelement {x}, i32 {i}") for i in range(2)))


def lane_sum(x: Value) -> Value:
    return _reduce(operator.add, x)


def lane_max(x: Value) -> Value:
    return _reduce(maximum, x)


def lane_any(x: Value) -> Value:
    return call(f"llvm.vector.reduce.or.v{x.lanes}i1", BOOL, 1, x)


def _exchange(a: Value, b: Value, run: int) -> tuple[Value, Value]:
    """Swaps the odd runs of lanes of `a` with the even ones of `b`."""
    evens = [i + (a.lanes - run) * bool(i & run) for i in range(a.lanes)]
    return shuffle(a, b, evens), shuffle(a, b, [i + run for i in evens])


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Returns the columns of a square of vectors."""
    rows, run = list(rows), 1
    # Each round swaps the off-diagonal blocks of side `run`, in every square of twice that.
    while run < len(rows):
        for i in range(len(rows)):
            if not i & run:
                rows[i], rows[i + run] = _exchange(rows[i], rows[i + run], run)
        run *= 2
    return rows


def lane_sums(rows: Sequence[Value]) -> Value:
    """Returns the sum of row `i` in lane `i`, for a third of the work of summing each by itself."""
    rows, run = list(rows), 1
    # This is a transpose that adds each exchanged pair, so every round halves the vectors.
    while run < rows[0].lanes:
        rows += rows[-1:] * (len(rows) % 2)
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [operator.add(*_exchange(a, b, run)) for a, b in pairs]
        run *= 2
    return rows[0]
