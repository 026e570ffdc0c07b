"""Running a recurrence a chunk of time at a time, keeping only the state at each chunk's start.

The backward goes through the chunks in reverse and runs each again. A step of zeros must leave the
state as it is, because that is how the last chunk is filled.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def chunking(steps: Any, longest: int) -> tuple[Any, int]:
    """How many chunks cover `steps`, and their length."""
    length = min(longest, steps) if isinstance(steps, int) else longest
    return (steps + length - 1) // length, length


def padded(array: Any, steps: Any) -> Any:
    if array is None or array.shape[1] == steps:
        return array
    return jnp.pad(array, [(0, 0), (0, steps - array.shape[1])] + [(0, 0)] * (array.ndim - 2))


@dataclasses.dataclass(frozen=True)
class Chunked:
    chunk: Callable[..., tuple[Array, Array]]
    """`(state, weights, *pieces)` gives the next state and a piece of the output. Floating-point
    pieces have the state's dtype, and the output is like the first sequence."""
    longest: int
    pull_back: Callable[..., tuple[Any, ...]] | None = None
    """`(dstate, dy, state, weights, *pieces)` gives the gradients of `chunk`'s arguments. Without
    it, they come from autodiff."""

    def forward(self, state: Array, weights: Any, *sequences: Any) -> tuple[Array, Array, Array]:
        """The output, the last state, and each chunk's first state as `[chunks, ...]`."""
        steps = sequences[0].shape[1]
        count, length = chunking(steps, self.longest)
        whole = [padded(sequence, count * length) for sequence in sequences]

        def step(carry: Any, start: Array) -> tuple[Any, Array]:
            state, y = carry
            after, piece = self.chunk(state, weights, *_pieces(whole, start, length, state.dtype))
            return (after, _placed(y, piece, start)), state

        starts = jnp.arange(count, dtype=jnp.int32) * length
        (state, y), firsts = lax.scan(step, (state, jnp.zeros_like(whole[0])), starts)
        return y[:, :steps], state, firsts

    def backward(
        self, firsts: Array, dy: Array, dstate: Array, weights: Any, *sequences: Any
    ) -> tuple[Array, Any, list[Any]]:
        """The gradients of the first state, the weights and the sequences."""
        steps, wide = dy.shape[1], firsts.dtype
        count, length = chunking(steps, self.longest)
        whole = [padded(sequence, count * length) for sequence in (dy, *sequences)]
        pull_back = self.pull_back or self._by_autodiff

        def step(carry: Any, inputs: Any) -> tuple[Any, None]:
            (dstate, dweights, gradients), (start, state) = carry, inputs
            dy, *pieces = _pieces(whole, start, length, wide)
            dstate, more, *parts = pull_back(dstate, dy, state, weights, *pieces)
            gradients = [_placed(*pair, start) for pair in zip(gradients, parts, strict=True)]
            return (dstate, jax.tree.map(jnp.add, dweights, more), gradients), None

        zeros = [jnp.zeros_like(array) if _is_real(array) else None for array in whole[1:]]
        carry = dstate.astype(wide), jax.tree.map(jnp.zeros_like, weights), zeros
        starts = jnp.arange(count, dtype=jnp.int32) * length
        (dstate, dweights, gradients), _ = lax.scan(step, carry, (starts, firsts), reverse=True)
        return dstate, dweights, [None if g is None else g[:, :steps] for g in gradients]

    def _by_autodiff(self, dstate: Array, dy: Array, *arguments: Any) -> tuple[Any, ...]:
        return jax.vjp(self.chunk, *arguments)[1]((dstate, dy))


def _is_real(array: Any) -> bool:
    return array is not None and jnp.issubdtype(array.dtype, jnp.floating)


def _pieces(arrays: Sequence[Any], start: Array, length: int, wide: Any) -> list[Any]:
    def cut(array: Array) -> Array:
        piece = lax.dynamic_slice_in_dim(array, start, length, 1, allow_negative_indices=False)
        return piece.astype(wide) if _is_real(array) else piece

    return [None if array is None else cut(array) for array in arrays]


def _placed(array: Any, piece: Any, start: Array) -> Any:
    if array is None:
        return None
    piece = piece.astype(array.dtype)
    return lax.dynamic_update_slice_in_dim(array, piece, start, 1, allow_negative_indices=False)


def first_state(given: Array | None, shape: tuple[Any, ...], wide: Any) -> Array:
    return jnp.zeros(shape, wide) if given is None else given.astype(wide)


def last_state(state: Array, given: Array | None) -> Array:
    """It keeps the dtype that it came in, so that it can be a loop's carry."""
    return state if given is None else state.astype(given.dtype)


def of_rows(a: Array, b: Array) -> Array:
    """`a @ b.mT`. XLA:CPU would carry out the transpose, which takes longer than the product."""
    return jnp.einsum("...ik,...jk->...ij", a, b)


def of_columns(a: Array, b: Array) -> Array:
    """`a.mT @ b`."""
    return jnp.einsum("...ki,...kj->...ij", a, b)
