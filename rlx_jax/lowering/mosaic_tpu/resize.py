"""Nearest-neighbour doubling.

Image columns lie along the sublanes, where interleaving takes strided accesses. Mosaic has those
only for 32-bit values 128 lanes wide, so they go through a float32 scratch block.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import LANES, Blocked

_LONGEST_RUN = 512


def slower_reason(launch: Launch, x: Any) -> str | None:
    return blocks.costly_dtype(x)


def _run(
    launch: Launch, kernel: Callable[..., None], source: Array, shape: tuple[int, ...]
) -> Array:
    enlarges = shape[-2] > source.shape[-2]
    *leading, width, channels = source.shape if enlarges else shape
    lines, run, lanes = math.prod(leading), min(width, _LONGEST_RUN), min(channels, LANES)
    height = min(
        lines, max(1, blocks.block_rows(launch, 4 * lines * run, lanes) // (4 * max(run, 8)))
    )

    def small(make: Callable[[tuple[int, ...]], Any]) -> Blocked:
        array = make((lines, width, channels))
        return Blocked(array, (height, run, lanes), lambda i, j, k: (i, j, k))

    def large(make: Callable[[tuple[int, ...]], Any]) -> Blocked:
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


def _every_other(scratch: Any, first: int) -> tuple[Any, ...]:
    return slice(None), pl.ds(first, scratch.shape[1] // 2, stride=2), slice(None)


def forward(launch: Launch, x: Array) -> Array:
    def kernel(x_ref: Any, y_ref: Any, scratch: Any) -> None:
        values = x_ref[...].astype(jnp.float32)
        scratch[_every_other(scratch, 0)] = scratch[_every_other(scratch, 1)] = values
        y_ref[:, 0] = y_ref[:, 1] = scratch[...].astype(y_ref.dtype)

    *batch, height, width, channels = x.shape
    return _run(launch, kernel, x, (*batch, 2 * height, 2 * width, channels))


def backward(launch: Launch, dy: Array) -> Array:
    def kernel(dy_ref: Any, dx_ref: Any, scratch: Any) -> None:
        scratch[...] = dy_ref[:, 0].astype(jnp.float32) + dy_ref[:, 1].astype(jnp.float32)
        total = scratch[_every_other(scratch, 0)] + scratch[_every_other(scratch, 1)]
        dx_ref[...] = total.astype(dx_ref.dtype)

    *batch, height, width, channels = dy.shape
    return _run(launch, kernel, dy, (*batch, height // 2, width // 2, channels))


LOWERING = Lowering(forward, backward, slower_reason=slower_reason, configs=blocks.ROW_CONFIGS)
