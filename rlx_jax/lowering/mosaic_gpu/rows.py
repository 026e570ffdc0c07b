"""Passes along rows, a row a program, and the native that needs no more."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from rlx_jax.lowering.common import cross_entropy
from rlx_jax.lowering.common.rows import Formula, on_rows
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu import strips
from rlx_jax.lowering.mosaic_gpu.strips import Strip
from rlx_jax.policy.configs import grid

_WIDEST = 2048


class StripRows:
    """See `common.rows.FoldingRows`. A piece is a strip of one row, and a column is a scalar."""

    def __init__(self, launch: Launch, name: str) -> None:
        self.launch, self.name, self.widest = (
            launch,
            name,
            launch.config.size("strip_width", _WIDEST),
        )

    def fold(
        self,
        f: Formula,
        start: Sequence[float],
        matrices: Sequence[Array],
        columns: Sequence[Array],
        wide: np.dtype,
    ) -> Sequence[Array]:
        inputs, (count, length) = _cut(matrices, columns)

        def kernel(row: Array, refs: Any, state_refs: Any) -> None:
            def step(strip: Strip, state: Any) -> Any:
                return [value.reshape(()) for value in f(state, *_load(refs, row, strip))]

            state = strips.along(length, self.widest, step, list(map(jnp.float32, start)))
            for ref, value in zip(state_refs, state, strict=True):
                ref[row] = value

        types = [ShapeDtypeStruct((count,), wide)] * len(start)
        (state,) = strips.launch_kernel(
            self.launch, kernel, [inputs], [types], name=f"{self.name}_fold", grid=(count,)
        )
        return [column.reshape(matrices[0].shape[:-1]) for column in state]

    def map(
        self,
        f: Formula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        inputs, (count, length) = _cut(matrices, columns)

        def kernel(row: Array, refs: Any, result_refs: Any) -> None:
            def step(strip: Strip, _: None) -> None:
                for ref, values in zip(result_refs, f(*_load(refs, row, strip)), strict=True):
                    strip.store(ref, row, values=values)

            strips.along(length, self.widest, step)

        types = [ShapeDtypeStruct((count, length), dtype) for dtype in dtypes]
        (results,) = strips.launch_kernel(
            self.launch, kernel, [inputs], [types], name=f"{self.name}_map", grid=(count,)
        )
        return [strips.unpadded(result, matrices[0].shape) for result in results]


def _cut(matrices: Sequence[Array], columns: Sequence[Array]) -> tuple[Any, tuple[int, int]]:
    rows = list(map(strips.as_rows, matrices))
    return (rows, [column.ravel() for column in columns]), rows[0].shape


def _load(refs: Any, row: Array, strip: Strip) -> list[Array]:
    return [strip.index, *(strip.load(ref, row) for ref in refs[0]), *(ref[row] for ref in refs[1])]


def _highest(top: Array, logits: Array) -> Array:
    """By way of integers that sort as the floats do: a T4 lacks Mosaic's maximum of floats."""

    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)

    best = flipped(flipped(lax.bitcast_convert_type(logits, jnp.int32)).max())
    best = lax.bitcast_convert_type(best, jnp.float32)
    return jnp.where(best > top, best, top)


def _cross_entropy_forward(launch: Launch, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    rows = StripRows(launch, "cross_entropy")
    return cross_entropy.forward_with(rows, *operands, highest=_highest)


CROSS_ENTROPY = dataclasses.replace(
    on_rows(cross_entropy, StripRows, "cross_entropy", grid(strip_width=(1024, 4096))),
    forward=_cross_entropy_forward,
    unsupported_reason=strips.unsupported_reason,
)
