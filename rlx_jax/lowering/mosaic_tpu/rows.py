"""Passes along rows, a block at a time, and the natives that are built from those alone."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import cross_entropy, reduction
from rlx_jax.lowering.common.rows import Formula, on_rows
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked
from rlx_jax.lowering.pallas import ArrayOrType, Ref

_WIDEST_BLOCK = 2048  # A longer row is cut into pieces, so that no width can overflow VMEM.


class _Grid:
    """A grid of blocks of rows by pieces of a row, and a pass's inputs cut to it."""

    def __init__(self, launch: Launch, matrices: Sequence[Array], columns: Sequence[Array]) -> None:
        length = matrices[0].shape[-1]
        self.shape = (matrices[0].size // length, length)
        width = min(length, _WIDEST_BLOCK)
        self.block = (blocks.block_rows(launch, self.shape[0], width), width)
        self.steps = (pl.cdiv(self.shape[0], self.block[0]), pl.cdiv(length, width))
        self.inputs = [
            [self.matrix(matrix.reshape(self.shape)) for matrix in matrices],
            [self.column(column.reshape(-1, 1)) for column in columns],
        ]

    def matrix(self, array: ArrayOrType) -> Blocked:
        return Blocked(array, self.block, lambda i, j: (i, j))

    def column(self, array: ArrayOrType) -> Blocked:
        return Blocked(array, (self.block[0], 1), lambda i, j: (i, 0))

    def load(self, matrix_refs: Sequence[Ref], column_refs: Sequence[Ref]) -> list[Array]:
        """Returns a formula's arguments for this step: the index, the matrices and the columns."""
        index = lax.broadcasted_iota(jnp.int32, self.block, 1) + pl.program_id(1) * self.block[1]
        # Columns keep their dtype, because they may be integer labels.
        return [index, *map(blocks.load, matrix_refs), *(ref[...] for ref in column_refs)]


class BlockedRows:
    """Implements `common.rows.FoldingRows` with a block as each piece."""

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
        def kernel(
            matrix_refs: Sequence[Ref], column_refs: Sequence[Ref], state_refs: Sequence[Ref]
        ) -> None:
            # The output blocks stay in VMEM along a row, so they carry the state between pieces.
            @pl.when(pl.program_id(1) == 0)
            def begin() -> None:
                for ref, value in zip(state_refs, start, strict=True):
                    ref[...] = jnp.full(ref.shape, value, wide)

            state = f([ref[...] for ref in state_refs], *grid.load(matrix_refs, column_refs))
            for ref, column in zip(state_refs, state, strict=True):
                ref[...] = column

        grid = _Grid(self.launch, matrices, columns)
        outputs = [grid.column(ShapeDtypeStruct((grid.shape[0], 1), wide))] * len(start)
        (state,) = blocks.launch_kernel(
            self.launch,
            kernel,
            grid.inputs,
            [outputs],
            name=f"{self.name}_fold",
            grid=grid.steps,
            accumulates=True,
        )
        return [column.reshape(matrices[0].shape[:-1]) for column in state]

    def map(
        self,
        f: Formula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        def kernel(
            matrix_refs: Sequence[Ref], column_refs: Sequence[Ref], result_refs: Sequence[Ref]
        ) -> None:
            for ref, values in zip(
                result_refs, f(*grid.load(matrix_refs, column_refs)), strict=True
            ):
                ref[...] = values.astype(ref.dtype)

        grid = _Grid(self.launch, matrices, columns)
        outputs = [grid.matrix(ShapeDtypeStruct(grid.shape, dtype)) for dtype in dtypes]
        (results,) = blocks.launch_kernel(
            self.launch, kernel, grid.inputs, [outputs], name=f"{self.name}_map", grid=grid.steps
        )
        return [result.reshape(matrices[0].shape) for result in results]


def _logits_slower_reason(launch: Launch, logits: ShapeDtypeStruct, labels: object) -> str | None:
    return blocks.dtype_slower_reason(logits)


CROSS_ENTROPY = dataclasses.replace(
    on_rows(cross_entropy, BlockedRows, "cross_entropy", blocks.ROW_CONFIGS),
    slower_reason=_logits_slower_reason,
)
REDUCE = dataclasses.replace(
    on_rows(reduction, BlockedRows, "reduce", blocks.ROW_CONFIGS),
    slower_reason=reduction.slower_reason,
)
