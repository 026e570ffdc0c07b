"""`y[i] = x[i] @ kernel[experts[i]]`, in which each expert's weights meet only that expert's rows.

XLA sorts the rows by expert and pads each expert's to whole tiles. So a tile has one expert, and a
program reads only that one's weights. Tiles that are left over are not multiplied.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common.grouped import SortedRows
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu.matmul_tiles import DEPTH, MatmulTiles
from rlx_jax.lowering.mosaic_gpu.streams import Stream, windows
from rlx_jax.lowering.mosaic_gpu.tensor_cores import pad_to, unsupported_reason
from rlx_jax.policy.configs import grid


def _tiles(launch: Launch, x: Array, kernel: Array, columns: int, **options: bool) -> MatmulTiles:
    """Returns tiles that are no taller than an expert's share of the rows, if any are."""
    return MatmulTiles.of(launch, x.dtype, len(x) // len(kernel), columns, **options)


def _by_expert(tiles: MatmulTiles, rows: SortedRows, x: Array, kernel: Array, fill: float) -> Array:
    """Multiplies each row of `x` by its expert's matrix, which `tiles` may say is transposed."""
    sides = (tiles.width, DEPTH) if tiles.right_is_transposed else (DEPTH, tiles.width)
    left, right = pad_to(rows.sort(x), DEPTH), pad_to(kernel, *sides)
    axis, steps = 1 if tiles.right_is_transposed else 2, left.shape[1] // DEPTH

    def run(i: Array, j: Array, *refs: Any) -> None:
        left, right, owners, ends, out, ring = refs

        @pl.when(i * tiles.height < ends[len(kernel) - 1])
        def multiply() -> None:
            own = windows(right, owners[i])
            stream = Stream(tiles.ring, ring, steps, lambda k: tiles.sources(left, own, i, j, k))
            tiles.store(tiles.block(i, j), out, tiles.accumulate(stream, 0, steps))

    shape = len(left), right.shape[axis]
    (y,) = tiles.launch(
        run,
        [*map(tiles.cores.split, (left, right)), rows.experts, rows.ends],
        [ShapeDtypeStruct(shape, x.dtype)],
        name="grouped_matmul",
        grid=(shape[0] // tiles.height, shape[1] // tiles.width),
    )
    return rows.unsort(y[:, : kernel.shape[axis]], fill)


def _kernel_gradient(launch: Launch, rows: SortedRows, x: Array, kernel: Array, dy: Array) -> Array:
    """Returns `xᵀ @ dy` for each expert, summed over that expert's rows alone."""
    count, depth, columns = kernel.shape
    tiles = MatmulTiles.of(launch, x.dtype, depth, columns, left_is_transposed=True)
    left, right = pad_to(rows.sort(x), tiles.height), pad_to(rows.sort(dy), tiles.width)

    def run(expert: Array, i: Array, j: Array, *refs: Any) -> None:
        left, right, edges, out, ring = refs
        first, steps = edges[expert], edges[expert + 1] - edges[expert]
        stream = Stream(
            tiles.ring, ring, steps, lambda k: tiles.sources(left, right, i, j, first + k)
        )
        tiles.store(tiles.block(i, j, expert), out, tiles.accumulate(stream, 0, steps))

    shape = count, left.shape[1], right.shape[1]
    (dkernel,) = tiles.launch(
        run,
        [*map(tiles.cores.split, (left, right)), jnp.pad(rows.ends, (1, 0)) // DEPTH],
        [ShapeDtypeStruct(shape, kernel.dtype)],
        name="grouped_matmul_kernel_gradient",
        grid=(count, shape[1] // tiles.height, shape[2] // tiles.width),
    )
    return dkernel[:, :depth, :columns]


def forward(launch: Launch, x: Array, kernel: Array, experts: Array) -> Array:
    tiles = _tiles(launch, x, kernel, kernel.shape[2])
    rows = SortedRows.of(experts, len(kernel), tiles.height)
    return _by_expert(tiles, rows, x, kernel, jnp.nan)


def backward(
    launch: Launch, x: Array, kernel: Array, experts: Array, dy: Array
) -> tuple[Array | None, Array | None, None]:
    tiles = _tiles(launch, x, kernel, kernel.shape[1], right_is_transposed=True)
    rows = SortedRows.of(experts, len(kernel), tiles.height)
    dx = _by_expert(tiles, rows, dy, kernel, 0) if launch.wanted[0] else None
    return dx, _kernel_gradient(launch, rows, x, kernel, dy) if launch.wanted[1] else None, None


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    configs=grid(columns=(64,), slots=(2,)),
)
