"""The output projection and its cross-entropy, a piece of the vocabulary at a time.

Each piece of the kernel's gradient is one matmul over all the tokens, so it is rounded once. The
backward forms the logits again: a cotangent for each token is not known any sooner.

On an Auto mesh XLA may have split the vocabulary, and would gather it to cut a piece from one
place. There a piece takes columns from several equal stripes, so that every device holds a share.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.lowering.common.cross_entropy import finite_top, saved_statistics
from rlx_jax.lowering.common.loss_terms import IGNORED, INVALID, Terms, divide_by_total
from rlx_jax.lowering.common.numerics import accumulator, even_piece, largest_divisor, soft_cap

T = TypeVar("T")
Carry = TypeVar("Carry")

_PIECE_ELEMENTS = 2**20  # A piece aims at this many logits, which is 4 MiB in float32.
_MOST_STRIPES = 16
_NO_LABEL = min(IGNORED, INVALID) - 1  # A class with this number matches no label.


@dataclasses.dataclass(frozen=True)
class Form:
    """What is static about the logits of a call."""

    softcap: float | None
    terms: Terms
    classes: int
    """How many there are in all the pieces together."""


class Summary(NamedTuple, Generic[T]):
    """For each token: its largest logit, `Σ exp(logit - top)`, and `Σ weight · logit`.

    The fields are arrays, their types, or a kernel's references to them.
    """

    top: T
    total: T
    picked: T

    @staticmethod
    def start(rows: int, dtype: DTypeLike) -> "Summary[Array]":
        """Returns the summary of no classes, as columns."""
        values = jnp.finfo(dtype).min, 0, 0
        return Summary(*(jnp.full((rows, 1), value, dtype) for value in values))

    def merge(self: "Summary[Array]") -> "Summary[Array]":
        """Joins the summaries of parts of the vocabulary, which lie along the first axis."""
        top = self.top.max(0)
        return Summary(top, (self.total * jnp.exp(self.top - top)).sum(0), self.picked.sum(0))


class Tokens(NamedTuple, Generic[T]):
    """What the gradient of the logits needs of each token, as arrays or references to them."""

    labels: T
    top: T
    share: T
    """The factor of `exp(logit - top)`, which holds the softmax's total and its cotangent."""
    dloss: T
    """The factor of the weights. For a token that is not used, both are 0."""


def is_unused(tokens: Tokens[Array]) -> Array:
    return (tokens.dloss == 0) & (tokens.share == 0)


class Logits(NamedTuple):
    """A tile of `hidden @ kernel`. Per-token arrays are columns, and per-class arrays are rows."""

    products: Array
    """The result of the matmul, before the bias and the soft cap."""
    bias: Array | None
    classes: Array
    counted: Array | None
    """Says which classes take part. None means that all do."""
    form: Form
    exp: Callable[[Array], Array] = jnp.exp

    def fold(self, state: Summary[Array], labels: Array, *, gather: bool = False) -> Summary[Array]:
        """Adds this tile's classes to the summary, as an online softmax does.

        `gather` looks the label's logit up. That saves XLA two passes over the tile, but a Pallas
        kernel has no gather.
        """
        logits, _ = self._values()
        top = finite_top(jnp.maximum(state.top, lax.stop_gradient(logits).max(-1)[:, None]))
        total = state.total * self.exp(state.top - top) + self.exp(logits - top).sum(-1)[:, None]
        if self.form.terms.smoothing:
            weighted = self._weights(labels).astype(logits.dtype) * self._or(logits, 0.0)
            picked = weighted.sum(-1)[:, None]
        elif gather:
            # The clamp keeps the lookup in this tile, and `found` drops it if the label is not.
            index = jnp.clip(labels - self.classes[:, :1], 0, logits.shape[1] - 1)
            found = self._or(self.classes, _NO_LABEL)[0, index] == labels
            picked = jnp.where(found, jnp.take_along_axis(logits, index, 1, mode="clip"), 0.0)
        else:
            picked = jnp.where(self._is_label(labels), logits, 0.0).sum(-1)[:, None]
        # A class counts in at most one tile.
        return Summary(top, total, state.picked + picked)

    def gradient(self, tokens: Tokens[Array]) -> Array:
        """Returns the logits' gradient, times the cap's slope."""
        logits, slope = self._values()
        weights = self._or(self._weights(tokens.labels).astype(logits.dtype), 0.0)
        result = self.exp(logits - tokens.top) * tokens.share - weights * tokens.dloss
        # A token whose loss is not used gets no gradient, even if its logits are NaN.
        return jnp.where(is_unused(tokens), 0.0, result if slope is None else result * slope)

    def after(self, repeated: Any) -> "Logits":
        """Leaves out the classes that `Piece.localize` says are repeated. Native kernels use it."""
        return self._replace(counted=None if repeated is None else self.classes >= repeated[0])

    def _is_label(self, labels: Array) -> Array:
        return self._or(self.classes, _NO_LABEL) == labels

    def _weights(self, labels: Array) -> Array:
        return self.form.terms.weights(self._is_label(labels), self.form.classes)

    def _or(self, values: Array, other: float) -> Array:
        """Returns `values`, with `other` for the classes that do not count."""
        return values if self.counted is None else jnp.where(self.counted, values, other)

    def _values(self) -> tuple[Array, Array | None]:
        """Returns the logits, and the derivative of the soft cap if there is one."""
        logits, slope = self.products, None
        if self.bias is not None:
            logits += self.bias.astype(logits.dtype)
        if (cap := self.form.softcap) is not None:
            logits, slope = soft_cap(logits / cap, cap)
        return self._or(logits, -jnp.inf), slope


class Piece(NamedTuple):
    """Some columns of the kernel and the bias."""

    kernel: Array
    bias: Array | None
    start: Array | int
    """The class of the first column."""
    repeated: Array | None
    """The piece before also has this many of the first columns. It is None if no pieces overlap."""
    stripes: int = 1
    """`start` and `repeated` count within each stripe. A native kernel only ever gets one."""
    span: int = 0
    """The number of classes in a stripe."""

    def localize(self, tokens: Tokens[Array]) -> tuple[Tokens[Array], Array | None]:
        """Returns labels that count from this piece's start, and `repeated` as a vector."""
        repeated = None if self.repeated is None else self.repeated[None]
        return tokens._replace(labels=jnp.maximum(tokens.labels - self.start, -1)), repeated


_Sums = tuple[Array, Array, Array | None]
"""Holds the gradients of the tokens, the kernel and the bias, as far as the pieces have got."""


def _stripes(kernel: Array) -> int:
    """Returns how many stripes the vocabulary has, which is 1 unless a mesh has Auto axes."""
    meshes: list[Any] = [jax.typeof(kernel).sharding.mesh, jax.sharding.get_abstract_mesh()]
    devices = max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)
    # Nothing says whether XLA split the vocabulary, so plan for a split over all the devices.
    parts = math.gcd(devices, kernel.shape[1]) if isinstance(kernel.shape[1], int) else 1
    return largest_divisor(parts, _MOST_STRIPES)


def _split_stripes(array: Array, stripes: int) -> Array:
    if stripes == 1:
        return array
    return array.reshape(*array.shape[:-1], stripes, array.shape[-1] // stripes)


def _join_stripes(array: Array, stripes: int) -> Array:
    return array if stripes == 1 else lax.collapse(array, array.ndim - 2)


def _width(tokens: int, depth: int, span: int, stripes: int) -> int:
    """Returns how many columns a piece takes from each stripe. A symbolic size takes them all."""
    if not (isinstance(depth, int) and isinstance(span, int)):
        return span
    fitting = _PIECE_ELEMENTS // max(tokens, 1) if isinstance(tokens, int) else 0
    # Every piece adds to the whole gradient of `hidden`. For a piece narrower than the depth, that
    # would be most of the memory traffic.
    width = even_piece(span, max(depth, 512, fitting) // stripes, multiple=128)
    exact = (other for other in range(width, width * 3 // 2 + 1, 128) if span % other == 0)
    return next(exact, width)  # Pieces that do not overlap need no mask.


def _each_piece(
    visit: Callable[[Carry, Piece], Carry],
    carry: Carry,
    hidden: Array,
    kernel: Array,
    bias: Array | None,
) -> Carry:
    """Threads `carry` through `visit`, once for each piece of the vocabulary."""
    stripes = _stripes(kernel)
    span = kernel.shape[1] // stripes
    width = _width(hidden.shape[0], kernel.shape[0], span, stripes)
    if width == span:
        return visit(carry, Piece(kernel.astype(hidden.dtype), bias, 0, None, stripes, span))
    columns, biases = jax.tree.map(lambda array: _split_stripes(array, stripes), (kernel, bias))

    def step(carry: Carry, first: Array) -> tuple[Carry, None]:
        start = jnp.minimum(first, span - width)

        def cut(array: Array) -> Array:
            part = lax.dynamic_slice_in_dim(array, start, width, -1, allow_negative_indices=False)
            return _join_stripes(part, stripes)

        repeated = first - start if span % width else None
        own = cut(columns).astype(hidden.dtype), None if biases is None else cut(biases)
        return visit(carry, Piece(*own, start, repeated, stripes, span)), None

    # The last piece is moved back to fit. It goes first, so that its overlap is overwritten. The
    # checkpoint keeps reverse mode from storing every piece's logits.
    firsts = jnp.arange(0, span, width, dtype=jnp.int32)
    return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, firsts, reverse=True)[0]


def _logits(hidden: Array, piece: Piece, form: Form) -> Logits:
    index = jnp.arange(piece.kernel.shape[1], dtype=jnp.int32)[None]
    start = piece.start
    if piece.stripes > 1:
        # The piece holds its stripes side by side, and their classes lie `span` apart.
        stripe, index = jnp.divmod(index, index.size // piece.stripes)
        start += stripe * piece.span
    counted = None if piece.repeated is None else index >= piece.repeated
    products = jnp.dot(hidden, piece.kernel, preferred_element_type=accumulator(hidden))
    return Logits(products, piece.bias, start + index, counted, form)


def _summarize(
    hidden: Array, kernel: Array, bias: Array | None, labels: Array, form: Form
) -> Summary[Array]:
    def fold(state: Summary[Array], piece: Piece) -> Summary[Array]:
        logits = _logits(hidden, piece, form)
        return logits.fold(state, labels[:, None], gather=piece.stripes == 1)

    return _each_piece(
        fold, Summary.start(hidden.shape[0], accumulator(hidden)), hidden, kernel, bias
    )


def _logit_gradient(hidden: Array, piece: Piece, tokens: Tokens[Array], form: Form) -> Array:
    return _logits(hidden, piece, form).gradient(Tokens(*(t[:, None] for t in tokens)))


def _rows(hidden: Array, is_used: Array) -> Array:
    """Flattens the tokens, and zeroes those that the loss does not use, which may hold NaN."""
    return jnp.where(is_used[..., None], hidden, 0).reshape(is_used.size, hidden.shape[-1])


def forward_with(
    summarize: Callable[..., Summary[Array]],
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    *,
    softcap: float | None,
    terms: Terms,
) -> tuple[Any, tuple[Array, Array]]:
    """Returns the outputs and the residuals. `summarize` is a backend's form of `_summarize`."""
    rows, classes = hidden.reshape(labels.size, hidden.shape[-1]), kernel.shape[1]
    summary = summarize(rows, kernel, bias, labels.ravel(), Form(softcap, terms, classes))
    top, total, picked = (array.reshape(labels.shape) for array in summary)
    saved = saved_statistics(top, total)
    return terms.outputs(top - picked + jnp.log(saved[1]), top, total, labels, classes), saved


def used_tokens(
    form: Form, labels: Array, saved: tuple[Array, Array], *cotangents: Array
) -> Tokens[Array]:
    """Returns flat `Tokens`. One that is not used gives every class a probability of 0."""
    dloss, dsoftmax = form.terms.cotangents(*saved, labels, form.classes, *cotangents)
    tokens = Tokens(labels, saved[0], divide_by_total(dsoftmax, saved[1]), dloss)
    tokens = tokens._replace(top=jnp.where(is_unused(tokens), jnp.inf, tokens.top))
    return Tokens(*map(jnp.ravel, tokens))


def backward_with(
    logit_gradient: Callable[..., Array],
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    saved: tuple[Array, Array],
    *cotangents: Array,
    softcap: float | None,
    terms: Terms,
) -> tuple[Array, Array, Array | None, None]:
    """Returns the gradients. `logit_gradient` is a backend's form of `_logit_gradient`."""
    form, wide = Form(softcap, terms, kernel.shape[1]), accumulator(hidden)
    tokens = used_tokens(form, labels, saved, *cotangents)
    rows = _rows(hidden, ~is_unused(tokens).reshape(labels.shape))
    dot, stripes = functools.partial(jnp.dot, preferred_element_type=wide), _stripes(kernel)

    def visit(gradients: _Sums, piece: Piece) -> _Sums:
        def put(whole: Array, part: Array) -> Array:
            part = _split_stripes(part.astype(whole.dtype), stripes)
            return lax.dynamic_update_slice_in_dim(whole, part, piece.start, -1)

        # Every piece adds to `drows`, so it stays wide. A piece owns its columns of the others.
        drows, dkernel, dbias = gradients
        dlogits = logit_gradient(rows, piece, tokens, form)
        # The matmuls take the tokens' dtype, and the bias's sum takes the unrounded gradient.
        narrow = dlogits.astype(rows.dtype)
        return (
            drows + dot(narrow, piece.kernel.T),
            put(dkernel, dot(rows.T, narrow)),
            None if dbias is None else put(dbias, dlogits.sum(0, wide)),
        )

    dkernel = _split_stripes(jnp.zeros(kernel.shape, kernel.dtype), stripes)
    dbias = None if bias is None else _split_stripes(jnp.zeros(bias.shape, wide), stripes)
    start = jnp.zeros(rows.shape, wide), dkernel, dbias
    drows, *weights = _each_piece(visit, start, rows, kernel, bias)
    dkernel, dbias = jax.tree.map(lambda array: _join_stripes(array, stripes), weights)
    return drows.reshape(hidden.shape), dkernel, dbias, None


forward = functools.partial(forward_with, _summarize)
backward = functools.partial(backward_with, _logit_gradient)


def differentiable(
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    *,
    softcap: float | None,
    terms: Terms,
) -> tuple[Any, tuple[Array, Array]]:
    """Runs `forward` for autodiff. Ignored tokens are zeroed, so their NaNs reach no gradient."""
    clean = hidden if terms.with_logsumexp else _rows(hidden, labels >= 0).reshape(hidden.shape)
    return forward(clean, kernel, bias, labels, softcap=softcap, terms=terms)
