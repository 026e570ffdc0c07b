"""Passes along rows, a tile at a time, and the natives that are built from those alone."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import cross_entropy, gate, reduction, swiglu
from rlx_jax.lowering.common.rows import Formula, on_rows
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.pallas import Ref
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import TILE_ELEMENTS, Tile, span
from rlx_jax.policy.configs import grid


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
        inputs, (count, length), (height, width) = _cut(self.launch, matrices, columns)

        def kernel(
            matrix_refs: Sequence[Ref], column_refs: Sequence[Ref], state_refs: Sequence[Ref]
        ) -> None:
            rows = span(pl.program_id(0), height)

            def step(piece: Array, state: Sequence[Array]) -> Sequence[Array]:
                return f(state, *_load(Tile(rows, span(piece, width)), matrix_refs, column_refs))

            state = tuple(jnp.full((height, 1), value, wide) for value in start)
            state = lax.fori_loop(0, pl.cdiv(length, width), step, state)
            for ref, column in zip(state_refs, state, strict=True):
                # The sum only drops the column's axis of size 1.
                tiles.store_line(ref, rows, values=column.sum(1))

        (state,) = tiles.launch_kernel(
            self.launch,
            kernel,
            inputs,
            [[ShapeDtypeStruct((count,), wide)] * len(start)],
            name=f"{self.name}_fold",
            programs=pl.cdiv(count, height),
            warps=tiles.warps_for(height * width),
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
        """Gives each program one tile, since no tile depends on another."""
        inputs, shape, (height, width) = _cut(self.launch, matrices, columns)
        blocks, pieces = pl.cdiv(shape[0], height), pl.cdiv(shape[1], width)

        def kernel(
            matrix_refs: Sequence[Ref], column_refs: Sequence[Ref], result_refs: Sequence[Ref]
        ) -> None:
            block, piece = tiles.unravel_program(blocks, pieces)
            tile = Tile(span(block, height), span(piece, width))
            for ref, values in zip(
                result_refs, f(*_load(tile, matrix_refs, column_refs)), strict=True
            ):
                tile.store(ref, values)

        (results,) = tiles.launch_kernel(
            self.launch,
            kernel,
            inputs,
            [[ShapeDtypeStruct(shape, dtype) for dtype in dtypes]],
            name=f"{self.name}_map",
            programs=blocks * pieces,
            warps=tiles.warps_for(height * width),
        )
        return [result.reshape(matrices[0].shape) for result in results]


def _cut(
    launch: Launch, matrices: Sequence[Array], columns: Sequence[Array]
) -> tuple[list[list[Array]], tuple[int, int], tuple[int, int]]:
    """Returns the inputs with their leading axes merged, the matrices' shape, and a tile's."""
    flat = [matrix.reshape(-1, matrix.shape[-1]) for matrix in matrices]
    count, length = flat[0].shape
    # A tile takes as much of a row as it can, which is contiguous, and then further rows.
    width = min(pl.next_power_of_2(length), launch.config.size("tile_elements", TILE_ELEMENTS))
    height = min(
        pl.next_power_of_2(count), launch.config.size("tile_elements", TILE_ELEMENTS) // width, 128
    )
    return [flat, [column.ravel() for column in columns]], (count, length), (height, width)


def _load(tile: Tile, matrix_refs: Sequence[Ref], column_refs: Sequence[Ref]) -> list[Array]:
    """Returns a formula's arguments for one tile: the index, the matrices and the columns."""
    # Columns keep their dtype, because they may be integer labels.
    columns = (tiles.load_line(ref, tile.rows, dtype=ref.dtype)[:, None] for ref in column_refs)
    return [tile.columns[None, :], *map(tile.load, matrix_refs), *columns]


def _xla_is_minimal(launch: Launch, *operands: object, **attrs: object) -> str:
    return tiles.XLA_IS_MINIMAL


_CONFIGS = grid(tile_elements=(2048, 8192))
CROSS_ENTROPY = on_rows(cross_entropy, TiledRows, "cross_entropy", _CONFIGS)
REDUCE = dataclasses.replace(
    on_rows(reduction, TiledRows, "reduce", _CONFIGS), slower_reason=reduction.slower_reason
)
SWIGLU = dataclasses.replace(
    on_rows(swiglu, TiledRows, "swiglu", _CONFIGS),
    slower_reason=_xla_is_minimal,
    inlining=swiglu.inlining(tiles.GENERATED),
)
GATE = dataclasses.replace(
    on_rows(gate, TiledRows, "gate", _CONFIGS),
    unsupported_reason=gate.needing_only(tiles.GENERATED),
    slower_reason=_xla_is_minimal,
)
