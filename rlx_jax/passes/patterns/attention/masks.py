"""Reading masks, and finding those that are a band: causal, or a sliding window."""

from collections.abc import Iterator, Sequence
from typing import Any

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
    """The parts of a conjunction."""
    pending, seen = [(t, keeps)], set()
    while pending:
        t, keeps = condition = pending.pop()
        if condition in seen or (t.number is not None and bool(t.number) == keeps):
            continue
        seen.add(condition)
        if t.op == "not":
            pending.append((t.args[0], not keeps))
        elif t.op == ("and" if keeps else "or"):
            pending += [(arg, keeps) for arg in reversed(t.args)]
        elif t.op in ("eq", "ne") and t.args[1].number == 0 and (inner := _as_number(t.args[0])):
            pending.append((inner, keeps == (t.op == "ne")))
        elif inner := _as_number(t):
            pending.append((inner, keeps))
        else:
            yield condition


def _as_number(t: Term) -> Term | None:
    """The boolean term that `t` is a conversion of."""
    while t.op == "convert_element_type":
        t = t.args[0]
        if t.dtype == bool:
            return t
    return None


def band(t: Term, keeps: bool, queries: Digit, keys: Digit, others: Sequence[Digit]) -> Band | None:
    """The band that a constant mask or additive mask is, if it is one and no row of it is empty."""
    known = t.value.known
    if known is None:
        return None
    key = (t.layout, keeps, queries, keys, *others)
    if key not in known.facts:
        known.facts[key] = None
        if table := known.table:
            layout = layouts.compose(t.layout, table.layout)
            plane = layouts.compose([queries, keys], layout)
            is_cheap = len(plane) <= 2 or queries[0] * keys[0] <= tables.LARGEST  # To reshape.
            if is_cheap and layouts.is_constant(layouts.compose(others, layout)):
                known.facts[key] = _band_of(table.view(plane).reshape(queries[0], keys[0]), keeps)
    return known.facts[key]


def lowest(t: Term) -> float:
    """What a constant additive mask adds to the scores that it hides."""
    known: Any = t.value.known
    return float(known.table.values.min())


def _band_of(plane: np.ndarray, keeps: bool) -> Band | None:
    line = tables.diagonals(plane)
    if line is None or (line.dtype != bool and not ((line == 0) | (line <= HIDDEN)).all()):
        return None
    offsets = np.flatnonzero(line == (keeps if line.dtype == bool else 0)) - (len(plane) - 1)
    if not offsets.size or np.ptp(offsets) + 1 != offsets.size:
        return None
    found = int(offsets[0]), int(offsets[-1])
    return found if fills_every_row(found, *plane.shape) else None


def fills_every_row(band: Band, queries: int, keys: int) -> bool:
    return band[0] <= min(band[1], keys - queries) and band[1] >= 0
