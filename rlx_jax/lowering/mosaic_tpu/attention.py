"""Flash attention, after Dao et al. (2022, arXiv:2205.14135), for what JAX's own cannot take.

A line is the tiles of scores that one block of a result depends on, and the last axis of each grid
steps through a line's live tiles. Dimensions have the letters of `common.attention.operands.DIMS`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.attention import passes
from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.lowering.common.attention.operands import (
    DIMS,
    OUTPUT,
    SCORES,
    Operands,
    Options,
    arrange,
    zero_padding,
)
from rlx_jax.lowering.common.attention.tile import Saved, Softmax, Tile
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import attention_grid, blocks, splash
from rlx_jax.lowering.mosaic_tpu.attention_grid import Grid, as_column
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked
from rlx_jax.policy.configs import grid

_SPLASH = "it runs JAX's splash attention"


def unsupported_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    call = Operands(*operands)
    return call.too_wide() or attention_grid.schedule_unsupported_reason(call)


def slower_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    call = Operands(*operands)
    if call.sizes["t"] <= FEW_QUERIES or math.prod(call.sizes[d] for d in "ts") <= 256**2:
        return "with so few scores to a head, moving the heads apart costs more than it saves"
    return blocks.dtype_slower_reason(call.query)


def note(launch: Launch, *operands: ShapeDtypeStruct | None, options: Options) -> str:
    reason = splash.why_not(launch, Operands(*operands), options)
    return f"its own kernel runs, as JAX's splash attention {reason}" if reason else _SPLASH


def forward(
    launch: Launch, *operands: Array | None, options: Options
) -> tuple[Array | tuple[Array, Array], passes.Attended]:
    call = Operands(*operands)
    attend = _attend if splash.why_not(launch, call, options) else splash.attend
    attended = passes.average_empty_rows(call, options, attend(launch, call, options))
    return passes.forward_results(options, attended)


def _attend(launch: Launch, call: Operands, options: Options) -> passes.Attended:
    grid = Grid(launch, call, options, along="s")
    output = grid.result("bkgte", call.query.dtype)
    # Each query's top and total are stored as two rows. A column would be padded to 128 lanes.
    rows = grid.result("bkgxt", jnp.float32, x=2)

    def start() -> Softmax:
        return Softmax.start((grid.block["t"],), call.sizes["e"], jnp.float32)

    def finish(state: Softmax) -> list[Array]:
        return [state.output(), jnp.concatenate([state.top, state.total], 1).T]

    output, rows = grid.reduce("forward", start, Tile.fold, finish, [], [output, rows], matmuls=2)
    rows = grid.trim(rows, "bkgxt", "xbkgt")
    return grid.trim(output, "bkgte", OUTPUT), rows[0], rows[1]


def _differentiate(
    launch: Launch, call: Operands, options: Options, saved: Saved, cotangent: Array
) -> passes.Gradients:
    """Runs a kernel for the queries, one for keys and values, and one for the bias if needed."""
    # A padded query's cotangent may hold anything, and a weight of 0 would not cancel a NaN.
    seed = arrange(zero_padding(cotangent, call.query_lengths), OUTPUT, "bkgte")
    known = [(jnp.stack(saved, 3), "bkgxt"), (seed, "bkgte")]

    def sum_along_lines(
        grid: Grid,
        name: str,
        terms: Callable[..., list[Array]],
        outputs: list[Blocked],
        factors: list[float],
    ) -> list[Array]:
        """Adds up `terms(tile, seed, *tile.differentiate(...))` along each line.

        Each sum is multiplied by its entry of `factors` once, at the end of the line.
        """

        def start() -> list[Array]:
            return [jnp.zeros(item.block[-2:], jnp.float32) for item in outputs]

        def step(tile: Tile, totals: list[Array], rows: Array, seed: Array) -> list[Array]:
            # The saved numbers come as rows, which already broadcast against transposed scores.
            lines = (rows[index : index + 1] for index in range(len(Saved._fields)))
            own = Saved(*(lines if tile.transposed else map(as_column, lines)))
            return jax.tree.map(jnp.add, totals, terms(tile, seed, *tile.differentiate(own, seed)))

        def finish(totals: list[Array]) -> list[Array]:
            return jax.tree.map(jnp.multiply, totals, factors)

        # A tile takes two matmuls to form its weights and their gradient, and one for each output.
        return grid.reduce(name, start, step, finish, known, outputs, matmuls=2 + len(outputs))

    def of_queries(tile: Tile, seed: Array, weights: Array, _: Array, d: Array) -> list[Array]:
        return [tile.query_gradient(d)]

    def of_keys(tile: Tile, seed: Array, weights: Array, _: Array, d: Array) -> list[Array]:
        return [tile.key_gradient(d), tile.value_gradient(weights, seed)]

    def of_bias(tile: Tile, seed: Array, weights: Array, dbias: Array, _: Array) -> list[Array]:
        # A bias that is broadcast over the queries or the keys is also summed within the tile.
        for axis, size in enumerate(call.bias.shape[-2:]):
            dbias = dbias.sum(axis, keepdims=True) if size == 1 else dbias
        return [dbias]

    dtype, scale = call.query.dtype, options.scale
    grid = Grid(launch, call, options, along="s")
    (dquery,) = sum_along_lines(grid, "query", of_queries, [grid.result("bkgth", dtype)], [scale])
    grid = Grid(launch, call, options, along="t")
    outputs = [grid.result("bksh", dtype), grid.result("bkse", dtype)]
    dkey, dvalue = sum_along_lines(grid, "key", of_keys, outputs, [scale, 1.0])
    dbias = None
    if call.bias is not None and launch.wanted[3]:
        grid = Grid(launch, call, options, along="bias")
        output = grid.cut(ShapeDtypeStruct(call.bias.shape, jnp.float32), SCORES)
        (dbias,) = sum_along_lines(grid, "bias", of_bias, [output], [1.0])
    return (
        grid.trim(dquery, "bkgth", DIMS.query),
        grid.trim(dkey, "bksh", DIMS.key),
        grid.trim(dvalue, "bkse", DIMS.value),
        dbias,
    )


def backward(launch: Launch, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
    if not splash.why_not(launch, Operands(*inputs[: len(Operands._fields)]), options):
        return splash.backward(launch, *inputs, options=options)
    return passes.backward_with(functools.partial(_differentiate, launch), *inputs, options=options)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    note=note,
    configs=grid(side=(256, 1024), own_kernel=(1,)),
)
