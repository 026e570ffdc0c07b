"""Passes along the rows of `[..., width]` arrays, which a backend may cut into pieces."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.lowering.contract import Launch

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


@dataclasses.dataclass(frozen=True)
class OnRows:
    """The native that a backend's `Rows` make of a module's `forward_with` and `backward_with`."""

    formulas: Any
    rows: Callable[[Launch, str], Rows]
    """From a launch and a name for its kernels."""
    name: str
    drawback: Callable[..., str | None] | None = None
    refusal: Callable[..., str | None] | None = None

    def forward(self, launch: Launch, *operands: Any, **attrs: Any) -> Any:
        return self.formulas.forward_with(self.rows(launch, self.name), *operands, **attrs)

    def backward(self, launch: Launch, *inputs: Any, **attrs: Any) -> Any:
        rows = self.rows(launch, self.name)
        return self.formulas.backward_with(rows, *inputs, wanted=launch.wanted, **attrs)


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
