"""Flash attention. Each gradient has a kernel that owns its tiles, so nothing needs atomics."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.lowering.common.attention.masking import Schedule
from rlx_jax.lowering.common.attention.operands import OUTPUT, ROWS, Operands, Options
from rlx_jax.lowering.common.attention.tile import Saved, Softmax
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import like, unravel
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.attention_tiles import Blocks, Place, View, choose_blocks
from rlx_jax.policy.configs import grid


def unsupported_reason(launch: Launch, *operands: Any, options: Options) -> str | None:
    return Operands(*operands).too_wide()


def slower_reason(launch: Launch, *operands: Any, options: Options) -> str | None:
    call = Operands(*operands)
    if call.sizes["t"] <= FEW_QUERIES:
        return f"{FEW_QUERIES} queries or fewer fill no tile, and XLA reads the keys only once"
    return tiles.costly_precision(launch, call.query)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One kernel over the tiles of a call."""

    launch: Launch
    call: Operands
    options: Options
    blocks: Blocks

    @property
    def counts(self) -> dict[str, int]:
        sizes, blocks = self.call.sizes, self.blocks
        cut = {"t": pl.cdiv(sizes["t"], blocks.rows), "s": pl.cdiv(sizes["s"], blocks.columns)}
        return sizes | cut

    def plan(self, along: str, *, skip_gaps: bool = True) -> Schedule:
        live = masking.live_tiles(self.call, self.options, self.blocks.rows, self.blocks.columns)
        skip_gaps = skip_gaps and self.call.mask is not None
        return masking.schedule(live if along == "s" else live.mT, skip_gaps=skip_gaps)

    def run(
        self,
        kernel: Callable[..., None],
        name: str,
        grid: dict[str, int],
        inputs: Any,
        outputs: Any,
    ) -> Any:
        """Runs `kernel(view, place, *input_refs, *output_refs)` for each place in `grid`."""

        def located(refs: Operands, *others: Any) -> None:
            # Under a causal mask the last queries have the most work, so they start first.
            numbers = tiles.unravel_program(*grid.values(), backwards="t" in grid)
            view = View(self.launch, refs, self.options, self.blocks)
            kernel(view, dict(zip(grid, numbers, strict=True)), *others)

        return tiles.launch_kernel(
            self.launch,
            located,
            [self.call, *inputs],
            outputs,
            name=f"attention_{name}",
            programs=math.prod(grid.values()),
            warps=8,
            stages=self.blocks.stages,
        )

    def grid(self, dims: str) -> dict[str, int]:
        return {dim: self.counts[dim] for dim in dims}


def _line(plan: Schedule, batch: Any, line: Any) -> tuple[Array, Array, Callable[[Array], Array]]:
    """The range of a line's steps, and a function from a step to its tile."""
    at = (batch if plan.start.shape[0] > 1 else 0, line)
    return plan.start[at], plan.stop[at], lambda i: i if plan.order is None else plan.order[*at, i]


def _forward_kernel(view: View, place: Place, plan: Schedule, out: Any, *statistics: Any) -> None:
    start, stop, number = _line(plan, place["b"], place["t"])
    query = view.load(view.refs.query, place)

    def step(index: Array, state: Softmax) -> Softmax:
        here = place | {"s": number(index)}
        return view.tile(here, query, *view.keys_and_values(here)).fold(state)

    first = Softmax.start((view.blocks.rows,), view.width(out), jnp.float32)
    state = lax.fori_loop(start, stop, step, first)
    view.store(out, place, state.output())
    for ref, column in zip(statistics, state[:2], strict=True):
        view.store_rows(ref, place, column)


def _query_kernel(
    view: View, place: Place, plan: Schedule, saved: Saved, cotangent: Any, out: Any
) -> None:
    start, stop, number = _line(plan, place["b"], place["t"])
    query, seed = view.load(view.refs.query, place), view.load(cotangent, place)
    own = view.saved(saved, place)

    def step(index: Array, total: Array) -> Array:
        here = place | {"s": number(index)}
        tile = view.tile(here, query, *view.keys_and_values(here))
        return total + tile.query_gradient(tile.differentiate(own, seed)[2])

    total = lax.fori_loop(start, stop, step, jnp.zeros(query.shape, jnp.float32))
    view.store(out, place, total * view.options.scale)


def _key_kernel(
    view: View, place: Place, plan: Schedule, saved: Saved, cotangent: Any, *outs: Any
) -> None:
    """Its scores are transposed, which keeps the left operand of each product in registers."""
    start, stop, number = _line(plan, place["b"], place["s"])
    key, value = view.keys_and_values(place)
    group = view.refs.sizes["g"]

    def step(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        here = place | {"t": number(lax.div(index, group)), "g": lax.rem(index, group)}
        query, seed = view.load(view.refs.query, here), view.load(cotangent, here)
        tile = view.tile(here, query, key, value, transposed=True)
        weights, _, dproducts = tile.differentiate(view.saved(saved, here, transposed=True), seed)
        return totals[0] + tile.key_gradient(dproducts), totals[1] + tile.value_gradient(
            weights, seed
        )

    zeros = (jnp.zeros(key.shape, jnp.float32), jnp.zeros(value.shape, jnp.float32))
    dkey, dvalue = lax.fori_loop(start * group, stop * group, step, zeros)
    view.store(outs[0], place, dkey * view.options.scale)
    view.store(outs[1], place, dvalue)


def _bias_kernel(
    shared: dict[str, int],
    view: View,
    place: Place,
    plan: Schedule,
    saved: Saved,
    cotangent: Any,
    out: Any,
) -> None:
    """Sums over every tile that reads this part of the bias."""

    def step(index: Array, total: Array) -> Array:
        here = place | dict(zip(shared, unravel(index, list(shared.values())), strict=True))
        start, stop, _ = _line(plan, here["b"], here["t"])

        def more() -> Array:
            tile = view.tile(here, view.load(view.refs.query, here), *view.keys_and_values(here))
            return (
                total + tile.differentiate(view.saved(saved, here), view.load(cotangent, here))[1]
            )

        return lax.cond((start <= here["s"]) & (here["s"] < stop), more, lambda: total)

    zeros = jnp.zeros((view.blocks.rows, view.blocks.columns), jnp.float32)
    total = lax.fori_loop(0, math.prod(shared.values()), step, zeros)
    for axis, dim in enumerate("ts"):
        total = jnp.expand_dims(total.sum(axis), axis) if dim in shared else total
    view.store_scores(out, place, total)


def forward(launch: Launch, *operands: Any, options: Options) -> Any:
    call = Operands(*operands)
    work = _Pass(launch, call, options, choose_blocks(launch, call, "forward"))
    output = ShapeDtypeStruct([call.sizes[dim] for dim in OUTPUT], call.query.dtype)
    rows = ShapeDtypeStruct([call.sizes[dim] for dim in ROWS], jnp.float32)
    attended = work.run(
        _forward_kernel, "forward", work.grid("bkgt"), [work.plan("s")], [output, rows, rows]
    )
    return passes.forward_results(options, passes.averaged(call, options, tuple(attended)))


def _differentiate(
    launch: Launch, call: Operands, options: Options, *known: Any
) -> passes.Gradients:
    work = _Pass(launch, call, options, choose_blocks(launch, call, "query"))
    inputs = [work.plan("s"), *known]
    (dquery,) = work.run(_query_kernel, "query", work.grid("bkgt"), inputs, [like(call.query)])
    dbias = None
    if call.bias is not None and launch.wanted[3]:
        work = _Pass(launch, call, options, choose_blocks(launch, call, "bias"))
        own, shared = masking.bias_grid(call, work.counts)
        kernel, inputs = functools.partial(_bias_kernel, shared), [work.plan("s", skip_gaps=False)]
        output = ShapeDtypeStruct(call.bias.shape, jnp.float32)
        (dbias,) = work.run(kernel, "bias", own, [*inputs, *known], [output])
    work = _Pass(launch, call, options, choose_blocks(launch, call, "key"))
    inputs, outputs = [work.plan("t"), *known], [like(call.key), like(call.value)]
    dkey, dvalue = work.run(_key_kernel, "key", work.grid("bks"), inputs, outputs)
    return dquery, dkey, dvalue, dbias


def backward(launch: Launch, *inputs: Any, options: Options) -> Any:
    return passes.backward_with(functools.partial(_differentiate, launch), *inputs, options=options)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(step=(16, 32, 64, 128)),
)
