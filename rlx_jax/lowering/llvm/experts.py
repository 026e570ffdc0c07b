"""One expert's rows, which a matmul reads and writes where they lie, with no sorted copy."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.numerics import wide_index
from rlx_jax.lowering.llvm.gemm import FinishRow, PackLeft
from rlx_jax.lowering.llvm.language import (
    PADDING,
    Index,
    Program,
    Ref,
    Span,
    Value,
    loop,
    minimum,
    spans,
)
from rlx_jax.lowering.llvm.language.values import INT64, convert

_AHEAD = 4  # The hardware cannot foresee which row is next, so rows are prefetched this far ahead.


def sort_by_expert(experts: Array, count: int) -> tuple[Array, Array]:
    """Returns the rows in the order of their experts, and where each expert's start in that list.

    The rows that have no expert come last, from `starts[count]` on.
    """
    experts = wide_index(experts)
    groups = jnp.where((experts >= 0) & (experts < count), experts, count).astype(jnp.int32)
    sizes = jnp.zeros(count + 2, jnp.int32).at[groups + 1].add(1)
    return jnp.argsort(groups).astype(jnp.int32), jnp.cumsum(sizes, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class ExpertRows:
    """The list of one expert's rows, inside a kernel."""

    order: Ref
    count: Value

    @classmethod
    def of(cls, sorting: tuple[Ref, Ref], expert: Index) -> "ExpertRows":
        first, stop = (convert(sorting[1][expert + i], INT64, 1) for i in range(2))
        return cls(sorting[0].shifted(first), stop - first)

    @classmethod
    def fill_the_rest(cls, program: Program, sorting: tuple[Ref, Ref], y: Ref, fill: float) -> None:
        """Adds the task that fills the rows that have no expert."""
        for _ in program.tasks(1):
            rows = cls.of(sorting, len(sorting[1]) - 2)
            for i in loop(rows.count):
                for span in spans(y.shape[1]):
                    y[rows.index(i), span] = fill

    def index(self, i: Index) -> Value:
        """Returns the number of the expert's `i`th row."""
        return convert(self.order[i], INT64, 1)

    def copy(
        self,
        source: Ref,
        top: Index,
        first: Index,
        rows: Index,
        columns: Index,
        store: Callable[[Index, Span, Value], None],
    ) -> None:
        """Hands a block of the expert's rows of `source` to `store`, a vector at a time."""
        for row in loop(rows):
            places = top + row, minimum(top + row + _AHEAD, self.count - 1)
            line, later = (source[self.index(place)].shifted(first) for place in places)
            for span in spans(columns):
                later.prefetch(span.start, level=2)
                store(row, span, line[span])

    def of_matrix(self, matrix: Ref, *, is_transposed: bool = False) -> "Gathered":
        return Gathered(self, matrix, is_transposed)

    def scatter(self, target: Ref) -> FinishRow:
        def finish(row: Index, first: Index, count: Index, sums: Ref) -> None:
            line = target[self.index(row)]
            for span in spans(count):
                line[span + first] = sums[span]

        return finish


@dataclasses.dataclass(frozen=True)
class Gathered:
    """An expert's rows of a matrix, as a `gemm.Left` that may be transposed, or a `gemm.Right`."""

    rows: ExpertRows
    matrix: Ref
    is_transposed: bool

    def packer(self, program: Program, rows: int, depth: int) -> PackLeft:
        lines, length = (depth, rows) if self.is_transposed else (rows, depth)
        packed = program.private(lines, length + PADDING)

        def store(row: Index, span: Span, value: Value) -> None:
            packed[row, span] = value

        def pack(top: Index, start: Index, rows: Index, depth: Index) -> Ref:
            # A register tile reads its left matrix one element at a time, so at any stride.
            if self.is_transposed:
                self.rows.copy(self.matrix, start, top, depth, rows, store)
                return packed.T
            self.rows.copy(self.matrix, top, start, rows, depth, store)
            return packed

        return pack

    def pack(self, panels: Ref, start: Index, first: Index, depth: Index, columns: Index) -> None:
        width = panels.shape[2]

        def store(step: Index, span: Span, value: Value) -> None:
            panels[span.start // width, step, Span(span.start % width)] = value

        self.rows.copy(self.matrix, start, first, depth, columns, store)
