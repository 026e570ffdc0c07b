"""Which keys a query sees, and which tiles therefore have any work in them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention.operands import SCORES, Operands, Options, arrange
from rlx_jax.lowering.common.numerics import accumulator, pad_last

T = TypeVar("T")

_FAR = 2**31 - 1  # The largest int32, which is past every key.
_VANISHING = 104  # A score this far below the top has a weight of 0 in float32.


def key_range(tile: Operands, options: Options, rows: Array) -> tuple[Array | None, Array | None]:
    """Returns the first key that positions allow each query, and one past the last.

    Either is None if there is no such limit.
    """
    position = rows if tile.offset is None else rows + tile.offset
    first = None if options.before is None else position - options.before
    stops = [
        None if options.after is None else position + (options.after + 1),
        tile.key_lengths,
        # A query in the padding stops at key 0, and so sees nothing.
        None if tile.query_lengths is None else jnp.where(rows < tile.query_lengths, _FAR, 0),
    ]
    stops = [stop for stop in stops if stop is not None]
    return first, functools.reduce(jnp.minimum, stops) if stops else None


def visible(tile: Operands, options: Options, rows: Array, columns: Array) -> Array | None:
    """Returns which scores count, or None if all do. The arguments broadcast against the scores."""
    first, stop = key_range(tile, options, rows)
    terms = [
        None if first is None else columns >= first,
        None if stop is None else columns < stop,
        None if tile.key_segments is None else tile.query_segments == tile.key_segments,
        tile.mask,
    ]
    terms = [term for term in terms if term is not None]
    return functools.reduce(operator.and_, terms) if terms else None


def add_lengths(tile: Operands, sizes: dict[str, int], height: int, width: int) -> Operands:
    """Gives lengths to a tile that may pass the end of the queries or keys."""
    for name, dim, block in (("query_lengths", "t", height), ("key_lengths", "s", width)):
        if getattr(tile, name) is None and sizes[dim] % block:
            tile = tile._replace(**{name: sizes[dim]})
    return tile


def sight(
    tile: Operands, options: Options, ends: Operands, rows: Array, columns: Array
) -> tuple[Array | None, Array | None]:
    """Returns `Scoring`'s `visible` and `inside`, for a tile that may pass the end of the call.

    `ends` has the call's sizes as lengths, along the axes on which that can happen.
    """
    if options.plain:
        return visible(tile, options, rows, columns), visible(ends, Options(1.0), rows, columns)
    names = ("query_lengths", "key_lengths")
    lengths = {name: getattr(ends, name) for name in names if getattr(tile, name) is None}
    return visible(tile._replace(**lengths), options, rows, columns), None


def ends(sizes: dict[str, int], height: int, width: int) -> Operands:
    """Returns the `ends` for `sight`, given the size of a tile."""
    return add_lengths(Operands(None, None, None), sizes, height, width)


def may_see_nothing(call: Operands, options: Options) -> bool:
    """Returns whether a query that is not padding could be left with no key."""
    if options.plain:  # Masked keys still count.
        return False
    if any(a is not None for a in (call.bias, call.mask, call.key_lengths, call.key_segments)):
        return True
    before, after, sizes = options.before, options.after, call.sizes
    if before is None and after is None:
        return False
    if call.offset is not None or (after is not None and after < 0):
        return True
    spare = sizes["s"] - sizes["t"]
    if before is None:
        return False
    # The last query's window may start after the last key, or the window may be empty.
    return not isinstance(spare, int) or spare + before < 0 or before + (after or 0) < 0


def bias_grid(call: Operands, counts: dict[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """Splits counts of tiles into the dimensions that the bias has, and those that share it."""
    own = {dim for dim, size in zip(SCORES, call.bias.shape, strict=True) if size > 1}
    kept = {dim: counts[dim] for dim in SCORES if dim in own}
    return kept, {dim: counts[dim] for dim in SCORES if dim not in own}


def _per_block(reduce: Callable[[Array, int], Array], array: Array, axis: int, size: int) -> Array:
    """Reduces each run of `size` elements along an axis. An axis of size 1 stays as it is."""
    axis %= array.ndim
    if array.shape[axis] == 1:
        return array
    # Repeating the last element changes no minimum, maximum or `any`.
    padding = [(0, -length % size * (a == axis)) for a, length in enumerate(array.shape)]
    array = jnp.pad(array, padding, mode="edge") if any(padding[axis]) else array
    return reduce(array.reshape(*array.shape[:axis], -1, size, *array.shape[axis + 1 :]), axis + 1)


def _key_ranges(call: Operands, options: Options) -> tuple[Array | None, Array | None]:
    """Returns the `key_range` of every query, as `[batch or 1, queries or 1]` arrays."""
    names = ("query_lengths", "key_lengths", "offset")
    scalars = {name: a[:, None] for name in names if (a := getattr(call, name)) is not None}
    rows = jnp.arange(call.sizes["t"], dtype=jnp.int32)[None]
    return key_range(call._replace(**scalars), options, rows)


def sees_nothing(call: Operands, options: Options) -> Array:
    """Returns which queries have no visible key. It broadcasts against `ROWS`."""
    # The barrier keeps XLA from slowly folding a constant mask.
    shielded = call._replace(mask=lax.optimization_barrier(call.mask)).over_scores()
    rows, columns = (arrange(jnp.arange(call.sizes[d], dtype=jnp.int32), d, SCORES) for d in "ts")
    seen = visible(shielded, options, rows, columns)
    return jnp.zeros((1,) * 4, bool) if seen is None else ~seen.any(-1)


def dense_rows(call: Operands, options: Options, suspect: Array | None = None) -> Array | None:
    """Returns which queries must visit even their masked keys, as `[batch, queries or 1]` flags.

    That matters only where those keys count at their filled score. Leaving them out is still exact
    if the operands are finite, and a visible score is so far above the fill that their weight is 0.
    A bound on all the scores shows that beforehand, so no program has to ask the host anything.

    `suspect` has the dimensions `ROWS`, and flags further queries.
    """
    if not (options.plain and call.is_masked(options)):
        return None
    wide, fill = accumulator(call.query), options.plain.fill
    # One reduction over all three takes fewer launches than one for each.
    longest = max(call.sizes[dim] for dim in "ts")
    by_position = (pad_last(abs(a).reshape(*a.shape[:2], -1).max(2), longest) for a in call[:3])
    largest = functools.reduce(jnp.maximum, by_position).max(1).astype(wide)
    bound = largest * largest * (abs(options.scale) * call.sizes["h"])
    is_finite = jnp.isfinite(bound)
    bound = jnp.minimum(bound, options.softcap or jnp.inf)
    if call.bias is not None:
        # With an infinite fill, only a bias that could cancel it matters.
        bias = jnp.maximum(call.bias, 0) if fill == -math.inf else abs(call.bias)
        bound += bias.reshape(len(bias), -1).max(1).astype(wide)
    dense = ~(is_finite & (2 * bound + _VANISHING < -fill))[:, None]
    if call.mask is not None and fill > -math.inf:
        dense |= sees_nothing(call, options).any((1, 2))
    return dense if suspect is None else dense | suspect.any((1, 2))


def whole_tiles(call: Operands, options: Options, height: int, width: int) -> Array:
    """Returns flags like those of `live_tiles`, for the tiles in which nothing has to be masked."""
    queries, keys = call.sizes["t"], call.sizes["s"]
    first, stop = _key_ranges(call, options)
    starts = jnp.arange(0, keys, width, dtype=jnp.int32)
    whole = jnp.broadcast_to(starts + width <= keys, (1, -(-queries // height), starts.size))
    if first is not None:
        whole &= _per_block(jnp.max, first, 1, height)[..., None] <= starts
    if stop is not None:
        whole &= _per_block(jnp.min, stop, 1, height)[..., None] >= starts + width
    if call.key_segments is not None:
        low, high = (_per_block(f, call.query_segments, 1, height) for f in (jnp.min, jnp.max))
        whole &= high[..., None] <= _per_block(jnp.min, call.key_segments, 1, width)[:, None]
        whole &= low[..., None] >= _per_block(jnp.max, call.key_segments, 1, width)[:, None]
    if call.mask is not None:
        seen = lax.optimization_barrier(call.mask).all((1, 2))
        whole &= _per_block(jnp.all, _per_block(jnp.all, seen, 2, width), 1, height)
    return whole


def live_tiles(
    call: Operands, options: Options, height: int, width: int, *, dense: Array | None = None
) -> Array:
    """Returns `[batch or 1, query blocks, key blocks]` flags for the tiles that must be visited.

    A flag is false only if no head can have a visible score in that tile, and none of its queries
    is among the `dense_rows`.
    """
    queries, keys = call.sizes["t"], call.sizes["s"]
    first, stop = _key_ranges(call, options)
    starts = jnp.arange(0, keys, width, dtype=jnp.int32)

    live = jnp.ones((1, -(-queries // height), starts.size), bool)
    if first is not None:
        live &= _per_block(jnp.min, first, 1, height)[..., None] < starts + width
    if stop is not None:
        live &= _per_block(jnp.max, stop, 1, height)[..., None] > starts
    if call.key_segments is not None:
        # Two blocks can share a segment only if their ranges of ids overlap.
        low, high = (_per_block(f, call.query_segments, 1, height) for f in (jnp.min, jnp.max))
        live &= low[..., None] <= _per_block(jnp.max, call.key_segments, 1, width)[:, None]
        live &= high[..., None] >= _per_block(jnp.min, call.key_segments, 1, width)[:, None]
    if call.mask is not None:
        # XLA would reduce a constant mask as it compiles, which takes seconds.
        seen = lax.optimization_barrier(call.mask).any((1, 2))
        live &= _per_block(jnp.any, _per_block(jnp.any, seen, 2, width), 1, height)
    return live if dense is None else live | _per_block(jnp.any, dense, 1, height)[..., None]


class Schedule(NamedTuple, Generic[T]):
    """The tiles to visit in each line: `order[start:stop]`, or else `range(start, stop)`.

    The fields are arrays, or a kernel's references to them.
    """

    start: T
    stop: T
    order: T | None = None


def schedule(live: Array, *, skip_gaps: bool) -> Schedule[Array]:
    """Lists the live tiles along the last axis.

    Positions and packed segments leave no gap between the first and the last, and need no list.
    """
    index = jnp.arange(live.shape[-1], dtype=jnp.int32)
    if skip_gaps:
        count = live.sum(-1, dtype=jnp.int32)
        # Adding the size sorts the dead tiles after the live ones, and `%` takes it off again.
        order = lax.sort(jnp.where(live, index, index + index.size), is_stable=False) % index.size
        return Schedule(jnp.zeros_like(count), count, order)
    stop = jnp.where(live, index + 1, 0).max(-1)
    return Schedule(jnp.minimum(jnp.where(live, index, index.size).min(-1), stop), stop)
