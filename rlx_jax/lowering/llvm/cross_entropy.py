"""Softmax cross-entropy, with soft or integer labels. A row is read from memory once a pass."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import cross_entropy, rows
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.elementwise import Formula
from rlx_jax.lowering.llvm.language import (
    LOWEST,
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    exp,
    lane_max,
    maximum,
    minimum,
    spans,
    splat,
    sums_over,
    where,
)
from rlx_jax.lowering.llvm.language.values import Operand
from rlx_jax.lowering.llvm.row_loops import as_rows, each_row
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like

_FEWEST_CLASSES = 8


def slower_reason(launch: Launch, logits: ShapeDtypeStruct, labels: ShapeDtypeStruct) -> str | None:
    classes = logits.shape[-1]
    return f"rows of {classes} classes leave most lanes idle" if classes < _FEWEST_CLASSES else None


def highest(logits: Ref, count: Index) -> Value:
    """Returns the largest of a row's first `count` logits, clamped to be finite.

    It skips a NaN, which spoils the total instead.
    """
    top = Variable(splat(LOWEST))
    for span in spans(count):
        top.value = maximum(span.keep(logits[span], LOWEST), top.value)
    return minimum(lane_max(top.value), -LOWEST)


def _summarize_row(logits: Ref, labels: Ref, row: Index) -> list[Operand]:
    """Returns the row's `cross_entropy.State`."""
    line, classes, is_soft = logits[row], logits.shape[1], len(labels.shape) == 2
    top = highest(line, classes)

    def terms(span: Span) -> list[Value]:
        # `highest` brought this row into the cache, so the next can arrive meanwhile.
        logits.prefetch(row + 1, span.start, level=2)
        gap = top - line[span]
        # Beside the likeliest class's 1, a confident row's other terms would be rounded away.
        # So the two are summed apart.
        parts = [where(gap.equals(0.0), 1.0, 0.0), where(gap.equals(0.0), 0.0, exp(-gap))]
        if not is_soft:
            return parts
        weights = labels[row, span]
        # A logit of -inf with no weight adds nothing, where `0 · inf` would be NaN.
        is_impossible = weights.equals(0.0) & line[span].equals(-math.inf)
        return [*parts, weights, where(is_impossible, 0.0, weights * gap)]

    likeliest, others, *soft = sums_over(classes, terms, 4 if is_soft else 2)
    if is_soft:
        return [top, likeliest + others, *soft]
    # The clamp keeps the read inside the row. `finish` deals with labels that are out of range.
    picked = line[minimum(maximum(labels[row], 0), classes - 1)]
    return [top, likeliest + others, 1.0, top - picked]


def _summarize(program: Program, logits: Ref, labels: Ref, *state: Ref) -> None:
    for row in each_row(program, len(logits), logits.shape[1]):
        for ref, value in zip(state, _summarize_row(logits, labels, row), strict=True):
            ref[row] = value


def forward(launch: Launch, logits: Array, labels: Array) -> tuple[Array, cross_entropy.State]:
    operands = as_rows(logits), as_rows(labels) if labels.ndim == logits.ndim else labels.ravel()
    types = [floats(len(operands[0]))] * 4
    state = launch_kernel(launch, _summarize, operands, types, work=logits.size)
    return cross_entropy.finish([part.reshape(logits.shape[:-1]) for part in state], logits, labels)


def _map(
    program: Program, matrices: list[Ref], columns: list[Ref], *results: Ref, f: Formula
) -> None:
    height, width = matrices[0].shape
    for row in each_row(program, height, width):
        own = [column[row] for column in columns]
        for span in spans(width):
            values = f(span.indices, *(matrix[row, span] for matrix in matrices), *own)
            for result, value in zip(results, values, strict=True):
                result[row, span] = value


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Implements `common.rows.Rows` by generating the formula for one vector at a time."""

    launch: Launch

    def map(
        self,
        f: rows.Formula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        operands = list(map(as_rows, matrices)), [column.ravel() for column in columns]
        formula = Formula.of(f, jnp.int32, *[wide] * len(matrices), *(c.dtype for c in columns))
        types = [like(operands[0][0], dtype) for dtype in dtypes]
        results = launch_kernel(
            self.launch, _map, operands, types, work=matrices[0].size, f=formula
        )
        return [result.reshape(matrices[0].shape) for result in results]


def backward(
    launch: Launch, logits: Array, labels: Array, saved: cross_entropy.State, dloss: Array
) -> tuple[Array, Array | None]:
    return cross_entropy.backward_with(
        _Rows(launch), logits, labels, saved, dloss, wanted=launch.wanted
    )


LOWERING = Lowering(forward, backward, slower_reason=slower_reason)
