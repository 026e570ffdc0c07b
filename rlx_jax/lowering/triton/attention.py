"""Flash attention, after Dao et al. (2022, arXiv:2205.14135).

A program keeps one block of queries or keys, and loops over the blocks of the other that it can
see. Those tiles of scores are its line. Each gradient has a kernel that owns its output tiles, so
nothing needs atomics. Dimensions have the letters of `common.attention.operands.DIMS`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.lowering.common.attention.masking import Schedule
from rlx_jax.lowering.common.attention.operands import OUTPUT, ROWS, Operands, Options
from rlx_jax.lowering.common.attention.tile import Saved, Softmax
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import Index, Ref, like, unravel
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.attention_tiles import Blocks, Place, View, choose_blocks
from rlx_jax.policy.configs import grid


def unsupported_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    return Operands(*operands).too_wide()


def slower_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    call = Operands(*operands)
    if call.sizes["t"] <= FEW_QUERIES:
        return f"{FEW_QUERIES} queries or fewer fill no tile, and XLA reads the keys only once"
    return tiles.precision_slower_reason(launch, call.query)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One kernel's run over the tiles of a call."""

    launch: Launch
    call: Operands
    options: Options
    blocks: Blocks
    dense: Array | None
    """The `masking.dense_rows`."""

    @property
    def counts(self) -> dict[str, int]:
        """The size of each dimension, with the queries t and the keys s counted in blocks."""
        sizes, blocks = self.call.sizes, self.blocks
        cut = {"t": pl.cdiv(sizes["t"], blocks.rows), "s": pl.cdiv(sizes["s"], blocks.columns)}
        return sizes | cut

    def plan(self, along: str, *, skip_gaps: bool = True) -> Schedule:
        """Returns the tiles to visit on each line that runs `along` the keys s or queries t."""
        live = masking.live_tiles(self.call, self.options, *self.blocks[:2], dense=self.dense)
        # Only an explicit mask needs a list of tiles. Without one, a range covers the live ones.
        skip_gaps = skip_gaps and self.call.mask is not None
        return masking.schedule(live if along == "s" else live.mT, skip_gaps=skip_gaps)

    def run(
        self,
        kernel: Callable[..., None],
        name: str,
        grid: dict[str, int],
        inputs: Sequence[object],
        outputs: Sequence[ShapeDtypeStruct],
    ) -> list[Array]:
        """Runs `kernel(view, place, *input_refs, *output_refs)` for each place in `grid`."""

        def run_program(refs: Operands, *others: object) -> None:
            # Under a causal mask the last queries have the most work, so they start first.
            numbers = tiles.unravel_program(*grid.values(), backwards="t" in grid)
            view = View(self.launch, refs, self.options, self.blocks)
            kernel(view, dict(zip(grid, numbers, strict=True)), *others)

        return tiles.launch_kernel(
            self.launch,
            run_program,
            [self.call, *inputs],
            outputs,
            name=f"attention_{name}",
            programs=math.prod(grid.values()),
            warps=8,
            stages=self.blocks.stages,
        )

    def grid(self, dims: str) -> dict[str, int]:
        return {dim: self.counts[dim] for dim in dims}


def _line(
    plan: Schedule, batch: Index, line: Index
) -> tuple[Array, Array, Callable[[Array], Array]]:
    """Returns a line's first step, the end of its steps, and a map from a step to its block."""
    # The plan has a batch of 1 if every sequence has the same live tiles.
    at = (batch if plan.start.shape[0] > 1 else 0, line)
    return plan.start[at], plan.stop[at], lambda i: i if plan.order is None else plan.order[*at, i]


def _forward_kernel(view: View, place: Place, plan: Schedule, out: Ref, *statistics: Ref) -> None:
    """Attends one block of queries, and stores the output and each query's top and total."""
    start, stop, number = _line(plan, place["b"], place["t"])
    query = view.load(view.refs.query, place)

    def step(index: Array, state: Softmax) -> Softmax:
        here = place | {"s": number(index)}
        return view.tile(here, query, *view.keys_and_values(here)).fold(state)

    # This is the online softmax of Milakov and Gimelshein (2018). After each step the state is that
    # of all the keys so far, scaled to their largest score, so no exponential overflows.
    first = Softmax.start((view.blocks.rows,), view.width(out), jnp.float32)
    state = lax.fori_loop(start, stop, step, first)
    view.store(out, place, state.output())
    for ref, column in zip(statistics, state[:2], strict=True):
        view.store_rows(ref, place, column)


def _query_kernel(
    view: View, place: Place, plan: Schedule, saved: Saved, cotangent: Ref, out: Ref
) -> None:
    """Sums the gradient of one block of queries over the keys, forming their scores again."""
    start, stop, number = _line(plan, place["b"], place["t"])
    query, seed = view.load(view.refs.query, place), view.load(cotangent, place)
    own = view.load_saved(saved, place)

    def step(index: Array, total: Array) -> Array:
        here = place | {"s": number(index)}
        tile = view.tile(here, query, *view.keys_and_values(here))
        return total + tile.query_gradient(tile.differentiate(own, seed)[2])

    total = lax.fori_loop(start, stop, step, jnp.zeros(query.shape, jnp.float32))
    # The scale is a factor of every term, so it is applied once, to the sum.
    view.store(out, place, total * view.options.scale)


def _key_kernel(
    view: View,
    place: Place,
    plan: Schedule,
    saved: Saved,
    cotangent: Ref,
    dkey_ref: Ref,
    dvalue_ref: Ref,
) -> None:
    """Sums the gradients of one block of keys and values over the queries that see them."""
    start, stop, number = _line(plan, place["b"], place["s"])
    key, value = view.keys_and_values(place)
    group = view.refs.sizes["g"]

    def step(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        # Every query head of a group reads these keys, so the loop also runs over the group.
        here = place | {"t": number(lax.div(index, group)), "g": lax.rem(index, group)}
        query, seed = view.load(view.refs.query, here), view.load(cotangent, here)
        # With the scores transposed, the left operand of each matmul stays in registers.
        tile = view.tile(here, query, key, value, transposed=True)
        weights, _, dproducts = tile.differentiate(
            view.load_saved(saved, here, transposed=True), seed
        )
        dkey = totals[0] + tile.key_gradient(dproducts)
        return dkey, totals[1] + tile.value_gradient(weights, seed)

    zeros = (jnp.zeros(key.shape, jnp.float32), jnp.zeros(value.shape, jnp.float32))
    dkey, dvalue = lax.fori_loop(start * group, stop * group, step, zeros)
    view.store(dkey_ref, place, dkey * view.options.scale)
    view.store(dvalue_ref, place, dvalue)


def _bias_kernel(
    shared: dict[str, int],
    view: View,
    place: Place,
    plan: Schedule,
    saved: Saved,
    cotangent: Ref,
    out: Ref,
) -> None:
    """Sums the gradient of one block of the bias over every tile of scores that reads it.

    `shared` counts the tiles along each dimension over which the bias is broadcast.
    """

    def step(index: Array, total: Array) -> Array:
        here = place | dict(zip(shared, unravel(index, list(shared.values())), strict=True))
        start, stop, _ = _line(plan, here["b"], here["t"])

        def more() -> Array:
            tile = view.tile(here, view.load(view.refs.query, here), *view.keys_and_values(here))
            return (
                total
                + tile.differentiate(view.load_saved(saved, here), view.load(cotangent, here))[1]
            )

        # This loop does not follow a line, so each tile has to check that it is within its own.
        return lax.cond((start <= here["s"]) & (here["s"] < stop), more, lambda: total)

    zeros = jnp.zeros((view.blocks.rows, view.blocks.columns), jnp.float32)
    total = lax.fori_loop(0, math.prod(shared.values()), step, zeros)
    # A bias that is broadcast over the queries or the keys is also summed within the tile.
    for axis, dim in enumerate("ts"):
        total = jnp.expand_dims(total.sum(axis), axis) if dim in shared else total
    view.store_scores(out, place, total)


def forward(
    launch: Launch, *operands: Array | None, options: Options
) -> tuple[Array | tuple[Array, Array], passes.Attended]:
    call, options = Operands(*operands), passes.with_source(launch, options)
    dense = masking.dense_rows(call, options)
    work = _Pass(launch, call, options, choose_blocks(launch, call, "forward"), dense)
    result = ShapeDtypeStruct([call.sizes[dim] for dim in OUTPUT], call.query.dtype)
    rows = ShapeDtypeStruct([call.sizes[dim] for dim in ROWS], jnp.float32)
    output, top, total = work.run(
        _forward_kernel, "forward", work.grid("bkgt"), [work.plan("s")], [result, rows, rows]
    )
    return passes.forward_results(
        options, passes.average_empty_rows(call, options, (output, top, total))
    )


def _differentiate(
    launch: Launch, call: Operands, options: Options, saved: Saved, cotangent: Array
) -> passes.Gradients:
    """Runs a kernel for the queries, one for the bias if needed, and one for keys and values."""
    known, dense = (saved, cotangent), masking.dense_rows(call, options, passes.suspects(saved))
    work = _Pass(launch, call, options, choose_blocks(launch, call, "query"), dense)
    inputs = [work.plan("s"), *known]
    (dquery,) = work.run(_query_kernel, "query", work.grid("bkgt"), inputs, [like(call.query)])
    dbias = None
    if call.bias is not None and launch.wanted[3]:
        work = _Pass(launch, call, options, choose_blocks(launch, call, "bias"), dense)
        own, shared = masking.bias_grid(call, work.counts)
        kernel, inputs = functools.partial(_bias_kernel, shared), [work.plan("s", skip_gaps=False)]
        output = ShapeDtypeStruct(call.bias.shape, jnp.float32)
        (dbias,) = work.run(kernel, "bias", own, [*inputs, *known], [output])
    work = _Pass(launch, call, options, choose_blocks(launch, call, "key"), dense)
    inputs, outputs = [work.plan("t"), *known], [like(call.key), like(call.value)]
    dkey, dvalue = work.run(_key_kernel, "key", work.grid("bks"), inputs, outputs)
    return dquery, dkey, dvalue, dbias


def backward(launch: Launch, *inputs: object, options: Options) -> tuple[Array | None, ...]:
    options = passes.with_source(launch, options)
    return passes.backward_with(functools.partial(_differentiate, launch), *inputs, options=options)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(step=(16, 32, 64, 128)),
    applies_source=True,
)
