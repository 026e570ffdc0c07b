"""Reads a panel of packed weights, for a vector of its columns at a time."""

import dataclasses
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

from rlx_jax.lowering.common.quant.layout import PANEL, RUN, Layout
from rlx_jax.lowering.common.quant.schemes import field_value
from rlx_jax.lowering.llvm.language import (
    Index,
    Ref,
    Span,
    Value,
    ceil_div,
    copy_transposed,
    fma,
    loop,
    machine,
    minimum,
    subroutine,
)
from rlx_jax.lowering.llvm.language.bytes import byte, look_up_bytes
from rlx_jax.lowering.llvm.language.values import FLOAT

_CONVERSIONS: Any = types.SimpleNamespace(
    from_integer=lambda integers: integers.cast("sitofp", FLOAT),
    from_bits=lambda bits: bits.cast("bitcast", FLOAT),
    from_half_bits=lambda bits: (
        bits.cast("trunc", "i16").cast("bitcast", "half").cast("fpext", FLOAT)
    ),
)
_copy_transposed = subroutine(copy_transposed)


def why_not(layout: Layout) -> str | None:
    group = layout.scheme.group
    if group % RUN and (RUN % group or group % 4):
        return f"takes blocks of 4, 8, 16 or a multiple of {RUN} weights, not {group}"
    return None


def piece_length(layout: Layout) -> int:
    """Returns how many steps of a run have one scale."""
    return min(layout.scheme.group, RUN)


def byte_offset(layout: Layout) -> int:
    """Returns what `Run.quad`'s unsigned bytes exceed their levels by."""
    return -min(layout.scheme.levels)


@dataclasses.dataclass(frozen=True)
class Run:
    """32 steps of some columns of a `[rows, 64]` panel."""

    layout: Layout
    panel: Ref
    index: Index
    columns: Span

    @functools.cached_property
    def _words(self) -> Ref:
        return self.panel.shifted(self.layout.starts[-1] + self.index * self.layout.scheme.bits)

    def prefetch(self, rows_ahead: int) -> None:
        for row in range(self.layout.scheme.bits):
            self._words.prefetch(row + rows_ahead, self.columns.start)

    def quad(self, number: int) -> Value:
        """Returns the levels of four steps, as the bytes of a word. See `byte_offset`."""
        pieces = []
        for width, lowest in self.layout.planes():
            row, place = divmod(number, 8 // width)
            word, shift = self._words[lowest + row, self.columns], width * place - lowest
            word = word >> shift if shift >= 0 else word << -shift
            pieces.append(word if width == 8 else word & 0x01010101 * (2**width - 1 << lowest))
        codes, table = functools.reduce(operator.or_, pieces), self.layout.scheme.table
        return look_up_bytes([n - min(table) for n in table], codes) if table else codes

    def fields(self, step: int) -> tuple[Value, Value | None, Value | None]:
        """Returns the scale, the bias and the zero point of one of its steps."""
        places = self.layout.field_places(self.index * RUN + step)
        values = [
            field_value(field, self.panel[row, self.columns], shift, _CONVERSIONS)
            for field, row, shift in places
        ]
        return self.layout.scheme.combine(values)

    def weights(self) -> Iterator[tuple[int, Value]]:
        """Yields each step with its weights."""
        length, offset = piece_length(self.layout), float(byte_offset(self.layout))
        for first in range(0, RUN, length):
            scale, bias, zero = self.fields(first)
            zero = offset if zero is None else zero + offset
            for start in range(first, first + length, 4):
                quad = self.quad(start // 4)
                for i in range(4):
                    level = byte(quad, i).cast("sitofp", FLOAT) - zero
                    yield start + i, level * scale if bias is None else fma(level, scale, bias)


def _decode(
    layout: Layout, words: Ref, target: Ref, start: Index, steps: Index, column: Index
) -> None:
    """Writes a vector of columns to `target[step, :lanes]`, in whole runs from step `start` on."""
    panel, columns = words[column // PANEL], Span(column % PANEL)
    for done in loop(0, steps, RUN):
        run, rows = Run(layout, panel, (start + done) // RUN, columns), target.shifted(done)
        run.prefetch(words.strides[0] // PANEL)  # That is the same place in the next panel.
        for step, weights in run.weights():
            rows[step, Span(0)] = weights


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The weights as a `gemm.Right`. A slab's depth must be a multiple of a run."""

    layout: Layout
    words: Ref

    def pack(self, panels: Ref, start: Index, first: Index, depth: Index, columns: Index) -> None:
        width = panels.shape[2]
        for column in loop(0, columns, machine().lanes):
            target = panels[column // width].shifted(0, column % width)
            _decode(self.layout, self.words, target, start, depth, first + column)


@dataclasses.dataclass(frozen=True)
class DecodedTranspose:
    """Their transpose as a `gemm.Right`. A block's width must be a multiple of `PANEL`."""

    layout: Layout
    words: Ref
    scratch: Ref
    """It has `PANEL` rows, with room for a slab's depth."""

    def pack(self, panels: Ref, start: Index, first: Index, depth: Index, columns: Index) -> None:
        width = panels.shape[2]
        for done in loop(0, columns, PANEL):
            count = minimum(columns - done, PANEL)
            for column in loop(0, depth, machine().lanes):
                target = self.scratch.shifted(0, column)
                _decode(self.layout, self.words, target, first + done, count, start + column)
            for part in loop(ceil_div(count, width)):
                rows = minimum(count - part * width, width)
                source = self.scratch.shifted(part * width)
                _copy_transposed(panels[done // width + part], source, rows, depth)
