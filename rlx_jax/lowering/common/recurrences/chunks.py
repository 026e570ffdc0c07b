"""Running a recurrence a chunk of time at a time, keeping only the state at each chunk's start.

The backward goes through the chunks in reverse and runs each again. A step of zeros must leave the
state as it is, because that is how the last chunk is filled.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Weights = TypeVar("Weights", Array, None)


def chunking(steps: int, longest: int) -> tuple[int, int]:
    """Returns how many chunks cover `steps`, which may be symbolic, and their length."""
    length = min(longest, steps) if isinstance(steps, int) else longest
    return (steps + length - 1) // length, length


def pad_time(array: Any, steps: int) -> Any:
    """Pads the time axis with zeros, up to `steps`. None stays None."""
    if array is None or array.shape[1] == steps:
        return array
    return jnp.pad(array, [(0, 0), (0, steps - array.shape[1])] + [(0, 0)] * (array.ndim - 2))


@dataclasses.dataclass(frozen=True)
class Chunked:
    """A recurrence that is given by what it does to one chunk."""

    chunk: Callable[..., tuple[Array, Array]]
    """`(state, weights, *pieces)` gives the next state and a piece of the output. Floating-point
    pieces have the state's dtype, and the output is like the first sequence."""
    longest: int
    """The most steps in a chunk."""
    pull_back: Callable[..., tuple[Any, ...]] | None = None
    """`(dstate, dy, state, weights, *pieces)` gives the gradients of `chunk`'s arguments. Without
    it, they come from autodiff."""

    def forward(
        self, state: Array, weights: Array | None, *sequences: Any
    ) -> tuple[Array, Array, Array]:
        """Returns the output, the last state, and each chunk's first state as `[chunks, ...]`."""
        steps = sequences[0].shape[1]
        count, length = chunking(steps, self.longest)
        whole = [pad_time(sequence, count * length) for sequence in sequences]

        def step(carry: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], Array]:
            state, y = carry
            after, piece = self.chunk(state, weights, *_pieces(whole, start, length, state.dtype))
            return (after, _write_piece(y, piece, start)), state

        starts = jnp.arange(count, dtype=jnp.int32) * length
        # The output is written in place in the carry, so it keeps its `[batch, time, ...]` layout.
        (state, y), firsts = lax.scan(step, (state, jnp.zeros_like(whole[0])), starts)
        return y[:, :steps], state, firsts

    def backward(
        self, firsts: Array, dy: Array, dstate: Array, weights: Weights, *sequences: Array | None
    ) -> tuple[Array, Weights, list[Any]]:
        """Returns the gradients of the first state, the weights and the sequences."""
        steps, wide = dy.shape[1], firsts.dtype
        count, length = chunking(steps, self.longest)
        whole = [pad_time(sequence, count * length) for sequence in (dy, *sequences)]
        pull_back = self.pull_back or self._by_autodiff

        def step(carry: Any, inputs: tuple[Array, Array]) -> tuple[Any, None]:
            (dstate, dweights, gradients), (start, state) = carry, inputs
            dy, *pieces = _pieces(whole, start, length, wide)
            # Every chunk adds to the weights' gradient, and owns its piece of the sequences'.
            dstate, more, *parts = pull_back(dstate, dy, state, weights, *pieces)
            gradients = [_write_piece(*pair, start) for pair in zip(gradients, parts, strict=True)]
            return (dstate, jax.tree.map(jnp.add, dweights, more), gradients), None

        # An absent or integer sequence has no gradient.
        zeros = [jnp.zeros_like(array) if _is_real(array) else None for array in whole[1:]]
        carry = dstate.astype(wide), jax.tree.map(jnp.zeros_like, weights), zeros
        starts = jnp.arange(count, dtype=jnp.int32) * length
        (dstate, dweights, gradients), _ = lax.scan(step, carry, (starts, firsts), reverse=True)
        return dstate, dweights, [None if g is None else g[:, :steps] for g in gradients]

    def _by_autodiff(self, dstate: Array, dy: Array, *arguments: Array | None) -> tuple[Any, ...]:
        return jax.vjp(self.chunk, *arguments)[1]((dstate, dy))


def _is_real(array: Array | None) -> bool:
    return array is not None and jnp.issubdtype(array.dtype, jnp.floating)


def _pieces(
    arrays: Sequence[Array | None], start: Array, length: int, wide: DTypeLike
) -> list[Any]:
    """Cuts one chunk from each array, and widens those of floats."""

    def cut(array: Array) -> Array:
        piece = lax.dynamic_slice_in_dim(array, start, length, 1, allow_negative_indices=False)
        return piece.astype(wide) if _is_real(array) else piece

    return [None if array is None else cut(array) for array in arrays]


def _write_piece(array: Any, piece: Array, start: Array) -> Any:
    if array is None:
        return None
    piece = piece.astype(array.dtype)
    return lax.dynamic_update_slice_in_dim(array, piece, start, 1, allow_negative_indices=False)


def first_state(given: Array | None, shape: tuple[int, ...], wide: DTypeLike) -> Array:
    """Returns the given state in the dtype `wide`, or zeros if there is none."""
    return jnp.zeros(shape, wide) if given is None else given.astype(wide)


def last_state(state: Array, given: Array | None) -> Array:
    """Casts the state to the dtype that it came in, so that it can be a loop's carry."""
    return state if given is None else state.astype(given.dtype)


def matmul_nt(a: Array, b: Array) -> Array:
    """Returns `a @ b.mT`. XLA:CPU would carry out a transpose, which is slower than the matmul."""
    return jnp.einsum("...ik,...jk->...ij", a, b)


def matmul_tn(a: Array, b: Array) -> Array:
    """Returns `a.mT @ b`, likewise with no transpose."""
    return jnp.einsum("...ki,...kj->...ij", a, b)
