"""Matmuls of small float32 matrices, a tile of registers at a time.

For each step along the depth, a tile loads a few vectors of one row of the right matrix, and
broadcasts one element of each of a few rows of the left. So the right matrix needs adjacent
columns, and the left may have any strides.
"""

import dataclasses
from collections.abc import Callable, Sequence

from rlx_jax.lowering.llvm.language import (
    Index,
    Ref,
    Span,
    Value,
    Variable,
    ceil_div,
    fma,
    loop,
    machine,
    round_up,
    splat,
)

ROW_MULTIPLE = 24
"""Every tile's height divides this."""

Finish = Callable[[Index, Span, Value], None]
"""Takes a row, some columns, and the matmul's result there."""


@dataclasses.dataclass(frozen=True)
class Tile:
    """A block of the result whose sums stay in registers: `height` rows by `vectors` vectors."""

    height: int
    vectors: int

    @classmethod
    def fit(cls, rows: int, columns: int) -> "Tile":
        """Returns the best tile for a result of at most this size.

        A large result gets 6 rows by 4 vectors, or 6 by 2 on a machine with 16 registers.
        """
        registers, needed = machine().registers, ceil_div(columns, machine().lanes)
        # The columns are shared evenly among the fewest tiles, so that the last wastes little.
        vectors = ceil_div(needed, ceil_div(needed, registers // 8))
        # The right matrix's vectors and one broadcast need registers too.
        tallest = min((registers - vectors - 1) // vectors, 8)
        heights = [height for height in range(1, tallest + 1) if ROW_MULTIPLE % height == 0]
        return cls(next((height for height in heights if height >= rows), heights[-1]), vectors)

    @property
    def width(self) -> int:
        return self.vectors * machine().lanes

    def pad_columns(self, columns: int) -> int:
        """Rounds a number of columns up to whole tiles."""
        return round_up(columns, self.width)

    def spans(self, first: Index = 0) -> list[Span]:
        return [Span(first + vector * machine().lanes) for vector in range(self.vectors)]

    def multiply(self, lefts: Sequence[Ref], right: Ref, depth: Index) -> list[list[Value]]:
        """Returns each of the rows `lefts` times the first columns of `right`."""
        spans = self.spans()
        sums = [[Variable(splat(0.0)) for _ in spans] for _ in lefts]
        # A step makes `height + vectors` loads for `height · vectors` independent FMAs.
        for step in loop(depth):
            rights = [right[step, span] for span in spans]
            for left, totals in zip(lefts, sums, strict=True):
                factor = splat(left[step])
                for vector, total in zip(rights, totals, strict=True):
                    total.value = fma(factor, vector, total.value)
        return [[total.value for total in totals] for totals in sums]

    def matmul(
        self, left: Ref, right: Ref, rows: Index, depth: Index, columns: Index, finish: Finish
    ) -> None:
        """Finishes `left[:rows, :depth] @ right[:depth, :columns]`, in whole tiles.

        So every matrix needs room to its next whole tile. Garbage there reaches no other element.
        """
        for column in loop(0, columns, self.width):
            for row in loop(0, rows, self.height):
                lefts = [left[row + i] for i in range(self.height)]
                sums = self.multiply(lefts, right.shifted(0, column), depth)
                self.finish(sums, row, column, finish)

    def finish(self, sums: list[list[Value]], row: Index, column: Index, finish: Finish) -> None:
        """Hands on each vector of the tile whose corner is at `row` and `column`."""
        for i, totals in enumerate(sums):
            for span, total in zip(self.spans(column), totals, strict=True):
                finish(row + i, span, total)


def store_to(target: Ref) -> Finish:
    """Returns a `Finish` that stores the result in `target`."""

    def finish(row: Index, span: Span, value: Value) -> None:
        target[row, span] = value

    return finish


def add_to(target: Ref) -> Finish:
    """Returns a `Finish` that adds the result to `target`."""

    def finish(row: Index, span: Span, value: Value) -> None:
        target[row, span] += value

    return finish
