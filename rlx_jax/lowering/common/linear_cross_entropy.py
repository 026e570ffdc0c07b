"""The output projection and its cross-entropy, a piece of the vocabulary at a time.

Each piece of the kernel's gradient is one product over all the tokens, so it is rounded once. The
backward forms the logits again: a cotangent for each token is not known any sooner.

On an Auto mesh XLA may have split the vocabulary, and would gather it to cut a piece from one
place. There a piece takes columns from several equal stripes, so that every device holds a share.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.cross_entropy import (
    IGNORED,
    INVALID,
    checked_cotangent,
    checked_loss,
    finite_top,
    saved_statistics,
)
from rlx_jax.lowering.common.numerics import accumulator, even_piece, largest_divisor, soft_capped

_PIECE_ELEMENTS = 2**20
_MOST_STRIPES = 16
_NO_LABEL = min(IGNORED, INVALID) - 1


class Summary(NamedTuple):
    """Of each token's logits: the largest m, `Σ exp(logit - m)`, and the label's."""

    top: Any
    total: Any
    picked: Any

    @classmethod
    def start(cls, rows: Any, dtype: Any) -> "Summary":
        return cls(*(jnp.full((rows, 1), value, dtype) for value in (jnp.finfo(dtype).min, 0, 0)))

    def merged(self) -> "Summary":
        """Joins the summaries of parts of the vocabulary, which lie along the first axis."""
        top = self.top.max(0)
        return Summary(top, (self.total * jnp.exp(self.top - top)).sum(0), self.picked.sum(0))


class Tokens(NamedTuple):
    """What the gradient of the logits needs, with an entry for each token."""

    labels: Any
    top: Any
    share: Any
    """`1 / total`."""
    dloss: Any


class Logits(NamedTuple):
    """A tile of `hidden @ kernel`. Per-token arrays are columns, and per-class arrays are rows."""

    products: Array
    bias: Array | None
    classes: Array
    counted: Array | None
    """Which classes take part, or None for all."""
    softcap: float | None
    exp: Callable[[Array], Array] = jnp.exp

    def fold(self, state: Summary, labels: Array, *, gather: bool = False) -> Summary:
        """A gather saves XLA two passes over the tile, but a Pallas kernel has none."""
        logits, _ = self._values()
        top = finite_top(jnp.maximum(state.top, lax.stop_gradient(logits).max(-1)[:, None]))
        total = state.total * self.exp(state.top - top) + self.exp(logits - top).sum(-1)[:, None]
        if gather:
            index = jnp.clip(labels - self.classes[:, :1], 0, logits.shape[1] - 1)
            found = self._or(self.classes, _NO_LABEL)[0, index] == labels
            picked = jnp.where(found, jnp.take_along_axis(logits, index, 1, mode="clip"), 0.0)
        else:
            picked = jnp.where(self._is_label(labels), logits, 0.0).sum(-1)[:, None]
        return Summary(top, total, state.picked + picked)

    def gradient(self, tokens: Tokens) -> Array:
        logits, slope = self._values()
        chance = self.exp(logits - tokens.top) * tokens.share
        result = jnp.where(self._is_label(tokens.labels), chance - 1, chance) * tokens.dloss
        return jnp.where(tokens.dloss == 0, 0.0, result if slope is None else result * slope)

    def after(self, repeated: Any) -> "Logits":
        """In a kernel: without the classes that `Piece.localize` says are repeated."""
        return self._replace(counted=None if repeated is None else self.classes >= repeated[0])

    def _is_label(self, labels: Array) -> Array:
        return self._or(self.classes, _NO_LABEL) == labels

    def _or(self, values: Array, other: Any) -> Array:
        return values if self.counted is None else jnp.where(self.counted, values, other)

    def _values(self) -> tuple[Array, Array | None]:
        logits, slope = self.products, None
        if self.bias is not None:
            logits += self.bias.astype(logits.dtype)
        if self.softcap is not None:
            logits, slope = soft_capped(logits / self.softcap, self.softcap)
        return self._or(logits, -jnp.inf), slope


class Piece(NamedTuple):
    """Some columns of the kernel and the bias."""

    kernel: Array
    bias: Array | None
    start: Any
    """The class of the first column."""
    repeated: Any
    """How many of the first columns the piece before has as well; None if none ever are."""
    stripes: int = 1
    """`start` and `repeated` count within each. A native kernel only ever gets one."""
    span: Any = 0
    """The classes in a stripe."""

    def localize(self, tokens: Tokens) -> tuple[Tokens, Array | None]:
        """For a kernel: labels that count from this piece's start, and `repeated` as a vector."""
        repeated = None if self.repeated is None else self.repeated[None]
        return tokens._replace(labels=jnp.maximum(tokens.labels - self.start, -1)), repeated


def _stripes(kernel: Array) -> int:
    meshes: list[Any] = [jax.typeof(kernel).sharding.mesh, jax.sharding.get_abstract_mesh()]
    devices = max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)
    parts = math.gcd(devices, kernel.shape[1]) if isinstance(kernel.shape[1], int) else 1
    return largest_divisor(parts, _MOST_STRIPES)


def _striped(array: Array, stripes: int) -> Array:
    if stripes == 1:
        return array
    return array.reshape(*array.shape[:-1], stripes, array.shape[-1] // stripes)


def _joined(array: Array, stripes: int) -> Array:
    return array if stripes == 1 else lax.collapse(array, array.ndim - 2)


def _width(tokens: Any, depth: Any, span: Any, stripes: int) -> Any:
    """Narrower than the depth, adding up the gradient of `hidden` would be most of the traffic."""
    if not (isinstance(depth, int) and isinstance(span, int)):
        return span
    fitting = _PIECE_ELEMENTS // max(tokens, 1) if isinstance(tokens, int) else 0
    width = even_piece(span, max(depth, 512, fitting) // stripes, multiple=128)
    exact = (other for other in range(width, width * 3 // 2 + 1, 128) if span % other == 0)
    return next(exact, width)  # Pieces that do not overlap need no mask.


def _each_piece(
    visit: Callable[[Any, Piece], Any], carry: Any, hidden: Array, kernel: Array, bias: Array | None
) -> Any:
    """The last piece is moved back to fit. It comes first, so that its overlap is overwritten."""
    stripes = _stripes(kernel)
    span = kernel.shape[1] // stripes
    width = _width(hidden.shape[0], kernel.shape[0], span, stripes)
    if width == span:
        return visit(carry, Piece(kernel.astype(hidden.dtype), bias, 0, None, stripes, span))
    columns, biases = jax.tree.map(lambda array: _striped(array, stripes), (kernel, bias))

    def step(carry: Any, first: Array) -> tuple[Any, None]:
        start = jnp.minimum(first, span - width)

        def cut(array: Array) -> Array:
            part = lax.dynamic_slice_in_dim(array, start, width, -1, allow_negative_indices=False)
            return _joined(part, stripes)

        repeated = first - start if span % width else None
        own = cut(columns).astype(hidden.dtype), None if biases is None else cut(biases)
        return visit(carry, Piece(*own, start, repeated, stripes, span)), None

    firsts = jnp.arange(0, span, width, dtype=jnp.int32)
    return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, firsts, reverse=True)[0]


def _logits(hidden: Array, piece: Piece, softcap: float | None) -> Logits:
    index = jnp.arange(piece.kernel.shape[1], dtype=jnp.int32)[None]
    start = piece.start
    if piece.stripes > 1:
        stripe, index = jnp.divmod(index, index.size // piece.stripes)
        start += stripe * piece.span
    counted = None if piece.repeated is None else index >= piece.repeated
    products = jnp.dot(hidden, piece.kernel, preferred_element_type=accumulator(hidden))
    return Logits(products, piece.bias, start + index, counted, softcap)


def _summarize(
    hidden: Array, kernel: Array, bias: Array | None, labels: Array, softcap: float | None
) -> Summary:
    def fold(state: Summary, piece: Piece) -> Summary:
        logits = _logits(hidden, piece, softcap)
        return logits.fold(state, labels[:, None], gather=piece.stripes == 1)

    return _each_piece(
        fold, Summary.start(hidden.shape[0], accumulator(hidden)), hidden, kernel, bias
    )


def _logit_gradient(hidden: Array, piece: Piece, tokens: Tokens, softcap: float | None) -> Array:
    return _logits(hidden, piece, softcap).gradient(Tokens(*(t[:, None] for t in tokens)))


def _rows(hidden: Array, is_used: Array) -> Array:
    """A token that the loss does not use has no effect, whatever it holds."""
    return jnp.where(is_used[..., None], hidden, 0).reshape(is_used.size, hidden.shape[-1])


def forward_with(
    summarize: Callable[..., Summary],
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    *,
    softcap: float | None,
) -> tuple[Array, tuple[Array, Array]]:
    rows = hidden.reshape(labels.size, hidden.shape[-1])
    summary = summarize(rows, kernel, bias, labels.ravel(), softcap)
    top, total, picked = (array.reshape(labels.shape) for array in summary)
    saved_top, total = saved_statistics(top, total)
    return checked_loss(top - picked + jnp.log(total), labels, kernel.shape[1]), (saved_top, total)


def used_tokens(kernel: Array, labels: Array, saved: tuple[Array, Array], dloss: Array) -> Tokens:
    """Flat `Tokens`, in which one whose loss is not used has no chance of any class."""
    dloss = checked_cotangent(dloss, labels, kernel.shape[1])
    is_used = dloss != 0
    top, share = jnp.where(is_used, saved[0], jnp.inf), jnp.where(is_used, 1 / saved[1], 0.0)
    return Tokens(*map(jnp.ravel, (labels, top, share, dloss)))


def backward_with(
    logit_gradient: Callable[..., Array],
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    saved: tuple[Array, Array],
    dloss: Array,
    *,
    softcap: float | None,
) -> tuple[Array, Array, Array | None, None]:
    tokens, wide = used_tokens(kernel, labels, saved, dloss), accumulator(hidden)
    rows = _rows(hidden, tokens.dloss.reshape(labels.shape) != 0)
    dot, stripes = functools.partial(jnp.dot, preferred_element_type=wide), _stripes(kernel)

    def visit(gradients: tuple[Any, ...], piece: Piece) -> tuple[Any, ...]:
        def put(whole: Array, part: Array) -> Array:
            part = _striped(part.astype(whole.dtype), stripes)
            return lax.dynamic_update_slice_in_dim(whole, part, piece.start, -1)

        drows, dkernel, dbias = gradients
        dlogits = logit_gradient(rows, piece, tokens, softcap)
        narrow = dlogits.astype(rows.dtype)
        return (
            drows + dot(narrow, piece.kernel.T),
            put(dkernel, dot(rows.T, narrow)),
            None if dbias is None else put(dbias, dlogits.sum(0, wide)),
        )

    dkernel = _striped(jnp.zeros(kernel.shape, kernel.dtype), stripes)
    dbias = None if bias is None else _striped(jnp.zeros(bias.shape, wide), stripes)
    start = jnp.zeros(rows.shape, wide), dkernel, dbias
    drows, *weights = _each_piece(visit, start, rows, kernel, bias)
    dkernel, dbias = jax.tree.map(lambda array: _joined(array, stripes), weights)
    return drows.reshape(hidden.shape), dkernel, dbias, None


forward = functools.partial(forward_with, _summarize)
backward = functools.partial(backward_with, _logit_gradient)


def differentiable(hidden: Array, kernel: Array, bias: Any, labels: Array, **attrs: Any) -> Any:
    clean = _rows(hidden, labels >= 0).reshape(hidden.shape)
    return forward(clean, kernel, bias, labels, **attrs)
