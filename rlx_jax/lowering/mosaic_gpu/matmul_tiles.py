"""The matmul kernels' main loop: a tile of the result, summed over slices of depth."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array, lax

from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu.blocks import Block, Span
from rlx_jax.lowering.mosaic_gpu.launching import launch_kernel, warpgroup
from rlx_jax.lowering.mosaic_gpu.streams import SLACK, Ring, Stream, windows
from rlx_jax.lowering.mosaic_gpu.tensor_cores import ROWS, Planes, Product, TensorCores
from rlx_jax.lowering.pallas import Index

DEPTH = 64
"""A slice of the contracted axis has this many elements."""
_STRIP = 64


def piece(number: Index, size: int) -> Any:
    return Span(number * size, size).slice


@dataclasses.dataclass(frozen=True)
class MatmulTiles:
    """How a kernel cuts its matmul. Operands are padded to whole tiles and slices."""

    cores: TensorCores
    height: int
    width: int
    warpgroups: int
    slots: int
    left_is_transposed: bool = False
    right_is_transposed: bool = False

    @classmethod
    def of(
        cls, launch: Launch, dtype: np.dtype, rows: int, columns: int, **orientation: bool
    ) -> "MatmulTiles":
        """Returns the tiles for a result of that size.

        They have few enough slots that two programs fit on a multiprocessor. One can then run its
        epilogue while the other multiplies.
        """
        cores = TensorCores(launch, np.dtype(dtype))
        # Warpgroups would split a transposed operand by columns, where a buffer cannot be cut.
        can_share = cores.has_tma and not orientation.get("left_is_transposed")
        warpgroups = 2 if can_share and rows > ROWS else 1
        width = min(launch.config.size("columns", 128), 128 if columns > 64 else 64)
        stage = cores.bytes((ROWS * warpgroups, DEPTH), (DEPTH, width))
        fitting = (launch.target.scratch_bytes // 2 - SLACK - 1024) // stage
        slots = min(max(fitting, 2), launch.config.size("slots", 4))
        return cls(cores, ROWS * warpgroups, width, warpgroups, slots, **orientation)

    @property
    def ring(self) -> Ring:
        right = (self.width, DEPTH) if self.right_is_transposed else (DEPTH, self.width)
        shapes = [(self.height, DEPTH), right]
        return Ring(self.cores, shapes, self.slots, self.warpgroups)

    def launch(self, kernel: Callable[..., None], *arrays: Any, **options: Any) -> list[Any]:
        """Runs `kernel(*place, *refs, ring_refs)`."""
        shape = {"shared": [self.ring.types], "warpgroups": self.warpgroups}
        return launch_kernel(self.cores.launch, kernel, *arrays, **shape, **options)

    def sources(self, left: Planes, right: Planes, i: Index, j: Index, k: Index) -> list[Planes]:
        """Returns the windows of slice `k`, for the tile in row `i` and column `j` of tiles."""
        inner, columns = piece(k, DEPTH), piece(j, self.width)
        rows = piece(i, self.height)
        return [
            windows(left, *((inner, rows) if self.left_is_transposed else (rows, inner))),
            windows(right, *((columns, inner) if self.right_is_transposed else (inner, columns))),
        ]

    def accumulate(self, stream: Stream, first: Index, count: Index) -> Array:
        """Returns the calling warpgroup's part of a tile, from `count` turns of the stream."""

        def step(turn: Array, total: Array) -> Array:
            left, right = stream.take(turn)
            own = windows(left, piece(warpgroup(), ROWS)) if self.warpgroups > 1 else left
            product = Product(own, right, total, self.left_is_transposed, self.right_is_transposed)
            return self.cores.multiply(product)[0]

        zeros = self.cores.registers(ROWS, self.width).full(0)
        return lax.fori_loop(first, first + count, step, zeros)

    def block(self, i: Index, j: Index, *leading: Index) -> Block:
        """Returns the place of the calling warpgroup's part of a tile."""
        own = i * self.warpgroups + (warpgroup() if self.warpgroups > 1 else 0)
        spans = Span(own * ROWS, ROWS), Span(j * self.width, self.width)
        return Block(self.cores.registers(ROWS, self.width), *spans, leading)

    def narrow(self, block: Block, tile: Array) -> Iterator[tuple[Block, Array]]:
        """Yields a tile in strips, so that an epilogue's temporaries take few registers."""
        registers = self.cores.registers(ROWS, _STRIP)
        for start in range(0, self.width, _STRIP):
            columns = Span(block.columns.start + start, _STRIP)
            yield (
                Block(registers, block.rows, columns, block.leading),
                tile[:, start : start + _STRIP],
            )

    def store(self, block: Block, ref: Any, tile: Array) -> None:
        self.cores.store(block.window(ref), tile)
