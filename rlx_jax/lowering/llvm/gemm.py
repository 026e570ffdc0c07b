"""Large matmuls, blocked for the caches as in Goto and van de Geijn's GEMM.

A task owns a block of the result. It packs a slab of its columns of the right matrix as float32
panels, which stay in the second-level cache while strips of the left matrix pass over them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from rlx_jax.lowering.llvm.language import (
    PADDING,
    Index,
    Program,
    Ref,
    Span,
    Value,
    block_length,
    blocks,
    ceil_div,
    copy,
    copy_transposed,
    loop,
    machine,
    minimum,
    round_up,
    spans,
    subroutine,
    when,
)
from rlx_jax.lowering.llvm.language.values import as_value
from rlx_jax.lowering.llvm.tiles import ROW_MULTIPLE, Tile, add_to, store_to
from rlx_jax.policy.configs import Config

FinishRow = Callable[[Index, Index, Index, Ref], None]
"""Takes a row, the first of some columns, their count, and the matmul's result there."""

_DEEPEST = 1024  # A slab has at most this depth. Each further slab reads and writes the sums again.
_DEEPEST_TRANSPOSED = 256  # Packing such a left matrix is slow, and a wide slab does it less often.
_SHORT, _DEEPEST_SHORT = 128, 128  # Few rows wait on memory, which gives wide slabs faster.
_SLAB_PER_LANE = 4096  # 256 KiB with AVX-512, a quarter of the second-level cache that it has.
_TALLEST = 1056  # A task has at most this many rows. It is a multiple of `_PACKED_ROWS`.
_PACKED_ROWS = 96  # The left matrix is packed this many rows at a time, which is whole tiles.
_TASKS_PER_CORE = 4  # With several each, a core that falls behind holds the others up less.
_AHEAD = 8  # Rows of the right matrix are prefetched this far ahead.
_LARGEST_COPY = 2**22  # A left matrix of up to this many elements is transposed once for all tasks.

_copy_transposed = subroutine(copy_transposed)

PackLeft = Callable[[Index, Index, Index, Index], Ref]
"""Takes the first row and step of a block and how many of each it has, and gives it as float32."""


class Left(Protocol):
    """A left matrix that is not in memory as such, like the patches of an image."""

    def packer(self, program: Program, rows: int, depth: int) -> PackLeft:
        """Returns the function that forms blocks of at most this size."""
        ...


class Right(Protocol):
    """A right matrix that is not in memory as such."""

    def pack(self, panels: Ref, start: Index, first: Index, depth: Index, columns: Index) -> None:
        """Forms the slab at a step and a column, as `pack_panels` would."""
        ...


@dataclasses.dataclass(frozen=True)
class Blocking:
    """The most rows and columns of a task, and the depth of a slab.

    Only the depth affects the order of the sums, and it does not depend on the number of cores.
    """

    tile: Tile
    rows: int
    depth: int
    columns: int

    @classmethod
    def of(cls, left: Ref, right: Ref, cores: int, config: Config) -> "Blocking":
        """Chooses the blocks for two matrices, by their sizes and by how they are stored."""
        (rows, depth), is_short = left.shape, len(left) <= _SHORT and right.strides[1] == 1
        how = {"is_transposed": left.strides[1] != 1, "is_short": is_short}
        return cls.fit(rows, depth, right.shape[1], cores, config, **how)

    @classmethod
    def fit(
        cls,
        rows: int,
        depth: int,
        columns: int,
        cores: int,
        config: Config,
        *,
        is_transposed: bool = False,
        is_short: bool = False,
    ) -> "Blocking":
        """Chooses blocks that fit the caches, and are numerous enough to keep `cores` busy."""
        tile, deepest = Tile.fit(rows, columns), _DEEPEST
        per_lane = config.size("slab_per_lane", _SLAB_PER_LANE)
        if is_transposed:
            deepest, per_lane = _DEEPEST_TRANSPOSED, 2 * per_lane
        elif is_short:
            deepest = _DEEPEST_SHORT
        slab = round_up(ceil_div(depth, ceil_div(depth, deepest)), machine().lanes)
        widest = max(per_lane * machine().lanes // max(slab, 128), tile.width)
        down, across = ceil_div(rows, _TALLEST), ceil_div(columns, widest)
        # Start from the largest blocks that fit, and cut their longer side until there are enough
        # tasks. Twice as many are needed if the cores cannot share them evenly.
        while True:
            height = round_up(ceil_div(rows, down), ROW_MULTIPLE)
            width = tile.pad_columns(ceil_div(columns, across))
            tasks = ceil_div(rows, height) * ceil_div(columns, width)
            is_balanced = tasks >= _TASKS_PER_CORE * cores * (2 if tasks % cores else 1)
            if cores == 1 or is_balanced or (height <= 4 * ROW_MULTIPLE and width == tile.width):
                return cls(tile, height, slab, width)
            if width == tile.width or height > max(width, 4 * ROW_MULTIPLE):
                down += 1
            else:
                across += 1

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns how many blocks a result of this size has across, and down."""
        return ceil_div(columns, self.columns), ceil_div(rows, self.rows)


def with_adjacent_rows(program: Program, left: Ref, columns: int) -> Ref:
    """Returns `left`, or a copy whose rows are contiguous, for a matmul with so many columns.

    A transposed view may get a stage that copies it, since each block of columns would otherwise
    transpose it again.
    """
    rows, depth = left.shape
    if left.strides[1] == 1 or rows * depth > _LARGEST_COPY or columns < 256:
        return left
    copied = program.shared(round_up(rows, 16), round_up(depth, 16) + PADDING)
    for down, across in program.tasks(ceil_div(rows, 256), ceil_div(depth, 256)):
        top, start = down * 256, across * 256
        sizes = block_length(depth, start, 256), block_length(rows, top, 256)
        _copy_transposed(
            copied.shifted(top, start), left.shifted(top, start).T, *sizes, prefetch=True
        )
    program.barrier()
    return copied.corner(rows, depth)


def pack_panels(panels: Ref, right: Ref, depth: Index, columns: Index) -> None:
    """Copies a slab of the right matrix into `[panels, depth, tile width]`, as float32.

    A register tile then reads its panel from start to end.
    """
    width = panels.shape[2]
    if right.strides[1] != 1:
        for first, count in blocks(columns, width):
            _copy_transposed(panels[first // width], right.T.shifted(first), count, depth)
    else:
        _copy_to_panels(panels, right, depth, columns)


@subroutine
def _copy_to_panels(panels: Ref, right: Ref, depth: Index, columns: Index) -> None:
    width = panels.strides[1]
    for step in loop(depth):
        for span in spans(columns):
            right.prefetch(step + _AHEAD, span.start)
            panels[span.start // width, step, Span(span.start % width)] = right[step, span]


def _left_packer(program: Program, left: "Ref | Left", slab: int) -> PackLeft:
    """Returns a function that gives some rows of the left matrix as float32."""
    if not isinstance(left, Ref):
        return left.packer(program, _PACKED_ROWS, slab)
    if left.strides[1] == 1 and left.dtype == np.float32:
        return lambda top, start, rows, depth: left.shifted(top, start)
    packed = program.private(_PACKED_ROWS, slab + PADDING)

    def pack(top: Index, start: Index, rows: Index, depth: Index) -> Ref:
        if left.strides[1] == 1:
            copy(packed, left.shifted(top, start), rows, depth)
        else:
            _copy_transposed(packed, left.shifted(top, start).T, depth, rows, prefetch=True)
        return packed

    return pack


def gemm(
    program: Program,
    left: Ref,
    right: Ref,
    finish: FinishRow,
    blocking: Blocking,
    *,
    live_depth: "Index | None" = None,
    live_columns: "Index | None" = None,
) -> None:
    """Adds the tasks that finish `left @ right`, where either may be a transposed view.

    Each piece of a row is finished once, straight from the first-level cache. `live_depth` and
    `live_columns` cut the matrices shorter than their shapes.
    """
    (height, depth), width = left.shape, right.shape[1]
    sizes = height, depth if live_depth is None else live_depth
    sizes += (width if live_columns is None else live_columns,)
    for place in program.tasks(*blocking.grid(height, width)):
        multiply_block(program, left, right, finish, blocking, place, sizes, depth)


def multiply_block(
    program: Program,
    left: "Ref | Left",
    right: "Ref | Right",
    finish: FinishRow,
    blocking: Blocking,
    place: Sequence[Index],
    sizes: Sequence[Index],
    deepest: int,
) -> None:
    """Finishes the block of `left @ right` at a place in `blocking.grid`, in the open task.

    `sizes` are the rows, the depth and the columns of the matmul. The depth is at least 1, and at
    most `deepest`.
    """
    (height, depth, width), tile, has_slabs = sizes, blocking.tile, deepest > blocking.depth
    first, top = place[0] * blocking.columns, place[1] * blocking.rows
    rows = block_length(height, top, blocking.rows)
    columns = block_length(width, first, blocking.columns)
    # A `Right` may write a vector's length of steps past its last.
    room = blocking.depth + PADDING * (not isinstance(right, Ref))
    panels = program.private(blocking.columns // tile.width, room, tile.width)
    # With one slab, a strip is finished as soon as it is formed, so one strip of sums will do.
    sums = program.private(blocking.rows if has_slabs else tile.height, blocking.columns)
    pack_left = _left_packer(program, left, blocking.depth)
    with when(columns > 0):
        for start, steps in blocks(depth, blocking.depth):
            if isinstance(right, Ref):
                pack_panels(panels, right.shifted(start, first), steps, columns)
            else:
                right.pack(panels, start, first, steps, columns)
            for group, count in blocks(rows, _PACKED_ROWS):
                source = pack_left(top + group, start, count, steps)
                for row, live in blocks(count, tile.height):
                    strip = sums.shifted(group + row) if has_slabs else sums
                    # A strip that passes the last row repeats that row.
                    lefts = [source[row + minimum(i, live - 1)] for i in range(tile.height)]
                    is_later = as_value(start > 0)
                    _strip(tile, lefts, panels, steps, columns, strip, is_later)
                    with when(start + steps >= depth):
                        for i in loop(live):
                            finish(top + group + row + i, first, columns, strip[i])


@subroutine
def _strip(
    tile: Tile,
    lefts: list[Ref],
    panels: Ref,
    depth: Index,
    columns: Index,
    sums: Ref,
    is_later: Value,
) -> None:
    """Multiplies a few rows by every panel. After the first slab, it adds to the sums so far."""
    for column in loop(0, columns, tile.width):
        with when(is_later):
            for i in range(tile.height):
                # One prefetch for each cache line of 16 floats fetches the sums during the matmul.
                for span in tile.spans(column)[:: max(16 // machine().lanes, 1)]:
                    sums.prefetch(i, span.start, level=2)
        own = panels[column // tile.width]
        products = tile.multiply(lefts, own, depth)
        with when(is_later):
            tile.finish(products, 0, column, add_to(sums))
        with when(~is_later):
            tile.finish(products, 0, column, store_to(sums))
