"""Passes along rows, a tile at a time, and the natives that need no more."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import cross_entropy, reduction, swiglu
from rlx_jax.lowering.common.rows import Formula, OnRows
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import TILE_ELEMENTS, Tile, span


class TiledRows:
    """See `common.rows.FoldingRows`."""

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
        inputs, (count, length), (height, width) = _cut(self.launch, matrices, columns)

        def kernel(matrix_refs: Any, column_refs: Any, state_refs: Any) -> None:
            rows = span(pl.program_id(0), height)

            def step(piece: Array, state: Any) -> Any:
                return f(state, *_load(Tile(rows, span(piece, width)), matrix_refs, column_refs))

            state = tuple(jnp.full((height, 1), value, wide) for value in start)
            state = lax.fori_loop(0, pl.cdiv(length, width), step, state)
            for ref, column in zip(state_refs, state, strict=True):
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
        inputs, shape, (height, width) = _cut(self.launch, matrices, columns)
        blocks, pieces = pl.cdiv(shape[0], height), pl.cdiv(shape[1], width)

        def kernel(matrix_refs: Any, column_refs: Any, result_refs: Any) -> None:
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
) -> tuple[Any, Any, tuple[int, int]]:
    """The inputs with their leading axes merged, the matrices' shape, and a tile's."""
    flat = [matrix.reshape(-1, matrix.shape[-1]) for matrix in matrices]
    count, length = flat[0].shape
    width = min(pl.next_power_of_2(length), launch.scaled(TILE_ELEMENTS))
    height = min(pl.next_power_of_2(count), launch.scaled(TILE_ELEMENTS) // width, 128)
    return [flat, [column.ravel() for column in columns]], (count, length), (height, width)


def _load(tile: Tile, matrix_refs: Any, column_refs: Any) -> list[Array]:
    columns = (tiles.load_line(ref, tile.rows, dtype=ref.dtype)[:, None] for ref in column_refs)
    return [tile.columns[None, :], *map(tile.load, matrix_refs), *columns]


CROSS_ENTROPY = OnRows(cross_entropy, TiledRows, "cross_entropy")
REDUCE = OnRows(reduction, TiledRows, "reduce", reduction.drawback)
SWIGLU = OnRows(swiglu, TiledRows, "swiglu", lambda *_: tiles.XLA_IS_MINIMAL)
