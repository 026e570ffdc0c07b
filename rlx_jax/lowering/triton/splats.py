"""The blending of Gaussian splats (Kerbl et al., 2023, arXiv:2308.04079).

Each tile of the image has a program, which keeps the tile's pixels in registers and goes down its
list of Gaussians from near to far.

The backward is one warp, so its ten sums over a tile are shuffles, with no barrier and no atomics.
It writes them beside each entry of the list, and XLA adds up each Gaussian's.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt  # pyright: ignore[reportAttributeAccessIssue]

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
from rlx_jax.lowering.pallas import Ref
from rlx_jax.lowering.triton.tiles import fast_exp, launch_kernel

# This many Gaussians are loaded together, which hides the latency of all but one of the loads.
_FORWARD_RUN = 4
_BACKWARD_RUN = 2


@dataclasses.dataclass(frozen=True)
class _Entry:
    """One Gaussian of a tile's list, evaluated at the tile's pixels."""

    place: Array
    is_listed: Array
    """This is false for the entries with which the last run passes the end of the list."""
    footprint: Footprint
    x: Array
    y: Array
    alpha: Array
    weight: Array


def _walk(
    tiling: Tiling,
    bounds_ref: Ref,
    rows_ref: Ref,
    state_ref: Ref,
    run: int,
    blend: Callable[[_Entry, list[Array]], list[Array]],
) -> None:
    """Goes down this tile's list, `run` entries at a time, and updates the tile's state.

    The state's first plane is the transmittance. For each entry, `rest = blend(entry, rest)`
    updates the other planes.
    """
    tile = pl.program_id(0)
    start, end = bounds_ref[tile], bounds_ref[tile + 1]

    @pl.when(start < end)
    def walk() -> None:
        x, y = tiling.centers(tile, jnp.arange(tiling.pixels, dtype=jnp.int32), jnp.float32)

        def load(place: Array) -> Footprint:
            # A place past the end reads the last entry again, and makes it transparent.
            row = jnp.minimum(place, end - 1)
            return Footprint(*(rows_ref[row, field] for field in range(FIELDS))).only(place < end)

        def goes_on(carry: tuple[Array, ...]) -> Array:
            # Once every pixel of the tile is opaque, the Gaussians behind can add nothing.
            return (carry[0] < end) & (carry[1].max() > LEAST_TRANSMITTANCE)

        def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            first, through, *rest = carry
            places = [first + offset for offset in range(run)]
            for place, footprint in zip(places, list(map(load, places)), strict=True):
                alpha = footprint.alpha(x, y, fast_exp)
                before, through = through, through * (1 - alpha)
                weight = footprints.weight(alpha, before, through)
                rest = blend(_Entry(place, place < end, footprint, x, y, alpha, weight), rest)
            return first + run, through, *rest

        planes = [state_ref[tile, plane] for plane in range(state_ref.shape[1])]
        _, *planes = lax.while_loop(goes_on, step, (start, *planes))
        for plane, values in enumerate(planes):
            state_ref[tile, plane] = values


@dataclasses.dataclass
class _Blender:
    """Implements `stages.Blender`. Its kernels update the state in place."""

    launch: Launch
    side: int = 16
    entries: int = 2**21

    def forward(self, tiling: Tiling, table: Array, bins: Bins, state: Array) -> Array:
        def kernel(_old_state: Ref, bounds_ref: Ref, rows_ref: Ref, state_ref: Ref) -> None:
            def blend(entry: _Entry, sums: list[Array]) -> list[Array]:
                pairs = zip(sums, entry.footprint.values, strict=True)
                return [total + value * entry.weight for total, value in pairs]

            _walk(tiling, bounds_ref, rows_ref, state_ref, _FORWARD_RUN, blend)

        inputs = [state, bins.bounds, take(table, bins.ids)]
        options = {"name": "splats_forward", "programs": tiling.tiles, "warps": 2, "in_place": 1}
        return launch_kernel(self.launch, kernel, inputs, [state], **options)[0]

    def backward(
        self, tiling: Tiling, table: Array, bins: Bins, state: Array, seeds: Array, moments: Array
    ) -> tuple[Array, Array]:
        def kernel(
            _old_state: Ref,
            _old_sums: Ref,
            bounds_ref: Ref,
            rows_ref: Ref,
            seeds_ref: Ref,
            state_ref: Ref,
            sums_ref: Ref,
        ) -> None:
            cotangents = [seeds_ref[pl.program_id(0), plane] for plane in range(CHANNELS)]

            def blend(e: _Entry, rest: list[Array]) -> list[Array]:
                own = e.weight * footprints.worth(e.footprint, cotangents)
                # The plane starts as the sum of `own` over a pixel's Gaussians. Taking each one's
                # off leaves the sum over those behind it, so this pass too runs near to far.
                behind = rest[0] - own
                pull = footprints.pull(e.alpha, e.weight, own, behind)
                terms = Moments.terms(e.footprint, e.x, e.y, pull, e.weight, cotangents)
                for field, term in enumerate(terms):
                    cell = sums_ref.at[e.place, jnp.full((), field, jnp.int32)]
                    plt.store(cell, term.sum(), mask=e.is_listed)
                return [behind]

            _walk(tiling, bounds_ref, rows_ref, state_ref, _BACKWARD_RUN, blend)

        rows = take(table, bins.ids)
        updated = [state, jnp.zeros_like(rows)]  # A tile that stops early leaves the zeros.
        options = {"name": "splats_backward", "programs": tiling.tiles, "warps": 1, "in_place": 2}
        inputs = [*updated, bins.bounds, rows, seeds]
        state, sums = launch_kernel(self.launch, kernel, inputs, updated, **options)
        return state, add_rows(moments, bins.ids, sums)


RENDER = stages.with_blender(stages.Render(), _Blender, stages.too_large_for_gpu)
RASTERIZE = stages.with_blender(stages.Rasterize(), _Blender, stages.too_large_for_gpu)
