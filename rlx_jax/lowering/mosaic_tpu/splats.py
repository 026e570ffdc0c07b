"""The blending of Gaussian splats (Kerbl et al., 2023, arXiv:2308.04079).

A grid step takes 128 entries of the tiles' lists, along the sublanes, against one tile's pixels,
along the lanes.

The entries stay in aligned blocks. A block that holds the lists of several tiles is visited once
for each, under a mask. Both tiles and blocks are visited in order, so each stays in VMEM for as
long as it is needed.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import NamedTuple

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
from rlx_jax.lowering.pallas import Ref

_SMEM_BYTES = 2**20


class _Visits(NamedTuple):
    """The tile and the block of each grid step, and `Bins.bounds`, all of which go in SMEM."""

    tiles: Array | Ref
    blocks: Array | Ref
    bounds: Array | Ref


def _most_steps(tiling: Tiling, entries: int) -> int:
    """Returns a bound on the visits: one for each block, and one more where each tile starts."""
    return pl.cdiv(entries, LANES) + tiling.tiles


def _plan(tiling: Tiling, bins: Bins) -> tuple[_Visits, Array]:
    """Returns the visits and their number. With no entries there is one, which changes nothing."""
    starts, ends = bins.bounds[:-1], bins.bounds[1:]
    last = (ends - 1) // LANES
    # A tile visits the blocks from that of its first entry to that of its last. The running count
    # of those gives each step its tile, and counting back from the tile's last block gives its
    # block.
    totals = jnp.cumsum(jnp.where(starts < ends, last - starts // LANES + 1, 0))
    steps = lax.iota(jnp.int32, _most_steps(tiling, bins.ids.size))
    tiles = jnp.minimum(jnp.searchsorted(totals, steps, side="right"), tiling.tiles - 1)
    blocks = jnp.clip(steps + take(last + 1 - totals, tiles), 0, (bins.ids.size - 1) // LANES)
    return _Visits(tiles, blocks, bins.bounds), jnp.maximum(totals[-1], 1)


def _is_new(ref: Array | Ref) -> Array:
    """Returns whether this step is the first on its tile or block, given those of all steps."""
    step = pl.program_id(0)
    return (step == 0) | (ref[step] != ref[jnp.maximum(step - 1, 0)])


def _shift_down(x: Array, by: int, fill: Array | float) -> Array:
    """Moves the rows of `x` down, and puts `fill` in those that this leaves empty."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < by, fill, pltpu.roll(x, by, 0))


def _scan_rows(combine: Callable[[Array, Array], Array], identity: float, x: Array) -> Array:
    """Returns the inclusive scan of `combine` down the rows, whose number is a power of 2."""
    # This is the scan of Hillis and Steele (1986): each level doubles the rows that a row covers.
    for level in range(x.shape[0].bit_length() - 1):
        x = combine(x, _shift_down(x, 2**level, identity))
    return x


def _visit(
    tiling: Tiling,
    visits: _Visits,
    rows_ref: Ref,
    old_ref: Ref,
    state_ref: Ref,
    blend: Callable[[Footprint, Array, Array, Array, Array], None],
) -> None:
    """Updates a tile's transmittance for one block, and calls `blend` on the block's entries.

    The arguments of `blend` are the footprints, the pixels' x and y, the alphas and the weights.
    """
    step = pl.program_id(0)
    tile, block = visits.tiles[step], visits.blocks[step]

    @pl.when(_is_new(visits.tiles))
    def begin() -> None:
        state_ref[...] = old_ref[...]

    through = state_ref[:1]

    # Once every pixel of the tile is opaque, the Gaussians behind can add nothing.
    @pl.when(through.max() > LEAST_TRANSMITTANCE)
    def work() -> None:
        # The block is repeated to a square and transposed, which makes each field a column.
        columns = jnp.tile(rows_ref[...], (LANES // SUBLANES, 1)).T
        places = block * LANES + lax.broadcasted_iota(jnp.int32, (LANES, 1), 0)
        listed = (places >= visits.bounds[tile]) & (places < visits.bounds[tile + 1])
        footprint = Footprint(*(columns[:, i : i + 1] for i in range(FIELDS))).only(listed)
        pixels = lax.broadcasted_iota(jnp.int32, (1, tiling.pixels), 1)
        x, y = tiling.centers(tile, pixels, jnp.float32)
        alpha = footprint.alpha(x, y)
        # A running product gives the transmittance behind all 128 entries at once. Those of other
        # tiles are transparent, and so leave it as it is.
        after = through * _scan_rows(operator.mul, 1.0, 1 - alpha)
        state_ref[:1] = after[LANES - 1 :]
        blend(
            footprint, x, y, alpha, footprints.weight(alpha, _shift_down(after, 1, through), after)
        )


def _by_tile(array: Array) -> Blocked:
    """Cuts a `[tiles, planes, pixels]` array, of which a step sees its own tile."""
    return Blocked(array, (None, *array.shape[1:]), lambda step, visits: (visits.tiles[step], 0, 0))


def _by_block(table: Array, bins: Bins) -> Blocked:
    """Gathers each entry's footprint from the table, and cuts the entries into blocks."""
    ids = jnp.pad(bins.ids, (0, -bins.ids.size % LANES))
    # A footprint is stored as a column, since a row would be padded to 128 lanes.
    columns = jnp.pad(take(table, ids).T, ((0, SUBLANES - FIELDS), (0, 0)))
    return Blocked(columns, (SUBLANES, LANES), lambda step, visits: (0, visits.blocks[step]))


@dataclasses.dataclass
class _Blender:
    """Implements `stages.Blender`. Its kernels update the state in place."""

    launch: Launch
    side: int = 16
    entries: int = 2**20

    def forward(self, tiling: Tiling, table: Array, bins: Bins, state: Array) -> Array:
        def kernel(visits: _Visits, old_ref: Ref, rows_ref: Ref, state_ref: Ref) -> None:
            def blend(
                footprint: Footprint, x: Array, y: Array, alpha: Array, weight: Array
            ) -> None:
                for plane, value in enumerate(footprint.values, 1):
                    state_ref[plane : plane + 1] += (value * weight).sum(0, keepdims=True)

            _visit(tiling, visits, rows_ref, old_ref, state_ref, blend)

        inputs = [_by_tile(state), _by_block(table, bins)]
        return self._run("splats_forward", kernel, tiling, bins, inputs, 1)[0]

    def backward(
        self, tiling: Tiling, table: Array, bins: Bins, state: Array, seeds: Array, moments: Array
    ) -> tuple[Array, Array]:
        def kernel(
            visits: _Visits,
            old_ref: Ref,
            rows_ref: Ref,
            seeds_ref: Ref,
            state_ref: Ref,
            sums_ref: Ref,
        ) -> None:
            @pl.when(_is_new(visits.blocks))
            def begin() -> None:
                sums_ref[...] = jnp.zeros(sums_ref.shape, jnp.float32)

            def blend(f: Footprint, x: Array, y: Array, alpha: Array, weight: Array) -> None:
                cotangents = [seeds_ref[plane : plane + 1] for plane in range(CHANNELS)]
                own = weight * footprints.worth(f, cotangents)
                # The plane starts as the sum of `own` over a pixel's Gaussians. Taking each one's
                # off leaves the sum over those behind it, so this pass too runs near to far.
                behind = state_ref[1:] - _scan_rows(operator.add, 0.0, own)
                state_ref[1:] = behind[LANES - 1 :]
                pull = footprints.pull(alpha, weight, own, behind)
                # Each field's sums go in one lane of a square, whose transpose is laid out as the
                # block of footprints is.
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
        self,
        name: str,
        kernel: Callable[..., None],
        tiling: Tiling,
        bins: Bins,
        inputs: list[Blocked],
        count: int,
    ) -> list[Array]:
        """Runs a kernel over the visits, with outputs that are like the first `count` inputs.

        The state is updated in place, so a tile that has no list, and hence no visit, keeps its
        own.
        """
        visits, steps = _plan(tiling, bins)
        options = {"grid": (steps,), "accumulates": True, "scalars": visits, "in_place": 1}
        return launch_kernel(self.launch, kernel, inputs, inputs[:count], name=name, **options)


def _unsupported_reason(launch: Launch, tiling: Tiling, count: int) -> str | None:
    # SMEM holds an int32 tile and block for each step, and a bound for each tile.
    needed = 4 * (2 * _most_steps(tiling, tiling.pass_size(count)[1]) + tiling.tiles)
    if needed > 0.8 * _SMEM_BYTES:
        return f"the lists of {tiling.tiles:,} tiles need {needed >> 10} KiB of SMEM, out of 1,024"
    return None


RENDER = stages.with_blender(stages.Render(), _Blender, _unsupported_reason)
RASTERIZE = stages.with_blender(stages.Rasterize(), _Blender, _unsupported_reason)
