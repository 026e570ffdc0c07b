"""Reading masks, and finding those that are a band: causal, or a sliding window."""

from collections.abc import Iterator, Sequence

import numpy as np

from rlx_jax.passes.matching import layouts
from rlx_jax.passes.matching.layouts import Digit
from rlx_jax.passes.matching.terms import Term
from rlx_jax.passes.raising.attention.scores import HIDDEN

Condition = tuple[Term, bool]
"""A boolean term, and the value under which a score counts."""
Band = tuple[int, int]
"""The least and the greatest `key - query` that counts."""


def conditions(t: Term, keeps: bool) -> Iterator[Condition]:
    """The parts of a conjunction."""
    if t.number is not None and bool(t.number) == keeps:
        return
    if t.op == "not":
        yield from conditions(t.args[0], not keeps)
    elif t.op == ("and" if keeps else "or"):
        for arg in t.args:
            yield from conditions(arg, keeps)
    elif t.op in ("eq", "ne") and t.args[1].number == 0 and (inner := _as_number(t.args[0])):
        yield from conditions(inner, keeps == (t.op == "ne"))
    elif inner := _as_number(t):
        yield from conditions(inner, keeps)
    else:
        yield t, keeps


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
        if (array := known.array) is not None:
            layout = layouts.compose(t.layout, layouts.broadcast(array.shape, known.shape))
            if layouts.is_constant(layouts.compose(others, layout)):
                plane = layouts.compose([queries, keys], layout)
                known.facts[key] = _band_of(
                    layouts.view(array, plane, (queries[0], keys[0])), keeps
                )
    return known.facts[key]


def _band_of(plane: np.ndarray, keeps: bool) -> Band | None:
    if plane.dtype != bool and not ((plane == 0) | (plane <= HIDDEN)).all():
        return None
    seen = plane == (keeps if plane.dtype == bool else 0)
    offsets = np.flatnonzero(np.concatenate([seen[::-1, 0], seen[0, 1:]])) - (len(seen) - 1)
    is_toeplitz = np.array_equal(seen[1:, 1:], seen[:-1, :-1])
    if not is_toeplitz or not offsets.size or np.ptp(offsets) + 1 != offsets.size:
        return None
    found = int(offsets[0]), int(offsets[-1])
    return found if fills_every_row(found, *seen.shape) else None


def fills_every_row(band: Band, queries: int, keys: int) -> bool:
    return band[0] <= min(band[1], keys - queries) and band[1] >= 0
