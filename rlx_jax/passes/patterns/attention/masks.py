"""Reads masks, and finds those that are a band: causal, or a sliding window.

In a band, whether a score counts depends only on `key - query`. For 4 queries and 4 keys, a causal
mask is the band `(-3, 0)`, and one that sees a single earlier key is `(-1, 0)`. The kernel takes a
band as an option and skips the tiles outside it, where any other mask has to be read.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from rlx_jax.passes.matcher import layouts, tables
from rlx_jax.passes.matcher.layouts import Digit
from rlx_jax.passes.matcher.terms import Term
from rlx_jax.passes.patterns.attention.scores import HIDDEN

Condition = tuple[Term, bool]
"""A boolean term, and the value under which a score counts."""
Band = tuple[int, int]
"""The least and the greatest `key - query` that counts."""


def conditions(t: Term, keeps: bool) -> Iterator[Condition]:
    """Yields the parts of a conjunction, so that `causal & padding` can still give a band.

    It looks through `not`, `!= 0`, `== 0` and casts of booleans. Flax's masks are floats, for one.
    """
    pending, seen = [(t, keeps)], set()
    while pending:
        t, keeps = condition = pending.pop()
        # A part that is known to keep every score says nothing.
        if condition in seen or (t.number is not None and bool(t.number) == keeps):
            continue
        seen.add(condition)
        if t.op == "not":
            pending.append((t.args[0], not keeps))
        # By De Morgan's law, an `or` that hides scores is a conjunction too.
        elif t.op == ("and" if keeps else "or"):
            pending += [(arg, keeps) for arg in reversed(t.args)]
        elif t.op in ("eq", "ne") and t.args[1].number == 0 and (inner := _as_number(t.args[0])):
            pending.append((inner, keeps == (t.op == "ne")))
        elif inner := _as_number(t):
            pending.append((inner, keeps))
        else:
            yield condition


def _as_number(t: Term) -> Term | None:
    """Returns the boolean term that `t` is a conversion of, if there is one."""
    while t.op == "convert_element_type":
        t = t.args[0]
        if t.dtype == bool:
            return t
    return None


def band(t: Term, keeps: bool, queries: Digit, keys: Digit, others: Sequence[Digit]) -> Band | None:
    """Returns the band that a constant mask is, if it is one that leaves every query a key.

    The mask is boolean or additive. It must be the same along `others`: the batch and the heads.
    """
    known = t.value.known
    if known is None:
        return None
    # Every layer of a model asks about the same mask, so the answer is kept with the constant.
    key = (t.layout, keeps, queries, keys, *others)
    if key not in known.facts:
        known.facts[key] = None
        if table := known.table:
            layout = layouts.compose(t.layout, table.layout)
            plane = layouts.compose([queries, keys], layout)
            is_cheap = (
                len(plane) <= 2 or queries[0] * keys[0] <= tables.LARGEST
            )  # Else it is copied.
            if is_cheap and layouts.is_constant(layouts.compose(others, layout)):
                known.facts[key] = _band_of(table.view(plane).reshape(queries[0], keys[0]), keeps)
    return known.facts[key]


def lowest(t: Term) -> float:
    """Returns what a constant additive mask adds to the scores that it hides."""
    table = t.value.known and t.value.known.table
    assert table, "`band` has read this mask"
    return float(table.values.min())


def _band_of(plane: np.ndarray, keeps: bool) -> Band | None:
    """Returns the band of a `[queries, keys]` mask, if its visible diagonals are adjacent."""
    line = tables.diagonals(plane)
    # An additive mask may hold only 0 and values that hide a score. Anything else is a true bias.
    if line is None or (line.dtype != bool and not ((line == 0) | (line <= HIDDEN)).all()):
        return None
    offsets = np.flatnonzero(line == (keeps if line.dtype == bool else 0)) - (len(plane) - 1)
    if not offsets.size or np.ptp(offsets) + 1 != offsets.size:
        return None
    found = int(offsets[0]), int(offsets[-1])
    return found if fills_every_row(found, *plane.shape) else None


def fills_every_row(band: Band, queries: int, keys: int) -> bool:
    """Returns whether a band leaves each query a key. The first and the last query decide that."""
    return band[0] <= min(band[1], keys - queries) and band[1] >= 0
