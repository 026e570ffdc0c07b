"""Nearest-neighbour doubling.

Image columns lie along the sublanes, where interleaving takes strided accesses. Mosaic has those
only for 32-bit values 128 lanes wide, so they go through a float32 scratch block.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import LANES, Blocked
from rlx_jax.lowering.pallas import ArrayOrType, Ref

_LONGEST_RUN = 512  # A block takes at most this many pixels from a line of the small image.


def slower_reason(launch: Launch, x: ShapeDtypeStruct) -> str | None:
    return blocks.dtype_slower_reason(x)


def _run(
    launch: Launch, kernel: Callable[..., None], source: Array, shape: tuple[int, ...]
) -> Array:
    """Runs `kernel(source_ref, result_ref, scratch)` on matching blocks of the two images.

    Either the source or the result, whose `shape` is given, may be the small image.
    """
    enlarges = shape[-2] > source.shape[-2]
    *leading, width, channels = source.shape if enlarges else shape
    lines, run, lanes = math.prod(leading), min(width, _LONGEST_RUN), min(channels, LANES)
    # A small pixel stands for four large ones, and a run is padded to at least 8 sublanes.
    height = min(
        lines, max(1, blocks.block_rows(launch, 4 * lines * run, lanes) // (4 * max(run, 8)))
    )

    def small(make: Callable[[tuple[int, ...]], ArrayOrType]) -> Blocked:
        array = make((lines, width, channels))
        return Blocked(array, (height, run, lanes), lambda i, j, k: (i, j, k))

    def large(make: Callable[[tuple[int, ...]], ArrayOrType]) -> Blocked:
        # The two copies of a line get an axis of their own, so only the columns need a stride.
        array = make((lines, 2, 2 * width, channels))
        return Blocked(array, (height, 2, 2 * run, lanes), lambda i, j, k: (i, 0, j, k))

    cut_source, cut_result = (small, large) if enlarges else (large, small)
    (result,) = blocks.launch_kernel(
        launch,
        kernel,
        [cut_source(source.reshape)],
        [cut_result(lambda shape: ShapeDtypeStruct(shape, source.dtype))],
        name="resize_forward" if enlarges else "resize_backward",
        grid=(pl.cdiv(lines, height), pl.cdiv(width, run), pl.cdiv(channels, lanes)),
        scratch=[pltpu.VMEM((height, 2 * run, lanes), jnp.float32)],
    )
    return result.reshape(shape)


def _every_other(scratch: Ref, first: int) -> tuple[object, ...]:
    """Returns the index of every second pixel of each line in `scratch`, from `first` on."""
    return slice(None), pl.ds(first, scratch.shape[1] // 2, stride=2), slice(None)


def forward(launch: Launch, x: Array) -> Array:
    def kernel(x_ref: Ref, y_ref: Ref, scratch: Ref) -> None:
        values = x_ref[...].astype(jnp.float32)
        scratch[_every_other(scratch, 0)] = scratch[_every_other(scratch, 1)] = values
        y_ref[:, 0] = y_ref[:, 1] = scratch[...].astype(y_ref.dtype)

    *batch, height, width, channels = x.shape
    return _run(launch, kernel, x, (*batch, 2 * height, 2 * width, channels))


def backward(launch: Launch, dy: Array) -> Array:
    def kernel(dy_ref: Ref, dx_ref: Ref, scratch: Ref) -> None:
        scratch[...] = dy_ref[:, 0].astype(jnp.float32) + dy_ref[:, 1].astype(jnp.float32)
        total = scratch[_every_other(scratch, 0)] + scratch[_every_other(scratch, 1)]
        dx_ref[...] = total.astype(dx_ref.dtype)

    *batch, height, width, channels = dy.shape
    return _run(launch, kernel, dy, (*batch, height // 2, width // 2, channels))


LOWERING = Lowering(forward, backward, slower_reason=slower_reason, configs=blocks.ROW_CONFIGS)
