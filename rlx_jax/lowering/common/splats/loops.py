"""Blending one pass in portable jnp.

Tiles go in groups, and a group takes a few Gaussians from each of its lists at a step. Tiles with
lists of similar length share a group, which ends with its longest list or when every pixel stops.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.splats import footprints
from rlx_jax.lowering.common.splats.binning import Bins, Tiling, add_rows, take
from rlx_jax.lowering.common.splats.footprints import CHANNELS, LEAST_TRANSMITTANCE, Footprint

Carry = TypeVar("Carry")

_RUN = 8  # Gaussians that a tile takes at a step. The loop over them is unrolled.
_GROUPS = 32  # With fewer, the lists in a group differ more. With more, steps are too small.
_LEAST_GROUP = 32
_EXACT = lax.Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class _Step:
    """One step's inputs. The footprint, `x` and `y` broadcast to `[tiles, Gaussians, pixels]`."""

    tiles: Array
    ids: Array
    footprint: Footprint
    x: Array
    y: Array

    def weights(self, through: Array) -> tuple[Array, list[Array], Array]:
        """Returns the alphas, each Gaussian's weights, and the transmittance behind them all."""
        alphas, weights = self.footprint.alpha(self.x, self.y), []
        for alpha in jnp.split(alphas, _RUN, 1):
            before, through = through, through * (1 - alpha)
            weights.append(footprints.weight(alpha, before, through))
        return alphas, weights, through


class Loops:
    """Implements `stages.Blender` in jnp."""

    side = 8  # Small tiles waste less work on small Gaussians.
    entries = 2**19

    def forward(self, tiling: Tiling, table: Array, bins: Bins, state: Array) -> Array:
        def blend(
            step: _Step, through: Array, sums: Array, other: None
        ) -> tuple[Array, Array, None]:
            _, weights, through = step.weights(through)
            values = jnp.concatenate(jnp.broadcast_arrays(*step.footprint.values), -1)
            for index, weight in enumerate(weights):
                sums += values[:, index, :, None] * weight
            return through, sums, None

        return _walk(tiling, table, bins, blend, state, None)[0]

    def backward(
        self, tiling: Tiling, table: Array, bins: Bins, state: Array, seeds: Array, moments: Array
    ) -> tuple[Array, Array]:
        def blend(
            step: _Step, through: Array, behind: Array, moments: Array
        ) -> tuple[Array, Array, Array]:
            alphas, weights, through = step.weights(through)
            weights, cotangents = jnp.concatenate(weights, 1), take(seeds, step.tiles)
            own = weights * footprints.worth(step.footprint, jnp.split(cotangents, CHANNELS, 1))
            # `behind` starts as the worth of the whole pixel, and each Gaussian takes out its own.
            _, *rest = itertools.accumulate(jnp.split(own, _RUN, 1), operator.sub, initial=behind)
            pull = footprints.pull(alphas, weights, own, jnp.concatenate(rest, 1))
            colors = jnp.einsum("tgp,tcp->tgc", weights, cotangents[:, :-1], precision=_EXACT)
            sums = jnp.concatenate([*_shape_moments(tiling, step, pull), colors], -1)
            return through, rest[-1], add_rows(moments, step.ids, sums)

        return _walk(tiling, table, bins, blend, state, moments)


def _walk(
    tiling: Tiling,
    table: Array,
    bins: Bins,
    blend: Callable[[_Step, Array, Array, Carry], tuple[Array, Array, Carry]],
    state: Array,
    other: Carry,
) -> tuple[Array, Carry]:
    """Repeats `through, rest, other = blend(step, through, rest, other)`.

    `through` is the first plane of the group's state, and `rest` the others.
    """
    size = min(max(tiling.tiles // _GROUPS, _LEAST_GROUP), tiling.tiles)
    lengths = jnp.diff(bins.bounds)
    # The longest lists go first, so that the empty tiles come last and need no groups.
    queue = lax.sort_key_val(-lengths, lax.iota(jnp.int32, tiling.tiles))[1]
    # A tile past the end has an empty list, and what is written to it is dropped.
    queue = jnp.pad(queue, (0, -tiling.tiles % size), constant_values=tiling.tiles)

    def one_group(index: Array, carry: tuple[Array, Carry]) -> tuple[Array, Carry]:
        state, other = carry
        tiles = lax.dynamic_slice_in_dim(queue, index * size, size)
        starts, ends = take(bins.bounds, tiles)[:, None], take(bins.bounds, tiles + 1)[:, None]
        x, y = tiling.centers(tiles[:, None, None], lax.iota(jnp.int32, tiling.pixels), table.dtype)

        def goes_on(carry: Any) -> Array:
            return ((carry[0] < ends) & (carry[1].max(-1) > LEAST_TRANSMITTANCE)).any()

        def one_step(carry: Any) -> Any:
            # The carry is each tile's place in its list, and then `through`, `rest` and `other`.
            places = carry[0] + lax.iota(jnp.int32, _RUN)
            ids = take(bins.ids, places)
            footprint = Footprint.of(take(table, ids)[:, :, None]).only((places < ends)[:, :, None])
            return carry[0] + _RUN, *blend(_Step(tiles, ids, footprint, x, y), *carry[1:])

        planes = jnp.split(take(state, tiles), [1], 1)
        _, *planes, other = lax.while_loop(goes_on, one_step, (starts, *planes, other))
        planes = jnp.concatenate(planes, 1)
        return state.at[tiles].set(planes, mode="drop", wrap_negative_indices=False), other

    groups = lax.div((lengths > 0).sum(dtype=jnp.int32) + (size - 1), jnp.int32(size))
    return lax.fori_loop(jnp.int32(0), groups, one_group, (state, other))


def _shape_moments(tiling: Tiling, step: _Step, pull: Array) -> list[Array]:
    """Returns the first six of `Moments`, from one matmul with the powers of a pixel's place."""
    # Places count from the middle of the tile, so their powers are small and alike in all tiles.
    middle = tiling.side / 2
    x, y = tiling.centers(jnp.int32(0), lax.iota(jnp.int32, tiling.pixels), pull.dtype)
    x, y = x - middle, y - middle
    powers = jnp.stack([jnp.ones_like(x), x, y, x * x, x * y, y * y], -1)
    s, sx, sy, sxx, sxy, syy = jnp.split(jnp.matmul(pull, powers, precision=_EXACT), 6, -1)

    # `u` and `v` are linear in the place, so their moments follow from their values at the middle.
    f = step.footprint
    dx, dy = step.x[..., :1] + (middle - 0.5) - f.x, step.y[..., :1] + (middle - 0.5) - f.y
    u, v = f.whiten(dx, dy)
    su, sv = u * s + f.p * sx + f.q * sy, v * s + f.r * sy
    su_x, su_y = u * sx + f.p * sxx + f.q * sxy, u * sy + f.p * sxy + f.q * syy
    return [s, su, sv, su * dx + su_x, su * dy + su_y, sv * dy + v * sy + f.r * syy]
