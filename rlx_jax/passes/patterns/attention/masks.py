"""Reads masks, and finds those that are a band: causal, or a sliding window.

In a band, whether a score counts depends only on `key - query`. For 4 queries and 4 keys, a causal
mask is the band `(-3, 0)`, and one that sees a single earlier key is `(-1, 0)`. The kernel takes a
band as an option and skips the tiles outside it, where any other mask has to be read.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from rlx_jax.passes.matcher import layouts, tables
from rlx_jax.passes.matcher.layouts import Digit
from rlx_jax.passes.matcher.terms import Term
from rlx_jax.passes.patterns.attention.conditions import Condition, as_switch, conditions
from rlx_jax.passes.patterns.attention.scores import HIDDEN, Bias

Band = tuple[int, int]
"""The least and the greatest `key - query` that counts."""


@dataclasses.dataclass(frozen=True)
class Plane:
    """The digits of a frame of scores that a band is read along."""

    queries: Digit
    keys: Digit
    others: Sequence[Digit]
    """The batch and the heads, along which a band must not change."""


@dataclasses.dataclass(frozen=True)
class Split:
    """A mask, as a band and the conditions beside it."""

    band: Band | None
    rest: list[Condition]


def split(parts: Iterable[Condition], plane: Plane, within: Band | None = None) -> Split:
    """Takes the bands out of a conjunction, for as long as they leave every query a key."""
    rest = []
    for part in parts:
        found = _band(part, plane)
        # A score must lie in every band, so they intersect.
        if found and within:
            found = max(found[0], within[0]), min(found[1], within[1])
        if found and fills_every_row(found, plane.queries[0], plane.keys[0]):
            within = found
        else:
            rest.append(part)
    return Split(within, rest)


@dataclasses.dataclass(frozen=True)
class Added:
    """An additive mask: a bias that is 0 for the scores that count, and `fill` for the others."""

    split: Split
    fill: float
    others: list[Bias]
    """The biases beside it."""


def find_added(biases: Sequence[Bias], plane: Plane) -> Added | None:
    """Returns the additive mask among some biases, preferring one with a band.

    Only one can become the kernel's mask, since a score that two hide gets both their fills.
    """
    found = []
    for index, bias in enumerate(biases):
        for (t, weight), others in _addends(bias):
            if hiding := _as_hiding(t, weight):
                others = [*biases[:index], *others, *biases[index + 1 :]]
                found.append(Added(split(hiding[0], plane), hiding[1], others))
    return min(found, key=lambda added: added.split.band is None, default=None)


def _addends(bias: Bias, depth: int = 2) -> Iterable[tuple[Bias, list[Bias]]]:
    """Yields the bias, and each term of it if it is a sum, together with the other terms."""
    yield bias, []
    t, weight = bias
    # Looking through a rounding or a `stop_gradient` would drop it.
    for one, other in t.either_way("add") if depth and t.inner == t else ():
        for found, others in _addends((one, weight), depth - 1):
            yield found, [*others, (other, weight)]


def _as_hiding(t: Term, weight: float) -> tuple[list[Condition], float] | None:
    """Returns the conditions and the fill of a bias that only hides scores."""
    if found := as_switch(t):
        for keeps, kept, hidden in ((True, found.on, found.off), (False, found.off, found.on)):
            if kept == 0 and hidden * weight <= HIDDEN:
                return list(conditions(found.term, keeps)), hidden * weight
    elif table := t.value.known and t.value.known.table:  # It is stored with its fill in place.
        fills = table.values[table.values != 0].astype(np.float64) * weight
        if fills.size and fills[0] <= HIDDEN and (fills == fills[0]).all():
            return [Condition(t, False)], float(fills[0])
    return None


def _band(condition: Condition, plane: Plane) -> Band | None:
    """Returns the band that a condition on a constant is, if it is one."""
    t, queries, keys, others = condition.term, plane.queries, plane.keys, plane.others
    known = t.value.known
    if known is None:
        return None
    # Every layer of a model asks about the same mask, so the answer is kept with the constant.
    key = (t.layout, condition.test, queries, keys, *others)
    if key not in known.facts:
        known.facts[key] = None
        if table := known.table:
            layout = layouts.compose(t.layout, table.layout)
            digits = layouts.compose([queries, keys], layout)
            is_view = len(digits) <= 2  # Else the matrix is a copy.
            is_cheap = is_view or queries[0] * keys[0] <= tables.LARGEST
            if is_cheap and layouts.is_constant(layouts.compose(others, layout)):
                matrix = table.view(digits).reshape(queries[0], keys[0])
                known.facts[key] = _band_of(matrix, condition)
    return known.facts[key]


def _band_of(matrix: np.ndarray, condition: Condition) -> Band | None:
    """Returns the band of a `[queries, keys]` mask, if its visible diagonals are adjacent."""
    if (line := tables.diagonals(matrix)) is None:
        return None
    outcomes = line > 0 if condition.is_signed else line != 0
    offsets = np.flatnonzero(outcomes == condition.keeps) - (len(matrix) - 1)
    if not offsets.size or np.ptp(offsets) + 1 != offsets.size:
        return None
    return int(offsets[0]), int(offsets[-1])


def fills_every_row(band: Band, queries: int, keys: int) -> bool:
    """Returns whether a band leaves each query a key. The first and the last query decide that."""
    return band[0] <= min(band[1], keys - queries) and band[1] >= 0
