"""Cuts a matrix of any shape into tiles, with no padding.

Mosaic GPU has no masked access. So where tiles do not divide an axis, the last one is moved back to
end where the axis does. It then overlaps the one before. Sums leave the overlap out, and stores
write the same values twice. One program takes both tiles, so that no two programs write one place.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu.launching import THREADS
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Registers, Value, thread_layout
from rlx_jax.lowering.pallas import ArrayOrType, Index, Ref

_Carry = TypeVar("_Carry")

USUAL = 16
"""A thread takes about this many elements of a tile, so that enough loads are in flight."""


@dataclasses.dataclass(frozen=True)
class Span:
    """A tile's place along one axis."""

    start: Index
    size: int
    overlap: Index | None = None
    """The tile before also has this many of the first positions. None stands for a certain 0."""

    @property
    def slice(self) -> pl.Slice:
        return pl.ds(self.start, self.size)


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis of `length`, cut into pieces of `size`, of which a program takes `run` in a row."""

    length: int
    size: int
    run: int = 1

    @property
    def pieces(self) -> int:
        return pl.cdiv(self.length, self.size)

    @property
    def programs(self) -> int:
        """The number of programs. The last one also takes the piece that was moved back."""
        return pl.cdiv(self.length // self.size, self.run)

    def among(self, programs: int) -> "Cut":
        """Returns the cut that shares the pieces among at most that many programs."""
        return dataclasses.replace(self, run=pl.cdiv(self.length // self.size, max(programs, 1)))

    def span(self, piece: Index) -> Span:
        first, last = piece * self.size, self.length - self.size
        if self.length % self.size == 0 or (isinstance(first, int) and first <= last):
            return Span(first, self.size)
        start = last if isinstance(first, int) else jnp.minimum(first, last)
        return Span(start, self.size, first - start)

    def spans(self) -> list[Span]:
        return list(map(self.span, range(self.pieces)))

    def fold(
        self, program: Index, step: Callable[[Span, _Carry], _Carry], carry: _Carry = None
    ) -> _Carry:
        """Repeats `carry = step(span, carry)` for each of a program's pieces."""
        first = program * self.run if self.programs > 1 else 0
        if self.programs == self.pieces:
            return step(self.span(first), carry)
        stop = self.pieces
        if self.programs > 1:
            stop = jnp.where(program == self.programs - 1, stop, first + self.run)
        return lax.fori_loop(first, stop, lambda i, carry: step(self.span(i), carry), carry)

    def fold_all(self, step: Callable[[Span, _Carry], _Carry], carry: _Carry = None) -> _Carry:
        return self.among(1).fold(0, step, carry)


@dataclasses.dataclass(frozen=True)
class Block:
    """One tile's place in the last two axes of some arrays."""

    registers: Registers
    rows: Span
    columns: Span
    leading: tuple[Index, ...] = ()

    def load(self, ref: Ref, dtype: DTypeLike | None = jnp.float32) -> Array:
        return self.registers.load(self.window(ref), dtype)

    def store(self, ref: Ref, tile: Array) -> None:
        self.registers.store(self.window(ref), tile)

    def per_row(self, refs: Any, *leading: Index, dtype: DTypeLike | None = jnp.float32) -> Any:
        """Loads this tile's entries of vectors that have one for each row. `refs` is a pytree."""
        return self._lines(refs, (*leading, self.rows.slice), DOWN, dtype)

    def per_column(self, refs: Any, *leading: Index) -> Any:
        return self._lines(refs, (*leading, self.columns.slice), ACROSS, jnp.float32)

    def sides(self, refs: Sequence[Ref]) -> list[Value]:
        """Loads a chain's side inputs, each of which is a matrix or a vector over the columns."""
        return [self.load(ref) if ref.ndim > 1 else self.per_column(ref) for ref in refs]

    def store_line(self, ref: Ref, *leading: Index, line: Any) -> None:
        span = self.rows if line.axis == DOWN else self.columns
        self.registers.store(ref.at[(*leading, span.slice)], line)

    def without_overlap(self, tile: Array, axis: int, fill: float = 0) -> Array:
        """Returns a tile with `fill` in the rows or the columns that the tile before also has."""
        overlap = (self.rows, self.columns)[axis].overlap
        if overlap is None:
            return tile
        return jnp.where(self.registers.index(axis) >= overlap, tile, tile.dtype.type(fill))

    def window(self, ref: Ref) -> Ref:
        return ref.at[(*self.leading, self.rows.slice, self.columns.slice)]

    def _lines(self, refs: Any, index: tuple[Any, ...], axis: int, dtype: DTypeLike | None) -> Any:
        return map_refs(lambda ref: self.registers.load_line(ref.at[index], axis, dtype), refs)


def map_refs(f: Callable[[Ref], Any], refs: Any) -> Any:
    """Maps over a pytree of references. Under `vmap` each is a view, which is a pytree itself."""
    return jax.tree.map(f, refs, is_leaf=lambda leaf: hasattr(leaf, "dtype"))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a matrix is cut into tiles. By default, each program takes one."""

    registers: Registers
    down: Cut
    across: Cut
    holds_rows: bool
    """Whether all the tiles across a row fit in the registers at once."""

    @classmethod
    def of(
        cls,
        launch: Launch,
        shape: Sequence[int],
        arrays: Sequence[ArrayOrType],
        most: int = 2 * USUAL,
        alignment: int = 0,
        *,
        sums_down: bool = False,
    ) -> "Tiling":
        """Returns tiles that give a thread up to `most` elements, and few past the matrix's end.

        Args:
            launch: The circumstances of the call.
            shape: The matrix's.
            arrays: Those that the kernel reads and writes. The narrowest gets 16-byte accesses.
            most: How many elements of each array a thread can hold at once.
            alignment: A divisor of every offset at which the matrix lies in those arrays.
            sums_down: Whether the kernel sums a tile's rows.
        """
        rows, width = shape
        vector = math.gcd(width, alignment, 16 // min(a.dtype.itemsize for a in arrays))
        vectors, limit = width // vector, max(most // vector, 1)
        across = _threads_across(rows, vectors, limit)
        down = min(THREADS // across, _power_of_2_up_to(rows))
        if sums_down and down > 1 and vector > 4:  # Mosaic sums no more than that across warps.
            return cls.of(launch, shape, arrays, most, 4)
        needed = pl.cdiv(vectors, across)
        holds_rows = needed <= limit
        # A tile cannot be wider than a row, so a row that the threads do not divide takes two.
        limit = min(limit if holds_rows else max(USUAL // vector, 1), vectors // across)
        repeats = pl.cdiv(needed, pl.cdiv(needed, limit))
        stacked = max(min(USUAL // (needed * vector), rows // down), 1)
        tile = down * stacked, across * vector * repeats
        registers = Registers(launch, tile, thread_layout(down, across, vector))
        return cls(registers, Cut(rows, tile[0]), Cut(width, tile[1]), holds_rows)

    @property
    def grid(self) -> tuple[int, int]:
        return self.down.programs, self.across.programs

    def in_slabs(self, programs: int) -> "Tiling":
        """Returns the tiling in which each of about that many programs goes down many rows."""
        return dataclasses.replace(self, down=self.down.among(programs // self.across.programs))

    def block(self, rows: Span, columns: Span, *leading: Index) -> Block:
        return Block(self.registers, rows, columns, leading)

    def each(self, i: Index, j: Index, visit: Callable[[Block], None], *leading: Index) -> None:
        """Calls `visit` on each tile of the program at `(i, j)` in the grid."""

        def row(rows: Span, _: None) -> None:
            self.across.fold(j, lambda columns, _: visit(self.block(rows, columns, *leading)))

        self.down.fold(i, row)


def _power_of_2_up_to(number: int) -> int:
    return 1 << number.bit_length() - 1


def _threads_across(rows: int, vectors: int, limit: int) -> int:
    """Returns how many threads share a row of `vectors`, if each should hold at most `limit`."""
    widest = min(_power_of_2_up_to(vectors), THREADS)
    # Under 8 threads would not read whole cache lines.
    options = [n for n in (8, 16, 32, 64) if n < widest and pl.cdiv(vectors, n) <= limit]

    def cost(across: int) -> tuple[int, ...]:
        idle = THREADS - min(across * _power_of_2_up_to(rows), THREADS)
        # A sum along a row that spans several warps has to go through shared memory.
        return idle, -vectors % across, across > 32, -across

    return min([*options, widest], key=cost)
