"""Attention as XLA loops over tiles.

A line is the tiles that hold the same queries. The outer loop goes over lines, and the inner one
goes along a line's keys. `operands.DIMS` explains the letters that name dimensions.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.operands import (
    DIMS,
    OUTPUT,
    ROWS,
    SCORES,
    Operands,
    Options,
    arrange,
    finite_padding,
    zero_padding,
)
from rlx_jax.lowering.common.attention.tile import Saved, Softmax, Tile
from rlx_jax.lowering.common.numerics import accumulator, even_piece

Carry = TypeVar("Carry")

Tiling = dict[str, int]
"""Maps any of b, k, t and s to a tile's size. The sizes for b and k must divide their
dimensions."""
Place = dict[str, Array]
"""Maps each dimension that is cut to a tile's number along it."""

FEW_QUERIES = 16
"""A call with no more queries than this counts as decoding: reading the keys is most of its
work."""
_TRANSPOSED = "bksgt"


def portable_tiling(call: Operands) -> Tiling:
    """Returns a tiling that leaves the batch and the heads whole, so XLA can partition them."""
    # A symbolic length cannot be cut, and a few queries have few scores. Both get one tile.
    queries, keys = call.sizes["t"], call.sizes["s"]
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries <= FEW_QUERIES:
        return {}
    side = 512 if min(queries, keys) > 2048 else 256
    # A tile holds about side² scores of each head, so one with fewer queries has more keys.
    height = even_piece(queries, side)
    return {"t": height, "s": even_piece(keys, side * side // height)}


def _each(f: Callable[..., Array], call: Operands, *others: Operands) -> Operands:
    """Applies `f` field by field, and keeps None for each operand that `call` lacks."""
    rows = zip(call, *others, strict=True)
    return Operands(*(None if row[0] is None else f(*row) for row in rows))


@dataclasses.dataclass(frozen=True)
class Loops:
    """Visits each line of tiles, and the live tiles in it.

    A last tile is moved back to fit, and what it shares with the one before is masked.
    """

    call: Operands
    options: Options
    tiling: Tiling
    reversible: bool = False
    """If true, trip counts are static, as reverse-mode differentiation needs."""
    make_tile: type[Tile] = Tile
    transposes: bool = True
    """Whether the backward may lay the scores out with the keys first, which suits XLA:CPU."""

    @functools.cached_property
    def _counts(self) -> dict[str, int]:
        """The number of tiles along each dimension that has more than one."""
        counts = {dim: -(-self.call.sizes[dim] // size) for dim, size in self.tiling.items()}
        return {dim: count for dim, count in counts.items() if count > 1}

    def _size(self, dim: str) -> int:
        return self.tiling[dim] if dim in self._counts else self.call.sizes[dim]

    def _start(self, place: Place, dim: str) -> Array:
        if dim not in place:
            return jnp.int32(0)
        return jnp.minimum(place[dim] * self.tiling[dim], self.call.sizes[dim] - self.tiling[dim])

    def _window(self, array: Array, dims: str, place: Place) -> tuple[list[Array], list[int]]:
        """Returns the starts and the sizes of a tile's part of `array`."""
        # An axis of size 1 is broadcast, so every tile takes it whole.
        cut = {d: place[d] for d, n in zip(dims, array.shape, strict=True) if d in place and n > 1}
        sizes = [self._size(d) if d in cut else n for d, n in zip(dims, array.shape, strict=True)]
        return [self._start(cut, dim) for dim in dims], sizes

    def _cut(self, array: Array, dims: str, place: Place) -> Array:
        starts, sizes = self._window(array, dims, place)
        if tuple(sizes) == array.shape:
            return array
        return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)

    def _put(self, array: Array, dims: str, place: Place, piece: Array) -> Array:
        if piece.shape == array.shape:
            return piece.astype(array.dtype)
        starts, _ = self._window(array, dims, place)
        piece = piece.astype(array.dtype)
        return lax.dynamic_update_slice(array, piece, starts, allow_negative_indices=False)

    def _add(self, array: Array, dims: str, place: Place, piece: Array) -> Array:
        return self._put(array, dims, place, self._cut(array, dims, place) + piece)

    def _positions(self, place: Place, dim: str, scores: str) -> tuple[Array, Array | None]:
        """Returns a tile's indices along t or s, and a mask of those that no earlier tile has."""
        index = self._start(place, dim) + jnp.arange(self._size(dim), dtype=jnp.int32)
        index = arrange(index, dim, scores)
        overlaps = dim in place and self.call.sizes[dim] % self.tiling[dim]
        return index, index >= place[dim] * self.tiling[dim] if overlaps else None

    def _tiles(self, call: Operands, scores: str = SCORES) -> Callable[[Place], Tile]:
        """Returns a function that cuts out the tile at a place."""
        in_a_tile = Operands("bkgth", "bksh", "bkse", *[scores] * 8)
        # An array that many tiles read is rearranged once, beforehand. With few queries each key is
        # read only once, so it is rearranged in its tile. A symbolic length is in no range.
        stored = DIMS if call.sizes["t"] in range(FEW_QUERIES + 1) else in_a_tile
        whole = _each(arrange, call, DIMS, stored)

        def tile_at(place: Place) -> Tile:
            cut = _each(lambda array, dims: self._cut(array, dims, place), whole, stored)
            tile = _each(arrange, cut, stored, in_a_tile)
            (rows, new_rows), (columns, new_columns) = (
                self._positions(place, dim, scores) for dim in "ts"
            )
            fresh = [new for new in (new_rows, new_columns) if new is not None]
            inside = functools.reduce(jnp.logical_and, fresh) if fresh else None
            if inside is not None and not self.options.plain:
                mask, inside = inside if tile.mask is None else tile.mask & inside, None
                tile = tile._replace(mask=mask)
            visible = masking.visible(tile, self.options, rows, columns)
            return self.make_tile(tile, self.options, visible, scores != SCORES, inside=inside)

        return tile_at

    def _each_line(self, visit: Callable[[Place, Carry], Carry], carry: Carry) -> Carry:
        """Threads `carry` through `visit`, once for each line of tiles."""
        counts = {dim: count for dim, count in self._counts.items() if dim != "s"}
        if not counts:
            return visit({}, carry)

        def step(carry: Carry, line: Array) -> tuple[Carry, None]:
            numbers = jnp.unravel_index(line, tuple(counts.values()))
            return visit(dict(zip(counts, numbers, strict=True)), carry), None

        lines = jnp.arange(math.prod(counts.values()), dtype=jnp.int32)
        # Without the checkpoint, reverse mode would keep the scores of every line.
        body = jax.checkpoint(step, prevent_cse=False) if self.reversible else step
        # It goes backwards, so that a whole tile overwrites its overlap with the last one.
        return lax.scan(body, carry, lines, reverse=True)[0]

    def _along_lines(self) -> Callable[[Place, Callable[[Place, Carry], Carry], Carry], Carry]:
        """Returns a function that threads a carry through the live tiles of one line."""
        if "s" not in self._counts:
            return lambda line, visit, carry: visit(line, carry)
        live = masking.live_tiles(self.call, self.options, self._size("t"), self._size("s"))
        # A tile may hold several sequences, and is live if it is live for any of them.
        groups = 1 if live.shape[0] == 1 else self._counts.get("b", 1)
        live = live.reshape(groups, -1, *live.shape[1:]).any(1)
        plan = masking.schedule(live, skip_gaps=self.call.mask is not None)

        def along(line: Place, visit: Callable[[Place, Carry], Carry], carry: Carry) -> Carry:
            at = (line["b"] if groups > 1 else 0, line.get("t", 0))
            if self.reversible:

                def if_live(number: Array, carry: Carry) -> Carry:
                    visit_it = functools.partial(visit, line | {"s": number})
                    return lax.cond(live[*at, number], visit_it, lambda same: same, carry)

                numbers = jnp.arange(self._counts["s"], dtype=jnp.int32)
                return lax.scan(lambda carry, n: (if_live(n, carry), None), carry, numbers)[0]

            def step(index: Array, carry: Carry) -> Carry:
                number = index if plan.order is None else plan.order[*at, index]
                return visit(line | {"s": number}, carry)

            return lax.fori_loop(plan.start[at], plan.stop[at], step, carry)

        return along

    def attend(self, *, trust_padding: bool = False) -> passes.Attended:
        """Runs the forward. `trust_padding` assumes finite padding, which saves a copy."""
        call, sizes, wide = self.call, self.call.sizes, accumulator(self.call.query)
        along, may_be_empty = self._along_lines(), masking.may_see_nothing(call, self.options)
        # A tile that holds every key can average the values for an empty row by itself.
        at_once = may_be_empty and "s" not in self._counts

        # A masked score hides its key and query, except from a reverse-mode derivative.
        clean = call.clear_padding() if self.reversible else call
        if not trust_padding:
            tidy = finite_padding if at_once else zero_padding
            clean = clean._replace(value=tidy(call.value, call.key_lengths))
        tile_at = self._tiles(clean)

        def fold(place: Place, state: Softmax) -> Softmax:
            return tile_at(place).fold(state, average_if_empty=at_once)

        def visit(line: Place, results: passes.Attended) -> passes.Attended:
            start = Softmax.start(tuple(map(self._size, ROWS)), sizes["e"], wide)
            state = along(line, fold, start)
            return (
                self._put(results[0], OUTPUT, line, arrange(state.output(), "bkgte", OUTPUT)),
                self._put(results[1], ROWS, line, state.top[..., 0]),
                self._put(results[2], ROWS, line, state.total[..., 0]),
            )

        output = jnp.zeros([sizes[dim] for dim in OUTPUT], call.query.dtype)
        rows = jnp.zeros([sizes[dim] for dim in ROWS], wide)
        output, top, total = attended = self._each_line(visit, (output, rows, rows))
        if at_once:
            return zero_padding(output, call.query_lengths), top, total
        if may_be_empty:  # Averaging reads every value, which skipping tiles has just avoided.
            average = functools.partial(passes.average_empty_rows, call, self.options)
            return lax.cond((total == 0).any(), average, lambda same: same, attended)
        return attended

    def differentiate(self, saved: Saved, cotangent: Array) -> passes.Gradients:
        """Runs the backward, which forms each tile's weights again from the saved statistics."""
        call, along, wide = self.call, self._along_lines(), saved.top.dtype
        # For transposed scores a bias would have to be copied. And with one tile, XLA shares the
        # forward's scores if they are the same.
        scores = _TRANSPOSED if self.transposes and self._counts and call.bias is None else SCORES
        tile_at, scale = self._tiles(call.clear_padding(), scores), self.options.scale
        cotangent = arrange(zero_padding(cotangent, call.query_lengths), OUTPUT, "bkgte")

        def visit(line: Place, gradients: passes.Gradients) -> passes.Gradients:
            seed = self._cut(cotangent, "bkgte", line)
            own = Saved(*(arrange(self._cut(array, ROWS, line), ROWS, scores) for array in saved))

            def step(place: Place, gradients: passes.Gradients) -> passes.Gradients:
                tile, (dquery, dkey, dvalue, dbias) = tile_at(place), gradients
                weights, dscores, dproducts = tile.differentiate(own, seed)
                if dbias is not None:
                    shared = [axis for axis, size in enumerate(dbias.shape) if size == 1]
                    dbias = self._add(dbias, SCORES, place, dscores.sum(shared, keepdims=True))
                more_key = arrange(tile.key_gradient(dproducts), "bksh", DIMS.key)
                more_value = arrange(tile.value_gradient(weights, seed), "bkse", DIMS.value)
                return (
                    dquery + tile.query_gradient(dproducts),
                    self._add(dkey, DIMS.key, place, more_key * scale),
                    self._add(dvalue, DIMS.value, place, more_value),
                    dbias,
                )

            # A line owns its queries, so their gradient is rounded and stored once. Every line adds
            # to the other gradients, which therefore stay wide until the end.
            start = jnp.zeros([self._size(dim) for dim in "bkgth"], wide)
            dquery, dkey, dvalue, dbias = along(line, step, (start, *gradients[1:]))
            dquery = arrange(dquery * scale, "bkgth", DIMS.query)
            return self._put(gradients[0], DIMS.query, line, dquery), dkey, dvalue, dbias

        totals = jax.tree.map(lambda array: jnp.zeros(array.shape, wide), call[1:4])
        return self._each_line(visit, (jnp.zeros(call.query.shape, call.query.dtype), *totals))


def forward(
    *operands: Array | None,
    options: Options,
    tiling: Callable[[Operands], Tiling] = portable_tiling,
    reversible: bool = False,
) -> passes.Results:
    call = Operands(*operands)
    return passes.forward_results(options, Loops(call, options, tiling(call), reversible).attend())


def backward(
    *inputs: Any, options: Options, tiling: Callable[[Operands], Tiling] = portable_tiling
) -> tuple[Array | None, ...]:
    def differentiate(
        call: Operands, options: Options, saved: Saved, cotangent: Array
    ) -> passes.Gradients:
        return Loops(call, options, tiling(call)).differentiate(saved, cotangent)

    return passes.backward_with(differentiate, *inputs, options=options)
