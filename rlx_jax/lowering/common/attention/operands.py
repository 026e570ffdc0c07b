"""The arrays and options of an attention call."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

LARGEST_HEAD = 256
"""That a Pallas kernel takes."""


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    before: int | None = None
    """A query at position p sees no key earlier than `p - before`."""
    after: int | None = None
    """Nor any later than `p + after`. A causal call has 0."""
    softcap: float | None = None
    with_logsumexp: bool = False


class Operands(NamedTuple):
    """Whole arrays, one tile of each, or a kernel's references to them. See `DIMS`."""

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

    @property
    def sizes(self) -> dict[str, Any]:
        """The size of each dimension of whole arrays."""
        shapes = (*self.query.shape, self.key.shape[1], self.value.shape[-1])
        return dict(zip("btkghse", shapes, strict=True))

    def too_wide(self) -> str | None:
        size = max(self.sizes["h"], self.sizes["e"])
        return f"takes head sizes up to {LARGEST_HEAD}, not {size}" if size > LARGEST_HEAD else None

    def over_scores(self) -> "Operands":
        """Whole arrays, with all after the values arranged like `SCORES`."""
        pairs = zip(self[3:], DIMS[3:], strict=True)
        return Operands(*self[:3], *(a if a is None else arrange(a, d, SCORES) for a, d in pairs))

    def cleaned(self) -> "Operands":
        """Whole arrays, with zeros for their padding."""
        return self._replace(
            query=unpadded(self.query, self.query_lengths),
            key=unpadded(self.key, self.key_lengths),
            value=unpadded(self.value, self.key_lengths),
        )


DIMS = Operands("btkgh", "bskh", "bske", "bkgts", "bkgts", "b", "b", "b", "bt", "bs")
"""Batch, query position t, key position s, key head k, query head g of its group, and the head
sizes h and e. The bias, the mask and the offset may have size 1 along any dimension."""
OUTPUT, ROWS, SCORES = "btkge", "bkgt", "bkgts"


def arrange(array: Array, dims: str, to: str) -> Array:
    """Puts the axes named `dims` in the order `to`, with size 1 for those that it adds."""
    ordered = array.transpose([dims.index(dim) for dim in to if dim in dims])
    return jnp.expand_dims(ordered, [axis for axis, dim in enumerate(to) if dim not in dims])


def _within(lengths: Array, array: Array) -> Array:
    """Which entries of a `[batch, position, ...]` array are not padding."""
    inside = jnp.arange(array.shape[1], dtype=jnp.int32) < lengths[:, None]
    return jnp.expand_dims(inside, range(2, array.ndim))


def unpadded(array: Array, lengths: Array | None) -> Array:
    """With zeros for padding, because a weight of 0 does not cancel a NaN."""
    return array if lengths is None else jnp.where(_within(lengths, array), array, 0)


def finite_padding(value: Array, lengths: Array | None) -> Array:
    """The values that a query with no key averages: all of them, but for NaNs in the padding."""
    if lengths is None:
        return value
    return jnp.where(_within(lengths, value) | jnp.isfinite(value), value, 0)
