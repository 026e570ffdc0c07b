"""Tiles of attention that hold every key, and so need no running softmax.

XLA:CPU copies scores to give them an axis for the heads of a group, and then fuses nothing with
their matmuls. So here those heads are further rows.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention import passes
from rlx_jax.lowering.common.attention.loops import Loops, Tiling
from rlx_jax.lowering.common.attention.operands import (
    OUTPUT,
    ROWS,
    Operands,
    Options,
    arrange,
    zero_padding,
)
from rlx_jax.lowering.common.attention.tile import Saved, Softmax, Tile
from rlx_jax.lowering.common.numerics import accumulator


class _WholeRows(Tile):
    """A tile with every key. It runs as a plain `Tile` with a whole group's queries as rows."""

    def _merge_group(self, array: Any) -> Any:
        """Reshapes an array that broadcasts against `[b, k, g, t, n]` to `[b, k, g · t, n]`."""
        if array is None:
            return None
        rows = self.operands.query.shape[2:4]
        if array.shape[2:4] != (1, 1):
            array = jnp.broadcast_to(array, (*array.shape[:2], *rows, array.shape[4]))
        return lax.collapse(array, 2, 4)

    def _split_group(self, array: Array) -> Array:
        return array.reshape(*self.operands.query.shape[:4], array.shape[-1])

    @functools.cached_property
    def _plain(self) -> Tile:
        query, bias = self._merge_group(self.operands.query), self._merge_group(self.operands.bias)
        flat = self.operands._replace(query=query, bias=bias)
        return Tile(flat, self.options, self._merge_group(self.visible))

    def fold(self, state: Softmax, *, average_if_empty: bool = False) -> Softmax:
        # This is the line's only tile, so the state that comes in is empty and is not read.
        scores, value = self._plain.scores(), self.operands.value
        top = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
        weights = jnp.exp(scores - top)
        total, weighted = weights.sum(-1, keepdims=True), self._plain._over_keys(weights, value)
        if average_if_empty:
            weighted = jnp.where(total == 0, value.mean(2, total.dtype, keepdims=True), weighted)
        return Softmax(*map(self._split_group, (top, total, weighted)))

    def differentiate(self, saved: Saved[Array], cotangent: Array) -> tuple[Array, Array, Array]:
        results = self._plain.differentiate(
            Saved(*map(self._merge_group, saved)), self._merge_group(cotangent)
        )
        weights, dbias, dproducts = map(self._split_group, results)
        return weights, dbias, dproducts

    def query_gradient(self, dproducts: Array) -> Array:
        return self._split_group(self._plain.query_gradient(self._merge_group(dproducts)))

    def _over_queries(self, weights: Array, of_queries: Array) -> Array:
        return self._plain._over_queries(self._merge_group(weights), self._merge_group(of_queries))


class _OneResult(_WholeRows):
    """A tile of whole rows that computes only the output.

    XLA:CPU makes one kernel of both matmuls and the softmax, if nothing else is read of them. So
    the top and the total are placeholders. There must be no bias, which could sink a visible score
    to the level of the hidden ones.
    """

    def fold(self, state: Softmax, *, average_if_empty: bool = False) -> Softmax:
        tile = self._plain
        scores = dataclasses.replace(tile, visible=None).scores()
        if tile.visible is not None:  # A finite score, so that a query with no key averages.
            scores = jnp.where(tile.visible, scores, jnp.finfo(scores.dtype).min)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        output = tile._over_keys(weights / weights.sum(-1, keepdims=True), tile.operands.value)
        return Softmax(state.top, jnp.ones_like(state.total), self._split_group(output))


def _prepare(call: Operands, options: Options) -> tuple[Operands, Options]:
    """Scales the queries in place of the scores, and widens, since rounding also stops fusion."""
    query, key, value = (array.astype(accumulator(call.query)) for array in call[:3])
    scaled = call._replace(query=query * options.scale, key=key, value=value)
    return scaled, dataclasses.replace(options, scale=1.0)


def infer(call: Operands, options: Options, tiling: Tiling) -> passes.Attended:
    """Runs a forward whose statistics nobody reads. Only the output is meaningful."""
    output, top, total = Loops(*_prepare(call, options), tiling, make_tile=_OneResult).attend()
    return zero_padding(output, call.query_lengths).astype(call.query.dtype), top, total


def attend(call: Operands, options: Options) -> passes.Attended:
    """Runs the forward as one tile, whose scores XLA can keep for the backward."""
    wide, options = _prepare(call, options)
    # The padding is cleaned as in the backward, so that the two have the same scores.
    clean = wide.clear_padding()._replace(value=wide.value)
    output, top, total = Loops(clean, options, {}, make_tile=_WholeRows).attend()
    return output.astype(call.query.dtype), top, total


def differentiate(
    call: Operands, options: Options, saved: Saved[Array], cotangent: Array
) -> passes.Gradients:
    """Runs the backward as one tile."""
    # The cotangent is divided by each total, in place of the weights. They are then the forward's
    # own weights, which XLA keeps where both passes are in one computation.
    share = jnp.exp(-saved.log_total)
    undivided = Saved(saved.top, jnp.zeros_like(share), saved.overlap * share)
    loops = Loops(*_prepare(call, options), {}, make_tile=_WholeRows)
    gradients = loops.differentiate(undivided, cotangent * arrange(share, ROWS, OUTPUT))
    return gradients[0] * options.scale, *gradients[1:]
