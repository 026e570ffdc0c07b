"""Passes along the rows of `[..., width]` arrays, which a backend may cut into pieces."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.policy.configs import Config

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
        """Returns the formula's results, as matrices of `dtypes`."""
        ...


class FoldingRows(Rows, Protocol):
    """`Rows` that can also reduce each row, a piece at a time."""

    def fold(
        self,
        f: Formula,
        start: Sequence[float],
        matrices: Sequence[Array],
        columns: Sequence[Array],
        wide: np.dtype,
    ) -> Sequence[Array]:
        """Returns each row's state after `state = f(state, ...)` has run for every piece."""
        ...


class Formulas(Protocol):
    """A module that computes a kernel with any backend's `Rows`."""

    def forward_with(self, rows: Any, /, *operands: Any, **attrs: Any) -> Any: ...

    def backward_with(self, rows: Any, /, *inputs: Any, **attrs: Any) -> Any: ...


def on_rows(
    formulas: Formulas,
    rows: Callable[[Launch, str], Rows],
    name: str,
    configs: tuple[Config, ...] = (),
) -> Lowering:
    """Returns the native that a backend's `rows` make of some formulas. Profiles show `name`."""

    def forward(launch: Launch, *operands: Array | None, **attrs: object) -> Any:
        return formulas.forward_with(rows(launch, name), *operands, **attrs)

    def backward(launch: Launch, *inputs: object, **attrs: object) -> Any:
        return formulas.backward_with(rows(launch, name), *inputs, wanted=launch.wanted, **attrs)

    return Lowering(forward, backward, configs=configs)


class PlainRows:
    """Implements `Rows` in jnp, with a whole row as the only piece."""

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
