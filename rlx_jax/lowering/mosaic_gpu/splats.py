"""The blending of Gaussian splats (Kerbl et al., 2023, arXiv:2308.04079).

Each tile of the image has a program, which keeps the tile's pixels in registers and goes down its
list of Gaussians from near to far. Each of its four warps holds a quarter of the pixels, as one
row. So the backward's ten sums over pixels are shuffles, with no barrier and no atomics. Each warp
writes its sums beside the entry of the list, and XLA adds up each Gaussian's.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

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
from rlx_jax.lowering.mosaic_gpu.formulas import compute
from rlx_jax.lowering.mosaic_gpu.launching import launch_kernel
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Line, Registers, thread_layout
from rlx_jax.lowering.pallas import Ref, like

_WARPS = 4
# This many Gaussians are loaded together, which hides the latency of all but one of the loads.
_RUN = 4
_TERMS = len(Moments._fields)

_Planes = list[Array]
"""A tile's state: the transmittance, and then what the pass blends."""


def _weigh(footprint: Footprint, x: Array, y: Array, before: Array) -> tuple[Array, Array, Array]:
    """Returns a Gaussian's alpha, its weight, and the transmittance behind it."""
    alpha = footprint.alpha(x, y)
    after = before * (1 - alpha)
    return alpha, footprints.weight(alpha, before, after), after


def _blend(footprint: Footprint, x: Array, y: Array, planes: _Planes) -> _Planes:
    _, weight, after = _weigh(footprint, x, y, planes[0])
    pairs = zip(planes[1:], footprint.values, strict=True)
    return [after, *(total + value * weight for total, value in pairs)]


def _pull_back(
    footprint: Footprint, x: Array, y: Array, planes: _Planes, cotangents: Sequence[Array]
) -> tuple[_Planes, list[Array]]:
    """Returns the state behind a Gaussian, and each warp's sums of its `Moments`."""
    alpha, weight, after = _weigh(footprint, x, y, planes[0])
    own = weight * footprints.worth(footprint, cotangents)
    # The plane starts as the sum of `own` over a pixel's Gaussians. Taking each one's off leaves
    # the sum over those behind it, so this pass too runs near to far.
    behind = planes[1] - own
    pull = footprints.pull(alpha, weight, own, behind)
    terms = Moments.terms(footprint, x, y, pull, weight, cotangents)
    return [after, behind], [term.sum(ACROSS)[:, None] for term in terms]


@dataclasses.dataclass
class _Blender:
    """Implements `stages.Blender`."""

    launch: Launch
    side: int = 16
    entries: int = 2**20

    @property
    def _registers(self) -> Registers:
        return Registers(self.launch, (_WARPS, self.side**2 // _WARPS), thread_layout(4, 32, 2))

    def forward(self, tiling: Tiling, table: Array, bins: Bins, state: Array) -> Array:
        def kernel(tile: Array, *refs: Ref) -> None:
            def blend(place: Array, *known: Any) -> _Planes:
                return compute(self._registers, _blend, *known)

            self._walk(tiling, tile, *refs, blend=blend)

        inputs = [bins.bounds, take(table, bins.ids), self._by_warp(state)]
        (new,) = self._run(tiling, kernel, inputs, [like(inputs[2])], "splats_forward")
        return new.reshape(state.shape)

    def backward(
        self, tiling: Tiling, table: Array, bins: Bins, state: Array, seeds: Array, moments: Array
    ) -> tuple[Array, Array]:
        registers = self._registers

        def kernel(
            tile: Array, seeds_ref: Ref, bounds: Ref, rows: Ref, old: Ref, new: Ref, sums: Ref
        ) -> None:
            cotangents = [registers.load(seeds_ref.at[tile, plane]) for plane in range(CHANNELS)]
            end = bounds[tile + 1]

            def write(place: Array, lines: Sequence[Line]) -> None:
                for field, line in enumerate(lines):
                    registers.store(sums.at[place, field], line)

            def blend(place: Array, *known: Any) -> _Planes:
                planes, lines = compute(registers, _pull_back, *known, cotangents)
                pl.when(place < end)(lambda: write(place, lines))
                return planes

            reached = self._walk(tiling, tile, bounds, rows, old, new, blend=blend)
            # The Gaussians behind an opaque tile have no gradient.
            zeros = [registers.full(0, DOWN)] * _TERMS
            lax.fori_loop(jnp.minimum(reached, end), end, lambda i, _: write(i, zeros), None)

        inputs = [self._by_warp(seeds), bins.bounds, take(table, bins.ids), self._by_warp(state)]
        outputs = [like(inputs[3]), ShapeDtypeStruct((bins.ids.size, _TERMS, _WARPS), jnp.float32)]
        new, sums = self._run(tiling, kernel, inputs, outputs, "splats_backward")
        # No program writes the entries after the last list, whose ids make `add_rows` drop them.
        return new.reshape(state.shape), add_rows(moments, bins.ids, sums.sum(-1))

    def _by_warp(self, planes: Array) -> Array:
        return planes.reshape(*planes.shape[:2], *self._registers.shape)

    def _run(self, tiling: Tiling, kernel: Any, inputs: Any, outputs: Any, name: str) -> Any:
        options = {"name": name, "grid": (tiling.tiles,), "fast_math": True}
        return launch_kernel(self.launch, kernel, inputs, outputs, **options)

    def _walk(
        self, tiling: Tiling, tile: Array, *refs: Ref, blend: Callable[..., _Planes]
    ) -> Array:
        """Goes down a tile's list with `planes = blend(place, footprint, x, y, planes)`.

        It returns the place at which it stopped.
        """
        registers, (bounds, rows, old, new) = self._registers, refs
        start, end = bounds[tile], bounds[tile + 1]
        pixel = registers.index(DOWN) * registers.shape[1] + registers.index(ACROSS)
        x, y = compute(registers, lambda pixel: tiling.centers(tile, pixel, jnp.float32), pixel)

        def load(place: Array) -> Footprint:
            # A place past the end reads the last entry again, and makes it transparent.
            row = jnp.minimum(place, end - 1)
            return Footprint(*(rows[row, field] for field in range(FIELDS))).only(place < end)

        def count_open(transmittance: Array) -> Array:
            is_open = jnp.where(transmittance > LEAST_TRANSMITTANCE, 1.0, 0.0)
            return is_open.sum(ACROSS).sum(DOWN)

        def step(carry: tuple[Array, Array, _Planes]) -> tuple[Array, Array, _Planes]:
            first, _, planes = carry
            places = [first + offset for offset in range(_RUN)]
            for place, footprint in zip(places, list(map(load, places)), strict=True):
                planes = blend(place, footprint, x, y, planes)
            return first + _RUN, count_open(planes[0]), planes

        planes = [registers.load(old.at[tile, plane]) for plane in range(old.shape[1])]
        # Once every pixel of the tile is opaque, the Gaussians behind can add nothing.
        reached, _, planes = lax.while_loop(
            lambda carry: (carry[0] < end) & (carry[1] > 0), step, (start, jnp.float32(1), planes)
        )
        for plane, values in enumerate(planes):
            registers.store(new.at[tile, plane], values)
        return reached


RENDER = stages.with_blender(stages.Render(), _Blender, stages.too_large_for_gpu)
RASTERIZE = stages.with_blender(stages.Rasterize(), _Blender, stages.too_large_for_gpu)
