"""The arithmetic of one tile of scores, which every backend shares."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.lowering.common.attention.operands import Operands, Options, apply_dropout
from rlx_jax.lowering.common.attention.plain_mask import PlainMask
from rlx_jax.lowering.common.numerics import accumulator, soft_cap

T = TypeVar("T")


class Softmax(NamedTuple):
    """The running state of an online softmax (Milakov and Gimelshein, 2018), for each query."""

    top: Array
    """The largest score so far."""
    total: Array
    """`Σ exp(score - top)`, which is 0 for a query that has seen no key."""
    weighted: Array
    """`Σ exp(score - top) · value`."""

    @classmethod
    def start(cls, rows: tuple[int, ...], size: int, dtype: DTypeLike) -> "Softmax":
        """Returns the state before any key."""
        # The top starts finite. With -inf, a query with no key so far would compute -inf + inf.
        top = jnp.full((*rows, 1), jnp.finfo(dtype).min, dtype)
        return cls(top, jnp.zeros((*rows, 1), dtype), jnp.zeros((*rows, size), dtype))

    def output(self) -> Array:
        return self.weighted * (1 / jnp.where(self.total == 0, 1.0, self.total))


class Saved(NamedTuple, Generic[T]):
    """What a backward needs of each query, as arrays or as a kernel's references to them.

    The top and the log of the total stay apart, because their sum could round the second away.
    """

    top: T
    log_total: T
    overlap: T
    """This is `Σ output · cotangent`, less the cotangent of the logsumexp."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The elementwise work on a tile, between its matmuls. `products` are those of `q · k`."""

    operands: Operands
    options: Options
    visible: Array | None
    inside: Array | None = None
    """Says which of the tile lies within the call. It is apart only if masked keys still count."""
    exp: Callable[[Array], Array] = jnp.exp

    def scores(self, products: Array) -> tuple[Array, Array | None]:
        """Returns the scores, and the derivative of the soft cap if there is one."""
        options, slope = self.options, None
        if options.softcap is None:
            # The sum makes a GPU round here. It would otherwise fuse the product with the later
            # subtraction of the top, and a huge top score would not cancel against itself.
            scores = products * options.scale + 0.0
        else:
            scores, slope = soft_cap(products * (options.scale / options.softcap), options.softcap)
        scores = (options.plain or PlainMask()).apply(scores, self.operands.bias, self.visible)
        return scores if self.inside is None else jnp.where(self.inside, scores, -jnp.inf), slope

    def fold(self, products: Array, top: Array, total: Array) -> tuple[Array, Array, Array, Array]:
        """Returns the weights, the new top and total, and what to multiply earlier sums by."""
        scores, _ = self.scores(products)
        # The top cancels out of the softmax, so it needs no gradient.
        new_top = jnp.maximum(top, lax.stop_gradient(scores).max(-1)[..., None])
        # The sums so far are relative to the old top, and `shrink` moves them to the new one.
        weights, shrink = self.exp(scores - new_top), self.exp(top - new_top)
        total = total * shrink + weights.sum(-1)[..., None]
        # The total is that of the softmax, before dropout.
        return self.drop(weights), new_top, total, shrink

    def weigh(self, products: Array, saved: Saved[Array]) -> tuple[Array, Array | None]:
        """Returns the weights before dropout, and the derivative of the soft cap."""
        scores, slope = self.scores(products)
        # The forward stored no weights. With the final statistics, these need no running softmax.
        return self.exp(scores - saved.top - saved.log_total), slope

    def pull_back(
        self, weights: Array, slope: Array | None, dweights: Array, overlap: Array
    ) -> tuple[Array, Array, Array]:
        """Returns the weights after dropout, the bias's gradient, and `dproducts`.

        The last is the gradient of the products, except that it lacks the scale as a factor.
        """
        # This is the softmax's VJP, whose sum over all the keys is `overlap`.
        dbias = dscores = weights * (self.drop(dweights) - overlap)
        if self.options.plain:
            dbias, dscores = self.options.plain.pull_back(dscores, self.visible)
        return self.drop(weights), dbias, dscores if slope is None else dscores * slope

    def drop(self, array: Array) -> Array:
        return apply_dropout(array, self.operands.kept, self.options)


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
    precision: lax.PrecisionLike = None
    exp: Callable[[Array], Array] = jnp.exp
    inside: Array | None = None

    def fold(self, state: Softmax, *, average_if_empty: bool = False) -> Softmax:
        """Adds this tile's keys to the state.

        `average_if_empty` gives a row with no key the mean of the values. The tile must then hold
        all the keys.
        """
        weights, top, total, shrink = self._scoring.fold(self._products(), state.top, state.total)
        if average_if_empty:
            weights = jnp.where(total == 0, 1 / weights.shape[-1], weights)
        weighted = self._over_keys(weights, self.operands.value)
        return Softmax(top, total, state.weighted * shrink + weighted)

    def differentiate(self, saved: Saved[Array], cotangent: Array) -> tuple[Array, Array, Array]:
        """Returns what `Scoring.pull_back` does. The methods below take those results."""
        weights, slope = self._scoring.weigh(self._products(), saved)
        dweights = self._pairs(cotangent, self.operands.value)
        return self._scoring.pull_back(weights, slope, dweights, saved.overlap)

    def query_gradient(self, dproducts: Array) -> Array:
        """Returns this tile's part of the queries' gradient, which the caller must still scale."""
        return self._over_keys(dproducts, self.operands.key)

    def key_gradient(self, dproducts: Array) -> Array:
        """Returns this tile's part of the keys' gradient, which the caller must still scale."""
        return self._over_queries(dproducts, self.operands.query)

    def value_gradient(self, weights: Array, cotangent: Array) -> Array:
        return self._over_queries(weights, cotangent)

    def scores(self) -> Array:
        return self._scoring.scores(self._products())[0]

    @property
    def _scoring(self) -> Scoring:
        return Scoring(self.operands, self.options, self.visible, self.inside, self.exp)

    def _products(self) -> Array:
        return self._pairs(self.operands.query, self.operands.key)

    def _pairs(self, of_queries: Array, of_keys: Array) -> Array:
        """Returns the dot product of each query's vector with each key's, laid out as scores."""
        a, b = (of_keys, of_queries) if self.transposed else (of_queries, of_keys)
        return self._dot(a, b, [a.ndim - 1], [b.ndim - 1])

    def _over_keys(self, weights: Array, of_keys: Array) -> Array:
        """Returns, for each query, the weighted sum of the keys' vectors."""
        weights, axis = weights.astype(of_keys.dtype), of_keys.ndim - 2
        if self.transposed:
            return jnp.moveaxis(self._dot(of_keys, weights, [axis], [axis]), axis, -1)
        return self._dot(weights, of_keys, [weights.ndim - 1], [axis])

    def _over_queries(self, weights: Array, of_queries: Array) -> Array:
        """Returns, for each key, the weighted sum of the vectors of a whole group's queries."""
        weights = weights.astype(of_queries.dtype)
        axes = range(self.operands.key.ndim - 2, of_queries.ndim - 1)
        if self.transposed:
            return self._dot(weights, of_queries, [axis + 1 for axis in axes], axes)
        # XLA:CPU copies a left operand to transpose it, so that should be the small one.
        return self._dot(of_queries, weights, axes, axes).mT

    def _dot(self, a: Array, b: Array, a_axes: Sequence[int], b_axes: Sequence[int]) -> Array:
        batch = tuple(range(self.operands.key.ndim - 2))
        numbers = ((tuple(a_axes), tuple(b_axes)), (batch, batch))
        return lax.dot_general(a, b, numbers, self.precision, accumulator(a))
