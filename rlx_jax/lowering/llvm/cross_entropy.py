"""Softmax cross-entropy, with soft or integer labels. A row is read from memory once a pass."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import cross_entropy, rows
from rlx_jax.lowering.common.loss_terms import PLAIN, Terms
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


def slower_reason(
    launch: Launch, logits: ShapeDtypeStruct, labels: ShapeDtypeStruct, **_: object
) -> str | None:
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


def _summarize_row(logits: Ref, labels: Ref, row: Index, is_smoothed: bool) -> list[Operand]:
    """Returns the row's `cross_entropy.State`. A smoothed label has the mean gap for its mass."""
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
            return [*parts, gap * (1 / classes)] if is_smoothed else parts
        weights = labels[row, span]
        # A logit of -inf with no weight adds nothing, where `0 · inf` would be NaN.
        is_impossible = weights.equals(0.0) & line[span].equals(-math.inf)
        return [*parts, weights, where(is_impossible, 0.0, weights * gap)]

    likeliest, others, *more = sums_over(classes, terms, 4 if is_soft else 2 + is_smoothed)
    if is_soft:
        return [top, likeliest + others, *more]
    # The clamp keeps the read inside the row. `finish` deals with labels that are out of range.
    picked = line[minimum(maximum(labels[row], 0), classes - 1)]
    return [top, likeliest + others, more[0] if is_smoothed else 1.0, top - picked]


def _summarize(program: Program, logits: Ref, labels: Ref, *state: Ref, is_smoothed: bool) -> None:
    for row in each_row(program, len(logits), logits.shape[1]):
        for ref, value in zip(state, _summarize_row(logits, labels, row, is_smoothed), strict=True):
            ref[row] = value


def forward(
    launch: Launch, logits: Array, labels: Array, *, terms: Terms = PLAIN
) -> tuple[Any, cross_entropy.State]:
    operands = as_rows(logits), as_rows(labels) if labels.ndim == logits.ndim else labels.ravel()
    types = [floats(len(operands[0]))] * 4
    options = {"work": logits.size, "is_smoothed": bool(terms.smoothing)}
    state = launch_kernel(launch, _summarize, operands, types, **options)
    top, total, mass, gap = (part.reshape(logits.shape[:-1]) for part in state)
    if terms.smoothing:
        gap = cross_entropy.smooth_gap(gap, mass, labels, terms)
    return cross_entropy.finish((top, total, mass, gap), logits, labels, terms=terms)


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


def backward(launch: Launch, *inputs: Any, terms: Terms = PLAIN) -> tuple[Array, Array | None]:
    return cross_entropy.backward_with(_Rows(launch), *inputs, terms=terms, wanted=launch.wanted)


LOWERING = Lowering(forward, backward, slower_reason=slower_reason)
