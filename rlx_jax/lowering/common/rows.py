"""Passes along the rows of `[..., width]` arrays, which a backend may cut into pieces."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

Formula = Callable[..., Sequence[Array]]


class Rows(Protocol):
    """Gives a formula `(index, *matrices, *columns)` for one piece of some rows.

    `index` is each element's place in its row. It may pass the end, and the matrices hold garbage
    there. Matrices are widened to `wide`. Columns are `[...]` arrays, given a last axis of 1.
    """

    def fold(
        self,
        f: Formula,
        start: Sequence[float],
        matrices: Sequence[Array],
        columns: Sequence[Array],
        wide: np.dtype,
    ) -> Sequence[Array]:
        """Each row's state after `state = f(state, ...)` for every piece."""
        ...

    def map(
        self,
        f: Formula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        """The formula's results, as matrices."""
        ...


class PlainRows:
    """The passes in jnp, with a whole row as the only piece."""

    def fold(
        self,
        f: Formula,
        start: Sequence[float],
        matrices: Sequence[Array],
        columns: Sequence[Array],
        wide: np.dtype,
    ) -> Sequence[Array]:
        state = tuple(jnp.full((*matrices[0].shape[:-1], 1), value, wide) for value in start)
        return [column[..., 0] for column in f(state, *_whole(matrices, columns, wide))]

    def map(
        self,
        f: Formula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        results = f(*_whole(matrices, columns, wide))
        return [result.astype(dtype) for result, dtype in zip(results, dtypes, strict=True)]


def _whole(matrices: Sequence[Array], columns: Sequence[Array], wide: np.dtype) -> list[Any]:
    index = jnp.arange(matrices[0].shape[-1], dtype=jnp.int32)
    return [index, *(m.astype(wide) for m in matrices), *(c[..., None] for c in columns)]
