"""The arrays and options of an attention call."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.attention.plain_mask import PlainMask

LARGEST_HEAD = 256
"""The Pallas kernels take no head size above this."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The static options of a call."""

    scale: float
    before: int | None = None
    """A query at position p sees no key earlier than `p - before`."""
    after: int | None = None
    """A query at position p sees no key later than `p + after`. A causal call has 0."""
    softcap: float | None = None
    with_logsumexp: bool = False
    dropout_scale: float = 1.0
    """Multiplies the weights that dropout keeps. It counts only in a call that has `kept`."""
    plain: PlainMask | None = dataclasses.field(default=None, repr=False)
    """Makes masked keys count at their filled score, as in plain code. Only GPUs set it."""


class Operands(NamedTuple):
    """The operands of a call, whose axes `DIMS` names. All but the first three may be None.

    The fields hold whole arrays, their types, one tile of each, or a kernel's references to them.
    They are untyped because each backend knows which of these it has, and which are present.
    """

    query: Any
    key: Any
    value: Any
    bias: Any = None
    mask: Any = None
    query_lengths: Any = None
    key_lengths: Any = None
    offset: Any = None
    query_segments: Any = None
    key_segments: Any = None
    kept: Any = None
    """Dropout's mask, which is false where a weight becomes 0 after the softmax."""

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension, by its letter. The operands must be whole arrays."""
        shapes = (*self.query.shape, self.key.shape[1], self.value.shape[-1])
        return dict(zip("btkghse", shapes, strict=True))

    def too_wide(self) -> str | None:
        """Returns why the Pallas kernels cannot take this head size, or None if they can."""
        size = max(self.sizes["h"], self.sizes["e"])
        return f"takes head sizes up to {LARGEST_HEAD}, not {size}" if size > LARGEST_HEAD else None

    def is_masked(self, options: Options) -> bool:
        """Returns whether a mask or a window hides any key. Lengths and segments do not count."""
        return any(part is not None for part in (self.mask, options.before, options.after))

    def over_scores(self) -> "Operands":
        """Arranges every whole operand after the values so that it broadcasts against `SCORES`."""
        pairs = zip(self[3:], DIMS[3:], strict=True)
        return Operands(*self[:3], *(a if a is None else arrange(a, d, SCORES) for a, d in pairs))

    def clear_padding(self) -> "Operands":
        """Returns the whole operands with zeros in the padding of the queries, keys and values."""
        return self._replace(
            query=zero_padding(self.query, self.query_lengths),
            key=zero_padding(self.key, self.key_lengths),
            value=zero_padding(self.value, self.key_lengths),
        )


DIMS = Operands("btkgh", "bskh", "bske", "bkgts", "bkgts", "b", "b", "b", "bt", "bs", "bkgts")
"""Names the axes of each operand. They are the batch b, query position t, key position s, key head
k, query head g within its group, and the head sizes h and e. The bias, both masks and the offset
may have size 1 along any dimension."""
OUTPUT, ROWS, SCORES = "btkge", "bkgt", "bkgts"
"""These name the axes of the output, of a statistic that each query has, and of the scores."""


def arrange(array: Array, dims: str, to: str) -> Array:
    """Puts the axes named `dims` in the order `to`, with size 1 for those that it adds."""
    ordered = array.transpose([dims.index(dim) for dim in to if dim in dims])
    return jnp.expand_dims(ordered, [axis for axis, dim in enumerate(to) if dim not in dims])


def _within(lengths: Array, array: Array) -> Array:
    """Returns which entries of a `[batch, position, ...]` array are not padding."""
    inside = jnp.arange(array.shape[1], dtype=jnp.int32) < lengths[:, None]
    return jnp.expand_dims(inside, range(2, array.ndim))


def zero_padding(array: Array, lengths: Array | None) -> Array:
    """Returns the array with zeros in its padding, because a weight of 0 does not cancel a NaN."""
    return array if lengths is None else jnp.where(_within(lengths, array), array, 0)


def finite_padding(value: Array, lengths: Array | None) -> Array:
    """Returns the values that a query with no key averages.

    Those are all of them, the padding included, but a NaN or an infinity there counts as 0.
    """
    if lengths is None:
        return value
    return jnp.where(_within(lengths, value) | jnp.isfinite(value), value, 0)


def apply_dropout(weights: Array, kept: Array | None, options: Options) -> Array:
    """Returns the weights, or their gradient, after dropout. As in Flax, a NaN is not dropped."""
    if kept is None:
        return weights
    if options.plain and options.plain.selects:
        weights = jnp.where(kept, weights, 0.0)
    return weights * jnp.where(kept, weights.dtype.type(options.dropout_scale), 0)
