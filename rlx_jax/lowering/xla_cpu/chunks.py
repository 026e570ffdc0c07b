"""Loops over pieces of large arrays that fit in the cache.

XLA:CPU writes to memory any elementwise product that two reductions share. Done a piece at a time,
that product never leaves the cache, and the large arrays are read once.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.contract import Launch

Totals = TypeVar("Totals")
Lines = TypeVar("Lines")

_ELEMENTS_PER_CORE = 2**15  # A piece grows with the cores, so that XLA can still share it out.
_LEAST_PIECES = 16  # With fewer, the arrays are in the cache anyway and a loop only costs.


def in_chunks(
    f: Callable[..., tuple[Totals, Lines]], arrays: Sequence[Array], axis: int, launch: Launch
) -> tuple[Totals, Lines]:
    """Evaluates `f(*arrays) -> (totals, lines)` on pieces cut along `axis`.

    Both results are pytrees. The pieces' totals are added and their lines concatenated.
    """
    length = arrays[0].shape[axis]
    elements = launch.config.size("elements_per_core", _ELEMENTS_PER_CORE) * launch.target.cores
    size = max(8, elements * length // arrays[0].size)
    count = length // size
    if count < _LEAST_PIECES:
        return f(*arrays)

    def piece(start: Array | int, size: int) -> tuple[Totals, Lines]:
        return f(
            *(
                lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
                for array in arrays
            )
        )

    def step(totals: Totals, start: Array) -> tuple[Totals, Lines]:
        more, lines = piece(start, size)
        return jax.tree.map(jnp.add, totals, more), lines

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: piece(0, size)[0]))
    totals, lines = lax.scan(step, zeros, jnp.arange(count) * size)
    lines = jax.tree.map(jnp.concatenate, lines)
    if rest := length % size:
        more, last = piece(length - rest, rest)
        totals = jax.tree.map(jnp.add, totals, more)
        lines = jax.tree.map(jnp.append, lines, last)
    return totals, lines
