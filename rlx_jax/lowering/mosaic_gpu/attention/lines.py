"""The order in which a program visits the tiles of its line.

The tiles that need no mask come first, so that they can have a loop without one.
"""

from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention import masking
from rlx_jax.lowering.pallas import Index, Ref

T = TypeVar("T")


class Plan(NamedTuple, Generic[T]):
    """Every line's tiles, as arrays that start with `[batch or 1, lines]`, or references to them.

    The kernel does the last of the arithmetic, which saves XLA a launch for each step of it.
    """

    tiles: T
    """How many there are."""
    unmasked: T
    order: T | None = None
    """Each line's list of tiles, modulo its length. With None, they are a range."""
    start: T | None = None
    """The first tile of the range."""
    first_whole: T | None = None


def plan(live: Array, whole: Array, *, has_gaps: bool) -> Plan[Array]:
    """Returns the plan for lines that lie along the last axis of those flags."""
    live, whole = jnp.broadcast_arrays(live, whole)
    whole &= live
    unmasked = whole.sum(-1, dtype=jnp.int32)
    if has_gaps:
        size = live.shape[-1]
        rank = jnp.where(whole, 0, jnp.where(live, 1, 2)).astype(jnp.int32)
        order = lax.sort(rank * size + jnp.arange(size, dtype=jnp.int32), is_stable=False)
        return Plan(live.sum(-1, dtype=jnp.int32), unmasked, order)
    # The whole tiles are a run within the live ones, unless segments are out of order.
    (start, stop, _), run = (masking.schedule(flags, skip_gaps=False) for flags in (live, whole))
    unmasked = jnp.where(run.stop - run.start == unmasked, unmasked, 0)
    return Plan(stop - start, unmasked, None, start, jnp.maximum(run.start, start))


class Visits:
    """One line's tiles, inside a kernel. Of the `count`, the first `unmasked` need no mask."""

    def __init__(self, plan: Plan[Ref], batch: Index, line: Index) -> None:
        # The plan has a batch of 1 if every sequence has the same tiles, and likewise for lines.
        pairs = zip((batch, line), plan.tiles.shape, strict=True)
        self._at, self._order = [place if size > 1 else 0 for place, size in pairs], plan.order
        self.count, self.unmasked = plan.tiles[*self._at], plan.unmasked[*self._at]
        if plan.start is not None and plan.first_whole is not None:
            self._stop, self._first = (
                plan.start[*self._at] + self.count,
                plan.first_whole[*self._at],
            )

    def tile(self, index: Index) -> Array:
        """Returns the number along the line of the tile that is visited at `index`."""
        if self._order is not None:
            return lax.rem(self._order[*self._at, index], self._order.shape[-1])
        # A range is gone round from its first whole tile.
        place = self._first + index
        return jnp.where(place < self._stop, place, place - self.count)
