"""Blending splats: a grid step takes 128 entries, in sublanes, against a tile's pixels, in lanes.

The entries stay in aligned blocks. A block that holds the lists of several tiles is visited once
for each, under a mask, and both tiles and blocks are visited in order, so each stays in VMEM for
as long as it is needed.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.lowering.common.splats import footprints, stages
from rlx_jax.lowering.common.splats.binning import Bins, Tiling, add_rows, take
from rlx_jax.lowering.common.splats.footprints import (
    CHANNELS,
    FIELDS,
    LEAST_TRANSMITTANCE,
    Footprint,
    Moments,
)
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_tpu.blocks import LANES, SUBLANES, Blocked, launch_kernel

_SMEM_BYTES = 2**20


class _Visits(NamedTuple):
    """The tile and the block of each grid step, and `Bins.bounds`."""

    tiles: Any
    blocks: Any
    bounds: Any


def _most_steps(tiling: Tiling, entries: int) -> int:
    return pl.cdiv(entries, LANES) + tiling.tiles


def _plan(tiling: Tiling, bins: Bins) -> tuple[_Visits, Array]:
    """The visits, and how many there are. With no entries there is one, which changes nothing."""
    starts, ends = bins.bounds[:-1], bins.bounds[1:]
    last = (ends - 1) // LANES
    totals = jnp.cumsum(jnp.where(starts < ends, last - starts // LANES + 1, 0))
    steps = lax.iota(jnp.int32, _most_steps(tiling, bins.ids.size))
    tiles = jnp.minimum(jnp.searchsorted(totals, steps, side="right"), tiling.tiles - 1)
    blocks = jnp.clip(steps + take(last + 1 - totals, tiles), 0, (bins.ids.size - 1) // LANES)
    return _Visits(tiles, blocks, bins.bounds), jnp.maximum(totals[-1], 1)


def _is_new(ref: Any) -> Array:
    step = pl.program_id(0)
    return (step == 0) | (ref[step] != ref[jnp.maximum(step - 1, 0)])


def _shifted(x: Array, by: int, fill: Any) -> Array:
    """Rows moved down, under rows of `fill`."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < by, fill, pltpu.roll(x, by, 0))


def _running(combine: Callable[[Any, Any], Array], identity: float, x: Array) -> Array:
    """An inclusive scan down the rows."""
    for level in range(x.shape[0].bit_length() - 1):
        x = combine(x, _shifted(x, 2**level, identity))
    return x


def _visit(
    tiling: Tiling,
    visits: _Visits,
    rows_ref: Any,
    old_ref: Any,
    state_ref: Any,
    blend: Callable[..., None],
) -> None:
    """Updates the transmittance, and calls `blend(footprint, x, y, alpha, weight)`."""
    step = pl.program_id(0)
    tile, block = visits.tiles[step], visits.blocks[step]

    @pl.when(_is_new(visits.tiles))
    def begin() -> None:
        state_ref[...] = old_ref[...]

    through = state_ref[:1]

    @pl.when(through.max() > LEAST_TRANSMITTANCE)
    def work() -> None:
        columns = jnp.tile(rows_ref[...], (LANES // SUBLANES, 1)).T
        places = block * LANES + lax.broadcasted_iota(jnp.int32, (LANES, 1), 0)
        listed = (places >= visits.bounds[tile]) & (places < visits.bounds[tile + 1])
        footprint = Footprint(*(columns[:, i : i + 1] for i in range(FIELDS))).only(listed)
        pixels = lax.broadcasted_iota(jnp.int32, (1, tiling.pixels), 1)
        x, y = tiling.centers(tile, pixels, jnp.float32)
        alpha = footprint.alpha(x, y)
        after = through * _running(operator.mul, 1.0, 1 - alpha)
        state_ref[:1] = after[LANES - 1 :]
        blend(footprint, x, y, alpha, footprints.weight(alpha, _shifted(after, 1, through), after))


def _by_tile(array: Array) -> Blocked:
    return Blocked(array, (None, *array.shape[1:]), lambda step, visits: (visits.tiles[step], 0, 0))


def _by_block(table: Array, bins: Bins) -> Blocked:
    """Each entry's footprint is a column, since a row would be padded to 128 lanes."""
    ids = jnp.pad(bins.ids, (0, -bins.ids.size % LANES))
    columns = jnp.pad(take(table, ids).T, ((0, SUBLANES - FIELDS), (0, 0)))
    return Blocked(columns, (SUBLANES, LANES), lambda step, visits: (0, visits.blocks[step]))


@dataclasses.dataclass
class _Blender:
    launch: Launch
    side: int = 16
    entries: int = 2**20

    def forward(self, tiling: Tiling, table: Array, bins: Bins, state: Array) -> Array:
        def kernel(visits: _Visits, old_ref: Any, rows_ref: Any, state_ref: Any) -> None:
            def blend(footprint: Footprint, x: Any, y: Any, alpha: Any, weight: Array) -> None:
                for plane, value in enumerate(footprint.values, 1):
                    state_ref[plane : plane + 1] += (value * weight).sum(0, keepdims=True)

            _visit(tiling, visits, rows_ref, old_ref, state_ref, blend)

        inputs = [_by_tile(state), _by_block(table, bins)]
        return self._run("splats_forward", kernel, tiling, bins, inputs, 1)[0]

    def backward(
        self, tiling: Tiling, table: Array, bins: Bins, state: Array, seeds: Array, moments: Array
    ) -> tuple[Array, Array]:
        def kernel(visits: _Visits, *refs: Any) -> None:
            old_ref, rows_ref, seeds_ref, state_ref, sums_ref = refs

            @pl.when(_is_new(visits.blocks))
            def begin() -> None:
                sums_ref[...] = jnp.zeros(sums_ref.shape, jnp.float32)

            def blend(f: Footprint, x: Array, y: Array, alpha: Array, weight: Array) -> None:
                cotangents = [seeds_ref[plane : plane + 1] for plane in range(CHANNELS)]
                own = weight * footprints.worth(f, cotangents)
                behind = state_ref[1:] - _running(operator.add, 0.0, own)
                state_ref[1:] = behind[LANES - 1 :]
                pull = footprints.pull(alpha, weight, own, behind)
                lane = lax.broadcasted_iota(jnp.int32, (LANES, LANES), 1)
                sums = jnp.zeros(lane.shape, jnp.float32)
                for field, term in enumerate(Moments.terms(f, x, y, pull, weight, cotangents)):
                    sums = jnp.where(lane == field, term.sum(1, keepdims=True), sums)
                sums_ref[...] += sums.T[:SUBLANES]

            _visit(tiling, visits, rows_ref, old_ref, state_ref, blend)

        inputs = [_by_tile(state), _by_block(table, bins), _by_tile(seeds)]
        state, sums = self._run("splats_backward", kernel, tiling, bins, inputs, 2)
        # Blocks past the last list hold garbage, and their ids are out of range.
        return state, add_rows(moments, bins.ids, sums[:FIELDS, : bins.ids.size].T)

    def _run(
        self, name: str, kernel: Any, tiling: Tiling, bins: Bins, inputs: list[Blocked], count: int
    ) -> Any:
        """The outputs are like the first `count` inputs. Tiles with no list keep their state."""
        visits, steps = _plan(tiling, bins)
        options = {"grid": (steps,), "accumulates": True, "scalars": visits, "in_place": 1}
        return launch_kernel(self.launch, kernel, inputs, inputs[:count], name=name, **options)


def _limit(launch: Launch, tiling: Tiling, count: int) -> str | None:
    needed = 4 * (2 * _most_steps(tiling, tiling.pass_size(count)[1]) + tiling.tiles)
    if needed > 0.8 * _SMEM_BYTES:
        return f"the lists of {tiling.tiles:,} tiles need {needed >> 10} KiB of SMEM, out of 1,024"
    return None


RENDER = stages.with_blender(stages.Render(), _Blender, _limit)
RASTERIZE = stages.with_blender(stages.Rasterize(), _Blender, _limit)
