"""Attention as XLA runs it best on a GPU: a few large tiles, and no loop that the host must steer.

XLA reads a dynamic trip count back from the device at every turn, and launches several kernels for
each tile. So here a tile has many queries and all of their keys. Only what the call's static
options hide is skipped: the queries are cut into bands, and each gets the keys in its window.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention import passes
from rlx_jax.lowering.common.attention.loops import Loops
from rlx_jax.lowering.common.attention.operands import DIMS, OUTPUT, ROWS, Operands, Options
from rlx_jax.lowering.common.attention.tile import Saved
from rlx_jax.lowering.common.numerics import even_piece

FEW_SCORES = 2**24
"""A call with no more scores than this is one tile, which is the plain formula."""
_MOST_SCORES = 2**26  # A tile has at most about this many, or 256 MiB in float32.
_BANDS = 4


@dataclasses.dataclass(frozen=True)
class _Band:
    """Some queries and the keys that they can see, as a call of their own."""

    spans: dict[str, slice]
    """The band's part of the queries t and of the keys s."""

    def cut(self, array: Array, dims: str) -> Array:
        """Returns the band's part of an array. An axis of size 1 is broadcast, and stays whole."""
        pairs = zip(dims, array.shape, strict=True)
        return array[tuple(self.spans.get(d if n != 1 else "", slice(None)) for d, n in pairs)]

    def spread(self, part: Array, like: Array, dims: str) -> Array:
        """Undoes `cut`, with zeros outside the band."""
        starts = [self.spans[d].start if d in self.spans else 0 for d in dims]
        sizes = zip(starts, part.shape, like.shape, strict=True)
        return jnp.pad(part, [(0, 0) if n == m else (s, m - n - s) for s, n, m in sizes])

    def loops(self, call: Operands, options: Options, reversible: bool = False) -> Loops:
        pairs = zip(call, DIMS, strict=True)
        own = Operands(*(None if array is None else self.cut(array, d) for array, d in pairs))
        first = {dim: span.start for dim, span in self.spans.items()}
        for name, dim in (("query_lengths", "t"), ("key_lengths", "s")):
            if (lengths := getattr(own, name)) is not None:
                own = own._replace(**{name: lengths - first[dim]})
        lead = first["t"] - first["s"]
        before = None if options.before is None else options.before - lead
        after = None if options.after is None else options.after + lead
        options = dataclasses.replace(options, before=before, after=after)
        queries, scores = own.sizes["t"], _scores(own)
        # A call that is one band is still cut up, since that is what saves its memory.
        most = min(_MOST_SCORES, _scores(call) // _BANDS)
        height = even_piece(queries, max(queries * most // scores, 1))
        return Loops(own, options, {"t": height}, reversible, transposes=False)


def _scores(call: Operands) -> Any:
    return math.prod(call.sizes[dim] for dim in "bkgts")


def is_one_tile(call: Operands) -> bool:
    """Returns whether the scores are few, or symbolic and so cannot be cut."""
    return not isinstance(_scores(call), int) or _scores(call) <= FEW_SCORES


def _bands(call: Operands, options: Options) -> Iterator[_Band]:
    queries, keys = call.sizes["t"], call.sizes["s"]
    has_window = options.before is not None or options.after is not None
    # With a traced offset the window is not static, and plain code's masked keys still count.
    can_skip = has_window and call.offset is None and not options.plain
    height = even_piece(queries, -(-queries // _BANDS)) if can_skip else queries
    for start in range(0, queries, height):
        stop, first, last = min(start + height, queries), 0, keys
        if can_skip and options.before is not None:
            # Tensor cores want sizes that are multiples of 8.
            first = min(max(start - options.before, 0), keys - 1) // 8 * 8
        if can_skip and options.after is not None:
            last = min(-(-max(stop + options.after, first + 1) // 8) * 8, keys)
        yield _Band({"t": slice(start, stop), "s": slice(first, last)})


def attend(call: Operands, options: Options, reversible: bool) -> passes.Attended:
    if is_one_tile(call):
        attended = Loops(call, options, {}, reversible).attend()
        return passes.average_empty_rows(call, options, attended) if options.plain else attended
    parts = [band.loops(call, options, reversible).attend() for band in _bands(call, options)]
    places = zip(zip(*parts, strict=True), (OUTPUT, ROWS, ROWS), strict=True)
    output, top, total = (jnp.concatenate(arrays, dims.index("t")) for arrays, dims in places)
    # A band has averaged only its own values for a query with no key.
    return passes.average_empty_rows(call, options, (output, top, total))


def differentiate(
    call: Operands, options: Options, saved: Saved, cotangent: Array
) -> passes.Gradients:
    if is_one_tile(call):  # XLA finds that the forward has the same scores, and keeps those.
        return Loops(call, options, {}).differentiate(saved, cotangent)
    dqueries, sums = [], [None] * 3
    for band in _bands(call, options):
        # The barrier keeps XLA from sharing the forward's scores, and from starting a band before
        # the last has ended. Either would hold all the scores at once.
        query, cotangent, sums = lax.optimization_barrier((call.query, cotangent, sums))
        own = Saved(*(band.cut(array, ROWS) for array in saved))
        loops = band.loops(call._replace(query=query), options)
        dquery, *parts = loops.differentiate(own, band.cut(cotangent, OUTPUT))
        dqueries.append(dquery)
        for i, (part, like, dims) in enumerate(zip(parts, call[1:], DIMS[1:], strict=False)):
            if part is not None:
                more, total = band.spread(part, like, dims), sums[i]
                sums[i] = more if total is None else total + more
    return jnp.concatenate(dqueries, 1), *sums  # pyright: ignore[reportReturnType]
