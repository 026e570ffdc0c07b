"""The arithmetic of one tile of scores, which every backend shares."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.common.numerics import accumulator, soft_capped


class Softmax(NamedTuple):
    """For each query: its largest score m, `Σ exp(score - m)`, and `Σ exp(score - m) · value`."""

    top: Any
    total: Any
    weighted: Any

    @classmethod
    def start(cls, rows: tuple[int, ...], size: int, dtype: Any) -> "Softmax":
        """The lowest top is finite, so that a query with no key so far gets no NaN."""
        top = jnp.full((*rows, 1), jnp.finfo(dtype).min, dtype)
        return cls(top, jnp.zeros((*rows, 1), dtype), jnp.zeros((*rows, size), dtype))

    def output(self) -> Array:
        return self.weighted * (1 / jnp.where(self.total == 0, 1.0, self.total))


class Saved(NamedTuple):
    """What a backward needs of each query. `top + log_total` would round away the second term."""

    top: Any
    log_total: Any
    overlap: Any
    """`Σ output · cotangent`, less the cotangent of the logsumexp."""


@dataclasses.dataclass(frozen=True)
class Tile:
    """Queries `[..., rows, h]` against keys `[..., columns, h]`.

    The queries may have one more leading axis, for the heads of a group. The bias, `visible` and
    the entries of `Saved` broadcast against the scores, which are `[..., rows, columns]`, or the
    other way round if `transposed`.
    """

    operands: Operands
    options: Options
    visible: Array | None
    transposed: bool = False
    precision: Any = None
    exp: Callable[[Array], Array] = jnp.exp

    def fold(self, state: Softmax, *, average_if_empty: bool = False) -> Softmax:
        """Adds this tile's keys. If they are the only ones, it can average for an empty row."""
        scores, _ = self._scores()
        top = jnp.maximum(state.top, lax.stop_gradient(scores).max(-1)[..., None])
        weights, shrink = self.exp(scores - top), self.exp(state.top - top)
        total = state.total * shrink + weights.sum(-1)[..., None]
        if average_if_empty:
            weights = jnp.where(total == 0, 1 / weights.shape[-1], weights)
        weighted = self._over_keys(weights, self.operands.value)
        return Softmax(top, total, state.weighted * shrink + weighted)

    def differentiate(self, saved: Saved, cotangent: Array) -> tuple[Array, Array, Array]:
        """The weights, the bias's gradient, and that of the scaled products of queries and keys."""
        scores, slope = self._scores()
        weights = self.exp(scores - saved.top - saved.log_total)
        dbias = weights * (self._pairs(cotangent, self.operands.value) - saved.overlap)
        return weights, dbias, dbias if slope is None else dbias * slope

    def query_gradient(self, dproducts: Array) -> Array:
        """It has yet to be scaled, like that of the keys."""
        return self._over_keys(dproducts, self.operands.key)

    def key_gradient(self, dproducts: Array) -> Array:
        return self._over_queries(dproducts, self.operands.query)

    def value_gradient(self, weights: Array, cotangent: Array) -> Array:
        return self._over_queries(weights, cotangent)

    def _scores(self) -> tuple[Array, Array | None]:
        """The scores, and the derivative of the soft cap."""
        options, bias, slope = self.options, self.operands.bias, None
        scores = self._pairs(self.operands.query, self.operands.key)
        if options.softcap is None:
            scores *= options.scale
        else:
            scores, slope = soft_capped(scores * (options.scale / options.softcap), options.softcap)
        if bias is not None:
            scores += bias.astype(scores.dtype)
        return scores if self.visible is None else jnp.where(self.visible, scores, -jnp.inf), slope

    def _pairs(self, of_queries: Array, of_keys: Array) -> Array:
        a, b = (of_keys, of_queries) if self.transposed else (of_queries, of_keys)
        return self._dot(a, b, [a.ndim - 1], [b.ndim - 1])

    def _over_keys(self, weights: Array, of_keys: Array) -> Array:
        weights, axis = weights.astype(of_keys.dtype), of_keys.ndim - 2
        if self.transposed:
            return jnp.moveaxis(self._dot(of_keys, weights, [axis], [axis]), axis, -1)
        return self._dot(weights, of_keys, [weights.ndim - 1], [axis])

    def _over_queries(self, weights: Array, of_queries: Array) -> Array:
        weights = weights.astype(of_queries.dtype)
        axes = range(self.operands.key.ndim - 2, of_queries.ndim - 1)
        if self.transposed:
            return self._dot(weights, of_queries, [axis + 1 for axis in axes], axes)
        # XLA:CPU copies a left operand to transpose it, so that should be the small one.
        return self._dot(of_queries, weights, axes, axes).mT

    def _dot(self, a: Array, b: Array, a_axes: Any, b_axes: Any) -> Array:
        batch = tuple(range(self.operands.key.ndim - 2))
        numbers = ((tuple(a_axes), tuple(b_axes)), (batch, batch))
        return lax.dot_general(a, b, numbers, self.precision, accumulator(a))
