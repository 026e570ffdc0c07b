"""Multiplies a band of a few rows by packed weights, which stay in registers.

The bytes of a piece of 32 steps are multiplied as they are. The scale, the offset and the bias are
applied once to the piece's sum, the last two through the sum of its inputs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx_jax.lowering.common.quant.layout import PANEL, RUN, Layout
from rlx_jax.lowering.common.quant.matmul import PackedMap
from rlx_jax.lowering.llvm.gemm import FinishRow
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    blocks,
    fma,
    lane_max,
    lane_sum,
    loop,
    machine,
    maximum,
    minimum,
    spans,
    splat,
    where,
)
from rlx_jax.lowering.llvm.language.builder import builder
from rlx_jax.lowering.llvm.language.bytes import byte, dot_bytes
from rlx_jax.lowering.llvm.language.lanes import iota
from rlx_jax.lowering.llvm.language.values import FLOAT, INT32, constant, intrinsic
from rlx_jax.lowering.llvm.quant.panels import Run, byte_offset, piece_length

_AHEAD_ROWS = 16  # The codes are prefetched 4 KiB ahead.


def tallest_band(linear_map: PackedMap) -> int:
    """Returns how many rows can share one decoding of the weights."""
    return 6 if linear_map.activations and machine().registers == 32 else 4


@dataclasses.dataclass(frozen=True)
class _Inputs:
    """A band's rows in float32, with zeros after their end, and what is known of each piece."""

    values: Ref
    """`[rows, steps]`. If the inputs are rounded, each run starts with its 32 bytes."""
    sums: Ref
    scales: Ref | None
    """The unit of each run's bytes."""

    @classmethod
    def allocate(cls, program: Program, linear_map: PackedMap, height: int) -> "_Inputs":
        layout, steps = linear_map.layout, linear_map.layout.runs * RUN
        scales = program.private(height, layout.runs) if linear_map.activations else None
        pieces = steps // piece_length(layout)
        return cls(program.private(height, steps), program.private(height, pieces), scales)

    def prepare(self, layout: Layout, row: Index, source: Ref) -> None:
        lanes, length, values = machine().lanes, piece_length(layout), self.values[row]
        if layout.depth % RUN:
            for span in spans(RUN, len(values) - RUN):
                values[span] = 0.0
            for span in spans(layout.depth):
                values[span] = source[span]
            source = values
        for run in loop(layout.runs):
            places = [Span(run * RUN + first) for first in range(0, RUN, lanes)]
            vectors = [source[span] for span in places]
            if self.scales:
                vectors = self._round(row, run, vectors)
            else:
                for span, vector in zip(places, vectors, strict=True):
                    values[span] = vector
            for first in range(0, RUN, length):
                own = vectors[first // lanes : (first + length - 1) // lanes + 1]
                if length < lanes:
                    own = [where((iota() // length).equals(first % lanes // length), own[0], 0.0)]
                self.sums[row, (run * RUN + first) // length] = lane_sum(sum(own[1:], own[0]))

    def _round(self, row: Index, run: Index, vectors: list[Value]) -> list[Value]:
        """Stores a run as bytes, as `round_to_int8` rounds it, and returns what those stand for."""
        assert self.scales
        largest = splat(0.0)
        for vector in vectors:
            largest = maximum(abs(vector), largest)
        top = lane_max(largest)
        inverse, unit = where(top > 0.0, 127.0 / top, 0.0), top * (1 / 127)
        self.scales[row, run] = unit
        rounded = [intrinsic("nearbyint", vector * inverse) for vector in vectors]
        for index, vector in enumerate(rounded):
            # A NaN is stored as 0. It reaches the result through the sum of the piece.
            small = (
                where(vector.equals(vector), vector, 0.0).cast("fptosi", INT32).cast("trunc", "i8")
            )
            address = self.values.address(row, run * RUN + index * small.lanes // 4)
            builder().emit(f"store {small}, {address}, align 4")
        return [vector * unit for vector in rounded]


def _piece_sums(layout: Layout, inputs: _Inputs, runs: list[Run], first: int) -> list[list[Value]]:
    """Returns each row's sum of inputs times bytes, over one piece, for each vector of columns."""
    rows, at = range(len(inputs.values)), runs[0].index * RUN
    zero = constant(0, INT32 if inputs.scales else FLOAT, machine().lanes)
    sums, largest = (
        [[zero] * len(runs) for _ in rows],
        max(layout.scheme.levels) + byte_offset(layout),
    )
    words = dataclasses.replace(inputs.values, dtype=np.dtype(np.int32))
    for start in range(first, first + piece_length(layout), 4):
        quads = [run.quad(start // 4) for run in runs]
        for i in range(1 if inputs.scales else 4):
            weights = quads if inputs.scales else [byte(q, i).cast("sitofp", FLOAT) for q in quads]
            for row in rows:
                pairs = zip(sums[row], weights, strict=True)
                if inputs.scales:
                    factor = splat(words[row, at + start // 4])
                    sums[row] = [dot_bytes(s, w, factor, largest=largest) for s, w in pairs]
                else:
                    factor = splat(inputs.values[row, at + start + i])
                    sums[row] = [fma(w, factor, s) for s, w in pairs]
    return sums


def _multiply_panel(layout: Layout, inputs: _Inputs, panel: Ref, results: Ref) -> None:
    lanes, height, length = machine().lanes, len(inputs.values), piece_length(layout)
    # Four sums hide the latency of their additions. The pieces' sums take most of the registers.
    vectors = min(PANEL // lanes, 4 if 4 * height <= machine().registers * 3 // 4 else 2)
    for column in loop(0, PANEL, vectors * lanes):
        columns = [Span(column + i * lanes) for i in range(vectors)]
        totals = [[Variable(splat(0.0)) for _ in columns] for _ in range(height)]
        for index in loop(layout.runs):
            runs = [Run(layout, panel, index, span) for span in columns]
            for run in runs[:: max(16 // lanes, 1)]:
                run.prefetch(_AHEAD_ROWS)
            for first in range(0, RUN, length):
                sums = _piece_sums(layout, inputs, runs, first)
                for i, run in enumerate(runs):
                    scale, bias, zero = run.fields(first)
                    level: Any = -float(byte_offset(layout))
                    level = scale * (level if zero is None else level - zero)
                    level = level if bias is None else level + bias
                    for row in range(height):
                        own = sums[row][i]
                        if inputs.scales:
                            own = own.cast("sitofp", FLOAT) * inputs.scales[row, index]
                        inputs_sum = inputs.sums[row, (index * RUN + first) // length]
                        totals[row][i].value = fma(
                            own, scale, fma(level, inputs_sum, totals[row][i].value)
                        )
        for row, own in enumerate(totals):
            for span, total in zip(columns, own, strict=True):
                results[row, span] = total.value


def multiply_bands(
    program: Program,
    linear_map: PackedMap,
    row_at: Callable[[Index], Ref],
    rows: Index,
    words: Ref,
    finish: FinishRow,
    *,
    height: int,
    first_panel: Index,
    panels: Index,
) -> None:
    """Finishes some panels' columns for all the rows, `height` at a time, in the open task."""
    layout, inputs = linear_map.layout, _Inputs.allocate(program, linear_map, height)
    results = program.private(height, PANEL)
    for top, count in blocks(rows, height):
        for row in loop(height):  # A band that passes the last row repeats that row.
            inputs.prepare(layout, row, row_at(top + minimum(row, count - 1)))
        for panel in loop(first_panel, first_panel + panels):
            _multiply_panel(layout, inputs, words[panel], results)
            first = panel * PANEL
            columns = (
                PANEL if layout.columns % PANEL == 0 else minimum(layout.columns - first, PANEL)
            )
            for row in loop(count):
                finish(top + row, first, columns, results[row])
