"""Passes along rows, with a program for each row, and the cross-entropy that is built on them."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from rlx_jax.lowering.common import cross_entropy
from rlx_jax.lowering.common.rows import Formula, on_rows
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu import strips
from rlx_jax.lowering.mosaic_gpu.strips import Strip
from rlx_jax.lowering.pallas import Ref
from rlx_jax.policy.configs import grid

_WIDEST = 2048  # Each thread gets 16 elements of a strip.

_InputRefs = tuple[Sequence[Ref], Sequence[Ref]]
"""The references to a pass's matrices, and to its columns."""


class StripRows:
    """Implements `common.rows.FoldingRows`. A piece is a strip, and a column is a scalar."""

    def __init__(self, launch: Launch, name: str) -> None:
        self.launch, self.name = launch, name
        self.widest = launch.config.size("strip_width", _WIDEST)

    def fold(
        self,
        f: Formula,
        start: Sequence[float],
        matrices: Sequence[Array],
        columns: Sequence[Array],
        wide: np.dtype,
    ) -> Sequence[Array]:
        inputs, (count, length) = _cut(matrices, columns)

        def kernel(row: Array, refs: _InputRefs, state_refs: Sequence[Ref]) -> None:
            def step(strip: Strip, state: list[Array]) -> list[Array]:
                # A formula gives its results an axis of size 1, but the loop carries scalars.
                return [value.reshape(()) for value in f(state, *_load(refs, row, strip))]

            # The state covers all the strips so far, so the row is read only once.
            state = strips.fold_strips(length, self.widest, step, list(map(jnp.float32, start)))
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

        def kernel(row: Array, refs: _InputRefs, result_refs: Sequence[Ref]) -> None:
            def step(strip: Strip, _: None) -> None:
                for ref, values in zip(result_refs, f(*_load(refs, row, strip)), strict=True):
                    strip.store(ref, row, values=values)

            strips.fold_strips(length, self.widest, step)

        types = [ShapeDtypeStruct((count, length), dtype) for dtype in dtypes]
        (results,) = strips.launch_kernel(
            self.launch, kernel, [inputs], [types], name=f"{self.name}_map", grid=(count,)
        )
        return [strips.from_rows(result, matrices[0].shape) for result in results]


def _cut(
    matrices: Sequence[Array], columns: Sequence[Array]
) -> tuple[tuple[list[Array], list[Array]], tuple[int, ...]]:
    """Returns the padded matrices with the flat columns, and the shape of those matrices."""
    rows = list(map(strips.as_rows, matrices))
    return (rows, [column.ravel() for column in columns]), rows[0].shape


def _load(refs: _InputRefs, row: Array, strip: Strip) -> list[Array]:
    """Returns a formula's arguments for one strip: the index, the matrices and the columns."""
    return [strip.index, *(strip.load(ref, row) for ref in refs[0]), *(ref[row] for ref in refs[1])]


def _highest(top: Array, logits: Array) -> Array:
    """Returns the largest of `top` and the logits, found among integers that sort as they do.

    Mosaic's maximum of floats needs an instruction that a T4 lacks.
    """

    def flip(bits: Array) -> Array:
        # A negative float's bits grow as it falls, so all but the sign are inverted. Doing that
        # again restores them.
        return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)

    best = flip(flip(lax.bitcast_convert_type(logits, jnp.int32)).max())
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
