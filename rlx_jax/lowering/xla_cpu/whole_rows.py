"""Tiles of attention that hold every key, and so need no running softmax.

XLA:CPU copies scores to give them an axis for the heads of a group, and then fuses nothing with
their products. So here those heads are further rows.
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
    unpadded,
)
from rlx_jax.lowering.common.attention.tile import Saved, Softmax, Tile
from rlx_jax.lowering.common.numerics import accumulator


class _WholeRows(Tile):
    def _flat(self, array: Any) -> Any:
        """From an array that broadcasts against `[b, k, g, t, n]` to `[b, k, g · t, n]`."""
        if array is None:
            return None
        rows = self.operands.query.shape[2:4]
        if array.shape[2:4] != (1, 1):
            array = jnp.broadcast_to(array, (*array.shape[:2], *rows, array.shape[4]))
        return lax.collapse(array, 2, 4)

    def _grouped(self, array: Array) -> Array:
        return array.reshape(*self.operands.query.shape[:4], array.shape[-1])

    @functools.cached_property
    def _plain(self) -> Tile:
        query, bias = self._flat(self.operands.query), self._flat(self.operands.bias)
        flat = self.operands._replace(query=query, bias=bias)
        return Tile(flat, self.options, self._flat(self.visible))

    def fold(self, state: Softmax, *, average_if_empty: bool = False) -> Softmax:
        scores, value = self._plain._scores()[0], self.operands.value
        top = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
        weights = jnp.exp(scores - top)
        total, weighted = weights.sum(-1, keepdims=True), self._plain._over_keys(weights, value)
        if average_if_empty:
            weighted = jnp.where(total == 0, value.mean(2, total.dtype, keepdims=True), weighted)
        return Softmax(*map(self._grouped, (top, total, weighted)))

    def differentiate(self, saved: Saved, cotangent: Array) -> tuple[Array, Array, Array]:
        results = self._plain.differentiate(Saved(*map(self._flat, saved)), self._flat(cotangent))
        weights, dbias, dproducts = map(self._grouped, results)
        return weights, dbias, dproducts

    def query_gradient(self, dproducts: Array) -> Array:
        return self._grouped(self._plain.query_gradient(self._flat(dproducts)))

    def _over_queries(self, weights: Array, of_queries: Array) -> Array:
        return self._plain._over_queries(self._flat(weights), self._flat(of_queries))


class _OneResult(_WholeRows):
    """XLA:CPU makes one kernel of both products and the softmax, if nothing else is read of them.

    So the top and the total are placeholders. There must be no bias, which could sink a visible
    score to the level of the hidden ones.
    """

    def fold(self, state: Softmax, *, average_if_empty: bool = False) -> Softmax:
        tile = self._plain
        scores, _ = dataclasses.replace(tile, visible=None)._scores()
        if tile.visible is not None:  # A finite score, so that a query with no key averages.
            scores = jnp.where(tile.visible, scores, jnp.finfo(scores.dtype).min)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        output = tile._over_keys(weights / weights.sum(-1, keepdims=True), tile.operands.value)
        return Softmax(state.top, jnp.ones_like(state.total), self._grouped(output))


def _prepared(call: Operands, options: Options) -> tuple[Operands, Options]:
    """Scales the queries in place of the scores, and widens, since rounding also stops fusion."""
    query, key, value = (array.astype(accumulator(call.query)) for array in call[:3])
    scaled = call._replace(query=query * options.scale, key=key, value=value)
    return scaled, dataclasses.replace(options, scale=1.0)


def infer(call: Operands, options: Options, tiling: Tiling) -> passes.Attended:
    """Only the output is right."""
    output, top, total = Loops(*_prepared(call, options), tiling, make_tile=_OneResult).attend()
    return unpadded(output, call.query_lengths).astype(call.query.dtype), top, total


def attend(call: Operands, options: Options) -> passes.Attended:
    """It cleans the padding as the backward does, so that the two have the same scores."""
    wide, options = _prepared(call, options)
    clean = wide.cleaned()._replace(value=wide.value)
    output, top, total = Loops(clean, options, {}, make_tile=_WholeRows).attend()
    return output.astype(call.query.dtype), top, total


def differentiate(
    call: Operands, options: Options, saved: Saved, cotangent: Array
) -> passes.Gradients:
    """Divides the cotangent by each total in place of the weights.

    They are then the forward's weights, which XLA keeps where both passes are in one computation.
    """
    share = jnp.exp(-saved.log_total)
    undivided = Saved(saved.top, jnp.zeros_like(share), saved.overlap * share)
    loops = Loops(*_prepared(call, options), {}, make_tile=_WholeRows)
    gradients = loops.differentiate(undivided, cotangent * arrange(share, ROWS, OUTPUT))
    return gradients[0] * options.scale, *gradients[1:]
