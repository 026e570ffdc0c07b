"""Attention's forward, for many queries and for the few of a decoding step."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.operands import (
    OUTPUT,
    Operands,
    Options,
    arrange,
    finite_padding,
    zero_padding,
)
from rlx_jax.lowering.common.attention.operands import ROWS as ROW_DIMS
from rlx_jax.lowering.common.attention.plain_mask import PlainMask
from rlx_jax.lowering.common.attention.tile import Scoring, Softmax
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu.attention.lines import Visits
from rlx_jax.lowering.mosaic_gpu.attention.sizes import choose_sizes, padded_head, padded_length
from rlx_jax.lowering.mosaic_gpu.attention.tiles import (
    Place,
    Work,
    flatten_heads,
    pad_scores,
    unflatten_heads,
)
from rlx_jax.lowering.mosaic_gpu.formulas import compute
from rlx_jax.lowering.mosaic_gpu.registers import DOWN, LOWEST
from rlx_jax.lowering.mosaic_gpu.streams import Stream
from rlx_jax.lowering.mosaic_gpu.tensor_cores import ROWS, Planes, Product, pad_to

# A part of a cache has at least this many, so that its result is small beside it.
_FEWEST_KEYS = 512


def _sweep(
    work: Work, refs: Operands, rings: Any, place: Place, visits: Visits, first: Any, stop: Any
) -> Softmax:
    """Attends a block of queries to the tiles from `first` to `stop` of their line.

    Each turn multiplies the weights of the turn before by their values, while it works out its own
    weights (Shah et al., 2024, arXiv:2407.08608). So the values come a turn after their keys.
    """
    sizes, count = work.sizes, stop - first
    cores, own = sizes.cores, place | {"t": work.own_start(place["t"])}
    sums = cores.registers(ROWS, padded_head(work.call.sizes["e"]))
    start = work.scores.full(LOWEST, DOWN), work.scores.full(0, DOWN)

    def at(turn: Any) -> Place:
        return own | {"s": visits.tile(first + jnp.clip(turn, 0, count - 1)) * sizes.step}

    def sources(turn: Any) -> list[Planes]:
        keys, values = (work.heads(refs[1:3], at(own_turn), "s") for own_turn in (turn, turn - 1))
        return [keys[0], values[1]]

    def run() -> Softmax:
        def softmax(turn: Any, top: Any, total: Any, is_masked: bool) -> Any:
            apply = work.scoring(refs, at(turn), is_masked=is_masked)
            return lambda products: apply(Scoring.fold, products, top, total)

        def take(turn: Any) -> list[Planes]:
            key, value = stream.take(turn)
            if work.folds_group and _cleans_in_place(work):
                _clean(work, refs, at(turn - 1), value)
            return [key, value]

        def step(is_masked: bool, turn: Array, carry: Any) -> Any:
            (weights, top, total, weighted), (key, value) = carry, take(turn)
            (weights, top, total, shrink), weighted = cores.multiply(
                Product(query, key, right_is_transposed=True),
                Product(weights, value, weighted),
                meanwhile=softmax(turn, top, total, is_masked),
            )
            return cores.split_tile(weights), top, total, weighted * sums.broadcast(shrink)

        held = Stream(sizes.held, rings[0], 1, lambda _: work.heads([refs.query], place, "t"))
        stream = Stream(sizes.streamed, rings[1], count + 1, sources)
        query = work.own_rows(held.take(0)[0])
        products = Product(query, stream.take(0)[0], right_is_transposed=True)
        ((weights, top, total, _),) = cores.multiply(
            products, meanwhile=softmax(0, *start, work.is_masked)
        )
        carry = cores.split_tile(weights), top, total, sums.full(0)
        middle = jnp.clip(visits.unmasked - first, 1, count) if work.is_masked else count
        carry = lax.fori_loop(1, middle, functools.partial(step, False), carry)
        if work.is_masked:
            carry = lax.fori_loop(middle, count, functools.partial(step, True), carry)
        weights, top, total, weighted = carry
        return Softmax(top, total, *cores.multiply(Product(weights, take(count)[1], weighted)))

    return lax.cond(count > 0, run, lambda: Softmax(*start, sums.full(0)))


def _cleans_in_place(work: Work) -> bool:
    """Returns whether the kernel takes the NaNs out of a cache's padding, which saves a copy."""
    return work.call.key_lengths is not None and work.sizes.step == ROWS


def _clean(work: Work, refs: Operands, place: Place, value: Planes) -> None:
    """Does what `finite_padding` does, to a tile of values in shared memory."""
    left = work.load(refs.key_lengths, place) - place["s"]
    registers = work.sizes.cores.registers(*value[0].shape)

    def finite(rows: Array, tile: Array) -> Array:
        return jnp.where((rows < left) | jnp.isfinite(tile), tile, 0.0)

    @pl.when(left < ROWS)
    def clean() -> None:
        for plane in value:
            tile = compute(registers, finite, registers.index(DOWN), registers.load(plane))
            plane[...] = tile.astype(plane.dtype)
        if work.sizes.cores.has_tma:
            plgpu.commit_smem()  # Otherwise `wgmma` might not see these stores.


def attend(launch: Launch, call: Operands, options: Options) -> passes.Attended:
    """Gives each block of each head's queries a program."""
    sizes, dims = choose_sizes(launch, call, options, "forward"), call.sizes
    assert sizes, "`unsupported_reason` has checked that they fit"
    work, (queries, keys) = Work(call, options, sizes), (padded_length(dims[d]) for d in "ts")
    lines, cores = queries // sizes.kept, sizes.cores

    def kernel(b: Array, k: Array, g: Array, number: Array, *arguments: Any) -> None:
        refs, plan, out, statistics, *rings = arguments
        # Under a causal mask the last queries have the most work, so they start first.
        line = lines - 1 - number
        place, visits = {"b": b, "k": k, "g": g, "t": line * sizes.kept}, Visits(plan, b, line)
        state = _sweep(work, refs, rings, place, visits, 0, visits.count)
        own = place | {"t": work.own_start(place["t"])}
        output = compute(cores.registers(*state.weighted.shape), Softmax.output, state)
        cores.store(work.head(out, own, "t", "e", ROWS), output)
        for ref, statistic in zip(statistics, state, strict=False):
            work.scores.store(ref.at[b, k, g, pl.ds(own["t"], ROWS)], statistic)

    value = zero_padding(call.value, call.key_lengths)
    heads = flatten_heads(call.query, queries), *(flatten_heads(a, keys) for a in (call.key, value))
    operands = Operands._make([*map(cores.split, heads), *pad_scores(call, queries, keys)[3:]])
    flat = dims["b"], queries, dims["k"] * dims["g"] * padded_head(dims["e"])
    rows = ShapeDtypeStruct((*(dims[d] for d in "bkg"), queries), jnp.float32)
    output, statistics = work.launch(
        kernel,
        "forward",
        [operands, work.plan(masking.dense_rows(call, options), lines)],
        [ShapeDtypeStruct(flat, call.query.dtype), [rows, rows]],
        grid=(*rows.shape[:3], lines),
    )
    top, total = (array[..., : dims["t"]] for array in statistics)
    output = unflatten_heads(output, [dims[dim] for dim in OUTPUT])
    return passes.average_empty_rows(call, options, (output, top, total))


def decode(launch: Launch, call: Operands, options: Options) -> passes.Attended:
    """Attends from a few queries, where reading the cache is all the work."""
    has_weights = call.bias is not None or call.kept is not None
    if has_weights or not masking.may_see_nothing(call, options):
        attended = _in_parts(launch, call, options, masking.dense_rows(call, options))
        return passes.average_empty_rows(call, options, attended)
    # Averaging the values for a query with no key would read the whole cache at every step. With
    # the fill of `jax.nn`, the kernel does that by itself, and only for such a query.
    filled = dataclasses.replace(options, plain=PlainMask(passes.JAX_FILL))
    is_empty = masking.sees_nothing(call, options)
    output, top, total = _in_parts(launch, call, filled, is_empty.any((1, 2)))
    return zero_padding(output, call.query_lengths), top, jnp.where(is_empty, 0.0, total)


def _fold_group(array: Array, dims: dict[str, int]) -> Array:
    """Makes the group and the queries one axis, in an array that is arranged like the scores."""
    if array.shape[2:4] == (1, 1):
        return array
    spread = jnp.broadcast_to(array, (*array.shape[:2], dims["g"], dims["t"], array.shape[4]))
    return lax.collapse(spread.swapaxes(2, 3), 2, 4)[:, :, None]


def _in_parts(
    launch: Launch, call: Operands, options: Options, dense: Array | None
) -> passes.Attended:
    """Splits the keys among enough programs to fill the GPU (Dao et al., 2023, Flash-Decoding).

    All the heads of a group are rows of one tile, so each key is read once.
    """
    sizes, dims = choose_sizes(launch, call, options, "forward"), call.sizes
    assert sizes, "`unsupported_reason` has checked that they fit"
    work, cores = Work(call, options, sizes, folds_group=True), sizes.cores
    used, keys = dims["t"] * dims["g"], pl.cdiv(dims["s"], ROWS) * ROWS
    blocks = pl.cdiv(used, ROWS)
    wanted = launch.resident_programs(2) // (dims["b"] * dims["k"] * blocks)
    parts = max(min(wanted, keys // _FEWEST_KEYS), 1)

    def kernel(b: Array, k: Array, block: Array, part: Array, *arguments: Any) -> None:
        refs, plan, outs, *rings = arguments
        place, visits = {"b": b, "k": k, "g": 0, "t": block * ROWS}, Visits(plan, b, 0)
        first, stop = (lax.div(visits.count * edge, parts) for edge in (part, part + 1))
        state = _sweep(work, refs, rings, place, visits, first, stop)
        for ref, value in zip(outs, state, strict=True):
            registers = cores.registers(*state.weighted.shape)
            registers.store(ref.at[part, b, k, pl.ds(place["t"], ROWS)], value)

    query = arrange(call.query, "btkgh", "btgkh").reshape(dims["b"], used, dims["k"], -1)
    value = call.value if _cleans_in_place(work) else finite_padding(call.value, call.key_lengths)
    heads = (
        flatten_heads(query, blocks * ROWS),
        *(flatten_heads(a, keys) for a in (call.key, value)),
    )
    others = (a if a is None else _fold_group(a, dims) for a in pad_scores(call, 1, keys)[3:])
    others = (a if a is None or a.shape[3] == 1 else pad_to(a, ROWS, 1) for a in others)
    rows = ShapeDtypeStruct((parts, dims["b"], dims["k"], blocks * ROWS), jnp.float32)
    (states,) = work.launch(
        kernel,
        "decode",
        [Operands(*map(cores.split, heads), *others), work.plan(dense)],
        [Softmax(rows, rows, rows.update(shape=(*rows.shape, padded_head(dims["e"]))))],  # pyright: ignore[reportArgumentType]
        grid=(dims["b"], dims["k"], blocks, parts),
    )
    tops, totals, weighted = (
        array[:, :, :, :used].reshape(*rows.shape[:3], dims["t"], dims["g"], -1) for array in states
    )
    top = tops.max(0)
    shrink = jnp.exp(tops - top)
    merged = Softmax(top, (totals * shrink).sum(0), (weighted[..., : dims["e"]] * shrink).sum(0))
    output = arrange(merged.output(), "bktge", OUTPUT).astype(call.query.dtype)
    top, total = (arrange(array[..., 0], "bktg", ROW_DIMS) for array in merged[:2])
    return output, top, total
