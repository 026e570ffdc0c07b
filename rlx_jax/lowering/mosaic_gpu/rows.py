"""Passes along rows, a tile at a time, and the natives that are built from those alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import cross_entropy, gate, reduction, swiglu
from rlx_jax.lowering.common.rows import Formula, Formulas, on_rows
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu.blocks import USUAL, Block, Span, Tiling
from rlx_jax.lowering.mosaic_gpu.formulas import GENERATED, compute
from rlx_jax.lowering.mosaic_gpu.launching import (
    THREADS,
    launch_kernel,
    unsupported_reason,
)
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Line
from rlx_jax.lowering.pallas import Ref, untimed
from rlx_jax.policy.configs import grid

_InputRefs = tuple[Sequence[Ref], Sequence[Ref]]
"""The references to a pass's matrices, and to its columns."""


class TiledRows:
    """Implements `common.rows.FoldingRows` with a tile as each piece."""

    def __init__(self, launch: Launch, name: str) -> None:
        self.launch, self.name = launch, name

    def fold(
        self,
        f: Formula,
        start: Sequence[float],
        matrices: Sequence[Array],
        columns: Sequence[Array],
        wide: np.dtype,
    ) -> Sequence[Array]:
        """Gives each program a block of rows, whose state it carries from tile to tile."""
        inputs, tiling = self._cut(matrices, columns)
        registers, length = tiling.registers, tiling.across.length

        def kernel(program: Array, refs: _InputRefs, state_refs: Sequence[Ref]) -> None:
            def fold_rows(rows: Span, _: None) -> None:
                def step(columns: Span, state: list[Line]) -> list[Line]:
                    block = tiling.block(rows, columns)
                    index, *others = _load(refs, block)
                    # A formula leaves out whatever lies past the end, so the overlap is put there.
                    index = block.without_overlap(index, ACROSS, length)
                    return list(compute(registers, f, state, index, *others))

                state = tiling.across.fold_all(step, [registers.full(v, DOWN) for v in start])
                for ref, line in zip(state_refs, state, strict=True):
                    registers.store(ref.at[rows.slice], line)

            tiling.down.fold(program, fold_rows)

        types = [ShapeDtypeStruct((tiling.down.length,), wide)] * len(start)
        options = {"name": f"{self.name}_fold", "grid": (tiling.down.programs,)}
        (state,) = launch_kernel(self.launch, kernel, [inputs], [types], **options)
        return [column.reshape(matrices[0].shape[:-1]) for column in state]

    def map(
        self,
        f: Formula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        """Gives each program one tile, since no tile depends on another."""
        inputs, tiling = self._cut(matrices, columns)

        def kernel(i: Array, j: Array, refs: _InputRefs, result_refs: Sequence[Ref]) -> None:
            def visit(block: Block) -> None:
                results = compute(block.registers, f, *_load(refs, block))
                for ref, tile in zip(result_refs, results, strict=True):
                    block.store(ref, block.registers.broadcast(tile))

            tiling.each(i, j, visit)

        types = [ShapeDtypeStruct(inputs[0][0].shape, dtype) for dtype in dtypes]
        options = {"name": f"{self.name}_map", "grid": tiling.grid}
        (results,) = launch_kernel(self.launch, kernel, [inputs], [types], **options)
        return [result.reshape(matrices[0].shape) for result in results]

    def _cut(self, matrices: Sequence[Array], columns: Sequence[Array]) -> tuple[Any, Tiling]:
        """Returns the inputs with their leading axes merged, and how to cut the matrices."""
        flat = [matrix.reshape(-1, matrix.shape[-1]) for matrix in matrices]
        most = self.launch.config.size("strip_width", USUAL * THREADS) // THREADS
        tiling = Tiling.of(self.launch, flat[0].shape, flat, most)
        return (flat, [column.ravel() for column in columns]), tiling


def _load(refs: _InputRefs, block: Block) -> list[Any]:
    """Returns a formula's arguments for one tile: the index, the matrices and the columns."""
    index = block.registers.index(ACROSS) + block.columns.start
    # Columns keep their dtype, because they may be integer labels.
    return [index, *map(block.load, refs[0]), *block.per_row(refs[1], dtype=None)]


def _on_rows(formulas: Formulas, name: str, **fields: Any) -> Lowering:
    native = on_rows(formulas, TiledRows, name, grid(strip_width=(1024, 4096)))
    defaults = {"unsupported_reason": unsupported_reason, "slower_reason": untimed}
    return dataclasses.replace(native, **defaults | fields)


def _why_not_gate(launch: Launch, *operands: ShapeDtypeStruct, **attrs: Any) -> str | None:
    lacking = gate.needing_only(GENERATED)(launch, *operands, **attrs)
    return lacking or unsupported_reason(launch, *operands)


CROSS_ENTROPY = _on_rows(cross_entropy, "cross_entropy")
REDUCE = _on_rows(reduction, "reduce", slower_reason=reduction.slower_reason)
SWIGLU = _on_rows(swiglu, "swiglu", inlining=swiglu.inlining(GENERATED))
GATE = _on_rows(gate, "gate", unsupported_reason=_why_not_gate)
