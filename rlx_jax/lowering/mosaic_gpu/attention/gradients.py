"""Attention's backward: a kernel for the queries, one for the keys and values, and one for a bias.

Each forms its tiles of scores again. On Hopper it turns them into weights while the tensor cores
form the weights' gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.operands import SCORES, Operands, Options, zero_padding
from rlx_jax.lowering.common.attention.tile import Saved, Scoring
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu.attention.lines import Visits
from rlx_jax.lowering.mosaic_gpu.attention.sizes import (
    KernelName,
    choose_sizes,
    padded_head,
    padded_length,
    takes_both_gradients,
)
from rlx_jax.lowering.mosaic_gpu.attention.tiles import (
    Place,
    Work,
    flatten_heads,
    pad_scores,
    unflatten_heads,
)
from rlx_jax.lowering.mosaic_gpu.streams import Stream
from rlx_jax.lowering.mosaic_gpu.tensor_cores import ROWS, Planes, Product, pad_to
from rlx_jax.lowering.pallas import like, unravel


class _Inputs(NamedTuple):
    """What every kernel reads, as padded arrays or as its references to them."""

    operands: Operands
    cotangent: Planes
    saved: Saved
    """Each is arranged like the scores. A `log_total` of None is included in the top."""

    @property
    def of_queries(self) -> list[Planes]:
        return [self.operands.query, self.cotangent]

    @property
    def of_keys(self) -> list[Planes]:
        return [self.operands.key, self.operands.value]


def _statistics(work: Work, refs: _Inputs, place: Place) -> Saved:
    return Saved(*(jnp.float32(0) if r is None else work.load(r, place) for r in refs.saved))


def _pull_back(
    work: Work, refs: _Inputs, place: Place, kept: Any, stepped: Any, saved: Saved, is_masked: bool
) -> tuple[Array, Array, Array]:
    """Returns `Scoring.pull_back` of one tile, from the two pairs of operands in shared memory."""
    apply = work.scoring(refs.operands, place, is_masked=is_masked)
    (weights, slope), dweights = work.sizes.cores.multiply(
        *(Product(a, b, right_is_transposed=True) for a, b in zip(kept, stepped, strict=True)),
        meanwhile=lambda products: apply(Scoring.weigh, products, saved),
    )
    return apply(Scoring.pull_back, weights, slope, dweights, saved.overlap)


def _along_line(work: Work, unmasked: Any, count: Any, step: Callable[..., Any], carry: Any) -> Any:
    """Repeats `carry = step(is_masked, turn, carry)`, in a loop with no mask and one with."""
    middle = unmasked if work.is_masked else count
    carry = lax.fori_loop(0, middle, functools.partial(step, False), carry)
    if not work.is_masked:
        return carry
    return lax.fori_loop(middle, count, functools.partial(step, True), carry)


def _of_queries(work: Work, inputs: _Inputs, dense: Array | None) -> Array:
    """Sums the gradient of each block of queries over the keys."""
    sizes, dims, flat = work.sizes, work.call.sizes, inputs.operands.query[0]
    cores, lines = sizes.cores, flat.shape[1] // sizes.kept

    def kernel(b: Array, k: Array, g: Array, number: Array, *arguments: Any) -> None:
        refs, plan, out, held_refs, streamed_refs = arguments
        line = lines - 1 - number
        place, visits = {"b": b, "k": k, "g": g, "t": line * sizes.kept}, Visits(plan, b, line)
        own = place | {"t": work.own_start(place["t"])}

        def at(turn: Any) -> Place:
            return own | {"s": visits.tile(turn) * sizes.step}

        def step(is_masked: bool, turn: Array, total: Array) -> Array:
            keys = stream.take(turn)
            _, _, dproducts = _pull_back(work, refs, at(turn), queries, keys, saved, is_masked)
            return cores.multiply(Product(cores.split_tile(dproducts), keys[0], total))[0]

        held = Stream(sizes.held, held_refs, 1, lambda _: work.heads(refs.of_queries, place, "t"))
        stream = Stream(
            sizes.streamed,
            streamed_refs,
            visits.count,
            lambda i: work.heads(refs.of_keys, at(i), "s"),
        )
        saved, queries = _statistics(work, refs, own), list(map(work.own_rows, held.take(0)))
        zeros = cores.registers(ROWS, padded_head(dims["h"])).full(0)
        total = _along_line(work, visits.unmasked, visits.count, step, zeros)
        # The scale is a factor of every term, so it is applied once, to the sum.
        cores.store(work.head(out, own, "t", "h", ROWS), total * work.options.scale)

    arrays = [inputs, work.plan(dense, lines)], [like(flat, cores.dtype)]
    (dquery,) = work.launch(kernel, "query", *arrays, grid=(*(dims[d] for d in "bkg"), lines))
    return unflatten_heads(dquery, work.call.query.shape)


def _of_keys(work: Work, inputs: _Inputs, dense: Array | None, wanted: str) -> list[Array]:
    """Sums the gradients of each block of keys and values over the queries that see them.

    `wanted` has h for the keys' gradient, and e for the values'. The scores are transposed, so that
    the left operand of each matmul stays in registers.
    """
    sizes, dims, flats = work.sizes, work.call.sizes, [planes[0] for planes in inputs.of_keys]
    cores, lines, group = sizes.cores, flats[0].shape[1] // sizes.kept, dims["g"]
    which = ["he".index(size) for size in wanted]

    def kernel(b: Array, k: Array, line: Array, *arguments: Any) -> None:
        refs, plan, outs, held_refs, streamed_refs = arguments
        place, visits = {"b": b, "k": k, "s": line * sizes.kept}, Visits(plan, b, line)
        own = place | {"s": work.own_start(place["s"])}

        def at(turn: Any) -> Place:
            # Every query head of a group reads these keys, so the turns also go through the group.
            tile = visits.tile(lax.div(turn, group))
            return own | {"t": tile * sizes.step, "g": lax.rem(turn, group)}

        def step(is_masked: bool, turn: Array, totals: list[Array]) -> list[Array]:
            here, queries = at(turn), stream.take(turn)
            saved = _statistics(work, refs, here)
            weights, _, dproducts = _pull_back(work, refs, here, keys, queries, saved, is_masked)
            pairs, lefts = zip(which, totals, strict=True), (dproducts, weights)
            return cores.multiply(
                *(Product(cores.split_tile(lefts[i]), queries[i], t) for i, t in pairs)
            )

        count = visits.count * group
        held = Stream(sizes.held, held_refs, 1, lambda _: work.heads(refs.of_keys, place, "s"))
        stream = Stream(
            sizes.streamed, streamed_refs, count, lambda i: work.heads(refs.of_queries, at(i), "t")
        )
        keys = list(map(work.own_rows, held.take(0)))
        zeros = [cores.registers(ROWS, padded_head(dims[size])).full(0) for size in wanted]
        totals = _along_line(work, visits.unmasked * group, count, step, zeros)
        for size, out, total in zip(wanted, outs, totals, strict=True):
            total = total * work.options.scale if size == "h" else total
            cores.store(work.head(out, own, "s", size, ROWS), total)

    arrays = [inputs, work.plan(dense, lines)], [[like(flats[i], cores.dtype) for i in which]]
    (results,) = work.launch(kernel, "key", *arrays, grid=(dims["b"], dims["k"], lines))
    pairs = zip(which, results, strict=True)
    return [unflatten_heads(flat, work.call[1 + i].shape) for i, flat in pairs]


def _of_bias(work: Work, inputs: _Inputs, dense: Array | None) -> Array:
    """Sums the gradient of each tile of the bias over every tile of scores that reads it."""
    call, sizes, tile = work.call, work.sizes, dict(zip("ts", work.tile_shape, strict=True))
    counts = call.sizes | {dim: pl.cdiv(call.sizes[dim], size) for dim, size in tile.items()}
    own, shared = masking.bias_grid(call, counts)
    count = math.prod(shared.values())

    def kernel(*arguments: Any) -> None:
        *numbers, refs, live, out, _, streamed_refs = arguments
        mine = dict(zip(own, numbers, strict=True))

        def numbers_at(turn: Any) -> Place:
            return mine | dict(zip(shared, unravel(turn, list(shared.values())), strict=True))

        def at(turn: Any) -> Place:
            return {dim: number * tile.get(dim, 1) for dim, number in numbers_at(turn).items()}

        def sources(turn: Any) -> list[Planes]:
            queries = work.heads(refs.of_queries, at(turn), "t")
            return queries + work.heads(refs.of_keys, at(turn), "s")

        def step(turn: Array, total: Array) -> Array:
            here, tiles = at(turn), stream.take(turn)
            saved = _statistics(work, refs, here)
            return (
                total + _pull_back(work, refs, here, tiles[:2], tiles[2:], saved, work.is_masked)[1]
            )

        index = [mine[d] if size > 1 else 0 for d, size in zip("bts", live.shape, strict=True)]
        turns = count * live[*index]
        stream = Stream(sizes.streamed, streamed_refs, turns, sources)
        total = lax.fori_loop(0, turns, step, work.scores.full(0))
        starts = (mine.get(dim, 0) for dim in SCORES)
        index = [
            pl.ds(n * tile[d], tile[d]) if d in tile else n
            for d, n in zip(SCORES, starts, strict=True)
        ]
        work.scores.store(out.at[*index], total)

    # A program has nothing to do if every tile that it would sum is masked.
    live = masking.live_tiles(call, work.options, *work.tile_shape, dense=dense)
    live = live.any([axis for axis, dim in enumerate("bts") if dim in shared], keepdims=True)
    output = ShapeDtypeStruct([own.get(d, 1) * tile.get(d, 1) for d in SCORES], jnp.float32)
    arrays = [inputs, live.astype(jnp.int32)], [output]
    (sums,) = work.launch(kernel, "bias", *arrays, grid=tuple(own.values()))
    # A bias that is broadcast over the queries or the keys is also summed within the tile.
    sums = sums.sum([SCORES.index(dim) for dim in "ts" if dim in shared], keepdims=True)
    return sums[..., : call.bias.shape[3], : call.bias.shape[4]]


def _prepare(work: Work, saved: Saved, cotangent: Array) -> _Inputs:
    call, split = work.call.clear_padding(), work.sizes.cores.split
    queries, keys = (padded_length(call.sizes[dim]) for dim in "ts")
    lengths = queries, keys, keys, queries
    arrays = *call[:3], zero_padding(cotangent, call.query_lengths)
    *heads, seed = (split(flatten_heads(*pair)) for pair in zip(arrays, lengths, strict=True))
    top, log_total, overlap = saved
    if call.bias is None and not work.options.plain:
        # The top is then a real score, so this sum rounds no more than the scores do.
        top, log_total = top + log_total, None
    # With an infinite top, a query past the end gives every key a weight of 0.
    top = jnp.pad(top, [(0, 0)] * 3 + [(0, queries - top.shape[3])], constant_values=jnp.inf)
    statistics = (
        a if a is None else pad_to(a, queries)[..., None] for a in (top, log_total, overlap)
    )
    operands = Operands._make([*heads, *pad_scores(call, queries, keys)[3:]])
    return _Inputs(operands, seed, Saved(*statistics))


def differentiate(
    launch: Launch, call: Operands, options: Options, saved: Saved, cotangent: Array
) -> passes.Gradients:
    def work(kernel: KernelName) -> Work:
        sizes = choose_sizes(launch, call, options, kernel)
        assert sizes, "`unsupported_reason` has checked that they fit"
        return Work(call, options, sizes, keeps_keys=kernel == "key")

    inputs = _prepare(work("query"), saved, cotangent)
    dense = masking.dense_rows(call, options, passes.suspects(saved))
    is_one = takes_both_gradients(*(padded_head(call.sizes[size]) for size in "he"))
    dkey, dvalue = (
        gradient
        for wanted in (["he"] if is_one else "he")
        for gradient in _of_keys(work("key"), inputs, dense, wanted)
    )
    has_dbias = call.bias is not None and launch.wanted[3]
    dbias = _of_bias(work("bias"), inputs, dense) if has_dbias else None
    return _of_queries(work("query"), inputs, dense), dkey, dvalue, dbias
