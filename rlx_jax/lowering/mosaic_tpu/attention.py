"""Flash attention. The last axis of each grid steps through the live tiles of a line."""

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
    unpadded,
)
from rlx_jax.lowering.common.attention.tile import Saved, Softmax, Tile
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import attention_grid, blocks
from rlx_jax.lowering.mosaic_tpu.attention_grid import Grid, as_column
from rlx_jax.policy.configs import grid


def unsupported_reason(launch: Launch, *operands: Any, options: Options) -> str | None:
    call = Operands(*operands)
    return call.too_wide() or attention_grid.too_many_lines(call)


def slower_reason(launch: Launch, *operands: Any, options: Options) -> str | None:
    call = Operands(*operands)
    if call.sizes["t"] <= FEW_QUERIES or math.prod(call.sizes[d] for d in "ts") <= 256**2:
        return "with so few scores to a head, moving the heads apart costs more than it saves"
    return blocks.costly_dtype(call.query)


def forward(launch: Launch, *operands: Any, options: Options) -> Any:
    call = Operands(*operands)
    grid = Grid(launch, call, options, along="s")
    output = grid.result("bkgte", call.query.dtype)
    rows = grid.result("bkgxt", jnp.float32, x=2)

    def start() -> Softmax:
        return Softmax.start((grid.block["t"],), call.sizes["e"], jnp.float32)

    def finish(state: Softmax) -> list[Array]:
        return [state.output(), jnp.concatenate([state.top, state.total], 1).T]

    output, rows = grid.reduce("forward", start, Tile.fold, finish, [], [output, rows], products=2)
    rows = grid.trimmed(rows, "bkgxt", "xbkgt")
    attended = grid.trimmed(output, "bkgte", OUTPUT), rows[0], rows[1]
    return passes.forward_results(options, passes.averaged(call, options, attended))


def _differentiate(
    launch: Launch, call: Operands, options: Options, saved: Saved, cotangent: Array
) -> passes.Gradients:
    seed = arrange(unpadded(cotangent, call.query_lengths), OUTPUT, "bkgte")
    known = [(jnp.stack(saved, 3), "bkgxt"), (seed, "bkgte")]

    def summed(
        grid: Grid,
        name: str,
        terms: Callable[..., list[Array]],
        outputs: list[Any],
        factors: list[float],
    ) -> list[Array]:
        """Adds up `terms(tile, seed, *tile.differentiate(...))` along each line."""

        def start() -> list[Array]:
            return [jnp.zeros(item.block[-2:], jnp.float32) for item in outputs]

        def step(tile: Tile, totals: list[Array], rows: Array, seed: Array) -> list[Array]:
            lines = (rows[index : index + 1] for index in range(len(Saved._fields)))
            own = Saved(*(lines if tile.transposed else map(as_column, lines)))
            return jax.tree.map(jnp.add, totals, terms(tile, seed, *tile.differentiate(own, seed)))

        def finish(totals: list[Array]) -> list[Array]:
            return jax.tree.map(jnp.multiply, totals, factors)

        return grid.reduce(name, start, step, finish, known, outputs, products=2 + len(outputs))

    def of_queries(tile: Tile, seed: Array, weights: Array, _: Array, d: Array) -> list[Array]:
        return [tile.query_gradient(d)]

    def of_keys(tile: Tile, seed: Array, weights: Array, _: Array, d: Array) -> list[Array]:
        return [tile.key_gradient(d), tile.value_gradient(weights, seed)]

    def of_bias(tile: Tile, seed: Array, weights: Array, dbias: Array, _: Array) -> list[Array]:
        for axis, size in enumerate(call.bias.shape[-2:]):
            dbias = dbias.sum(axis, keepdims=True) if size == 1 else dbias
        return [dbias]

    dtype, scale = call.query.dtype, options.scale
    grid = Grid(launch, call, options, along="s")
    (dquery,) = summed(grid, "query", of_queries, [grid.result("bkgth", dtype)], [scale])
    grid = Grid(launch, call, options, along="t")
    outputs = [grid.result("bksh", dtype), grid.result("bkse", dtype)]
    dkey, dvalue = summed(grid, "key", of_keys, outputs, [scale, 1.0])
    dbias = None
    if call.bias is not None and launch.wanted[3]:
        grid = Grid(launch, call, options, along="bias")
        output = grid.blocked(ShapeDtypeStruct(call.bias.shape, jnp.float32), SCORES)
        (dbias,) = summed(grid, "bias", of_bias, [output], [1.0])
    return (
        grid.trimmed(dquery, "bkgth", DIMS.query),
        grid.trimmed(dkey, "bksh", DIMS.key),
        grid.trimmed(dvalue, "bkse", DIMS.value),
        dbias,
    )


def backward(launch: Launch, *inputs: Any, options: Options) -> Any:
    return passes.backward_with(functools.partial(_differentiate, launch), *inputs, options=options)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(side=(256, 1024)),
)
