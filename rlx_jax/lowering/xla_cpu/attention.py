"""Attention in tiles that stay in a CPU's cache, however large the batch.

It cuts the batch and the heads as well as the positions, which a mesh would not allow. So each
sequence also skips its own padding.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.ir.compat import CPU_BATCHES_MATMULS_WELL
from rlx_jax.lowering.common.attention import loops, passes
from rlx_jax.lowering.common.attention.loops import Loops
from rlx_jax.lowering.common.attention.operands import Operands, Options, arrange
from rlx_jax.lowering.common.attention.tile import Tile
from rlx_jax.lowering.common.numerics import even_piece, largest_divisor
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.xla_cpu import whole_rows
from rlx_jax.policy.configs import grid

_ELEMENTS_PER_CORE = 2**18  # Each core's share of a tile is this many scores, or 1 MiB.
_SIDE = 256  # A tile has this many queries and keys of each head.
_DECODED_KEYS = 4096  # A tile of a few queries has this many keys.
_INFERRED_SCORES = 2**24  # A tile of whole rows holds this many scores, or 64 MiB.


def _sees_all(call: Operands, options: Options) -> bool:
    """Returns whether every query sees every key, so that no tile could be skipped."""
    limits = options.before, options.after, call.mask, call.key_segments
    return all(limit is None for limit in (*limits, call.query_lengths, call.key_lengths))


def _is_short(launch: Launch, call: Operands, options: Options) -> bool:
    """Returns whether keeping the scores for the backward beats computing them twice."""
    queries, keys, side = call.sizes["t"], call.sizes["s"], launch.config.size("side", _SIDE)
    if call.kept is not None:  # Only the tiles have dropout.
        return False
    # Tiles pay sooner if some can be skipped. They also pay sooner with 16-bit operands, where the
    # float32 scores that we would keep are twice the size of `jax.nn`'s.
    if _sees_all(call, options) and call.query.dtype.itemsize > 2:
        return min(queries, keys) <= 2 * side
    return queries * keys <= side**2 and max(queries, keys) <= 2 * side


def _whole_rows_tiling(launch: Launch, call: Operands) -> loops.Tiling:
    """Returns a tiling that keeps the keys whole, and bounds the scores that exist at once.

    XLA's fused kernel holds a tile's scores, though its memory analysis does not show them.
    """
    sizes = call.sizes
    rows = launch.config.size("inferred_scores", _INFERRED_SCORES) // (sizes["g"] * sizes["s"])
    height = even_piece(sizes["t"], max(rows, launch.config.size("side", _SIDE) // 4))
    key_heads = largest_divisor(sizes["k"], rows // height)
    batch = largest_divisor(sizes["b"], rows // (height * key_heads))
    return {"b": batch, "k": key_heads, "t": height}


def _tiling(launch: Launch, call: Operands) -> loops.Tiling:
    """Returns a tiling with as many heads and sequences in a tile as the cores' caches hold."""
    # This is an area, so a scale from an old tuning file applies to it twice.
    per_core = int(launch.config.get("elements_per_core", _ELEMENTS_PER_CORE) * launch.config.scale)
    sizes, budget = call.sizes, per_core * launch.target.cores
    # If all the heads together fill at most half the budget, the tiles grow instead.
    few_heads = sizes["b"] * sizes["k"] * sizes["g"] * _SIDE**2 * 2 <= budget
    side = _SIDE * (2 if few_heads else 1)
    # Older versions of XLA:CPU are much faster at one large matmul than at many small ones.
    if not CPU_BATCHES_MATMULS_WELL and min(sizes["t"], sizes["s"]) >= 4 * _SIDE:
        side, budget = 2 * _SIDE, budget // 2
    height, width = (even_piece(sizes[dim], launch.config.size("side", side)) for dim in "ts")
    # With few queries, the keys and values are most of a tile.
    heads = budget // (width * max(sizes["g"] * height, sizes["h"]))
    key_heads = largest_divisor(sizes["k"], heads)
    batch = largest_divisor(sizes["b"], heads // key_heads)
    return {"b": batch, "k": key_heads, "t": height, "s": width}


class _HeadsInPlace(Tile):
    """A tile that reads the keys and values without transposing them.

    For a few queries, moving each head's keys together costs more than the matmuls. So all heads
    are one wide head, and each query is 0 outside its own part of it.
    """

    def _pairs(self, of_queries: Array, of_keys: Array) -> Array:
        own = jnp.eye(of_keys.shape[1], dtype=bool)[:, None, None, :, None]
        spread = jnp.where(own, of_queries[..., None, :], 0)
        matmul = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        scores = matmul("bsw,bkgtw->bskgt", _wide(of_keys), lax.collapse(spread, 4))
        return jnp.moveaxis(scores, 1, -1)

    def _over_keys(self, weights: Array, of_keys: Array) -> Array:
        matmul = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        mixed = matmul("bkgts,bsw->bkgtw", weights.astype(of_keys.dtype), _wide(of_keys))
        # Each query has now mixed the values of every head. The diagonal keeps its own head's.
        return jnp.einsum("bkgtke->bkgte", mixed.reshape(*mixed.shape[:4], mixed.shape[1], -1))


def _wide(of_keys: Array) -> Array:
    return lax.collapse(arrange(of_keys, "bksh", "bskh"), 2)


def _decode(launch: Launch, call: Operands, options: Options) -> passes.Attended:
    """Attends from a few queries, and reads the key-value cache where it lies."""
    sizes = call.sizes
    # One wide head multiplies the arithmetic by the number of key heads, so it needs few rows.
    in_place = sizes["t"] * sizes["k"] * sizes["g"] <= 32 and sizes["s"] >= 512
    tiling = {"s": even_piece(sizes["s"], _DECODED_KEYS)}
    make_tile = _HeadsInPlace if in_place else Tile
    quick = Loops(call, options, tiling, make_tile=make_tile).attend(trust_padding=True)
    if not in_place and call.key_lengths is None:
        return quick
    # A NaN in the padding or in another head spoils the quick result, as `0 · NaN` is NaN. Only
    # then is the call run again with clean padding and separate heads.
    careful = Loops(call, options, _tiling(launch, call))
    return lax.cond(jnp.isfinite(quick[0]).all(), lambda: quick, careful.attend)


def _attend(launch: Launch, call: Operands, options: Options) -> passes.Attended:
    """Runs the forward in whichever of four ways suits the call."""
    is_short = _is_short(launch, call, options)
    if call.sizes["t"] <= loops.FEW_QUERIES and not (is_short and launch.training):
        return _decode(launch, call, options)
    only_output = not passes.needs_statistics(launch, options)
    is_bare = call.bias is None and call.kept is None
    if only_output and is_bare and (is_short or _sees_all(call, options)):
        return whole_rows.infer(call, options, _whole_rows_tiling(launch, call))
    if is_short:
        return whole_rows.attend(call, options)
    return Loops(call, options, _tiling(launch, call)).attend()


def forward(launch: Launch, *operands: Array | None, options: Options) -> passes.Results:
    return passes.forward_results(options, _attend(launch, Operands(*operands), options))


def backward(launch: Launch, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
    if _is_short(launch, Operands(*inputs[: len(Operands._fields)]), options):
        return passes.backward_with(whole_rows.differentiate, *inputs, options=options)
    return loops.backward(*inputs, options=options, tiling=functools.partial(_tiling, launch))


LOWERING = Lowering(
    forward,
    backward,
    configs=grid(side=(128, 512), elements_per_core=(2**16, 2**20))
    + grid(inferred_scores=(2**23, 2**25)),
)
