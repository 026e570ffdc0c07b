"""Passes along the rows of `[..., width]` arrays, which a backend may cut into pieces."""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

Formula = Callable[..., Sequence[Array]]


class Rows(Protocol):
    """Gives a formula `(index, *matrices, *columns)` for one piece of some rows.

    `index` is each element's place in its row. It may pass the end, and the matrices hold garbage
    there. Matrices are widened to `wide`. Columns are `[...]` arrays, given a last axis of 1.
    """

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


class FoldingRows(Rows, Protocol):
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


class PlainRows:
    """`Rows` in jnp, with a whole row as the only piece."""

    def map(
        self,
        f: Formula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        index = jnp.arange(matrices[0].shape[-1], dtype=jnp.int32)
        results = f(index, *(m.astype(wide) for m in matrices), *(c[..., None] for c in columns))
        return [result.astype(dtype) for result, dtype in zip(results, dtypes, strict=True)]
