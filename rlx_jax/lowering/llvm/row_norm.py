"""RMS and layer norm, with their residual, adaptive and epilogue forms.

A row is read from memory once. Its further passes find it in the cache.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.norm_variants import with_adaptive_weights, with_residual
from rlx_jax.lowering.common.row_norm import RowNorm, Stats
from rlx_jax.lowering.contract import ANY_SIDES, Inlining, Launch, Lowering
from rlx_jax.lowering.llvm import chains
from rlx_jax.lowering.llvm.elementwise import GENERATED, Formula
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    fma,
    round_to,
    rsqrt,
    spans,
    sums_over,
)
from rlx_jax.lowering.llvm.row_loops import Add, as_rows, each_row, each_row_with_sums
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like

T = TypeVar("T")


def _apply_scale(values: Value, scale: Ref | None, span: Span, spec: RowNorm) -> Value:
    if not scale:
        return values
    return values * (scale[span] + spec.scale_offset if spec.scale_offset else scale[span])


def _output(x_hat: Value, scale: Ref | None, bias: Ref | None, span: Span, spec: RowNorm) -> Value:
    y = _apply_scale(x_hat, scale, span, spec)
    return y + bias[span] if bias else y


def _standardize(x: Value, stats: Sequence[Value]) -> Value:
    """Returns `x_hat`, given `[rstd]` or `[rstd, mean]`."""
    return (x - stats[1] if len(stats) > 1 else x) * stats[0]


def _statistics(x: Ref, spec: RowNorm) -> list[Value]:
    """Returns a row's `[rstd]`, or for layer norm its `[rstd, mean]`."""
    width = len(x)
    if not spec.center:
        (squares,) = sums_over(width, lambda span: [x[span] * x[span]], 1)
        return [rsqrt(squares / width + spec.epsilon)]
    # A plain mean is off by a few roundings, which a constant row would magnify by 1/√epsilon.
    rough = sums_over(width, lambda span: [x[span]], 1)[0] / width

    def moments(span: Span) -> list[Value]:
        rest = x[span] - rough
        return [rest, rest * rest]

    drift, square = (total / width for total in sums_over(width, moments, 2))
    # Rounding can leave the variance just below 0. `abs` mends that, and keeps a NaN.
    return [rsqrt(abs(square - drift * drift) + spec.epsilon), rough + drift]


class _Chains(NamedTuple, Generic[T]):
    """One value for the prologue, and one for the epilogue."""

    before: T
    after: T


def _input_row(
    program: Program,
    x: Ref,
    sides: list[Ref],
    row: Index,
    prologue: Formula | None,
    dtype: np.dtype,
) -> Ref:
    """Returns the row to normalise. A prologue's result stays in the cache, and is never stored."""
    if not prologue:
        return x[row]
    line = program.private(x.shape[1])
    for span in spans(x.shape[1]):
        (value,) = prologue(x[row, span], *chains.load_sides(sides, row, span))
        line[span] = round_to(value, dtype)  # So that it equals what XLA's path would normalise.
    return line


def _normalize(
    program: Program,
    x: Ref,
    addend: Ref | None,
    scale: Ref | None,
    bias: Ref | None,
    sides: _Chains[list[Ref]],
    y: Ref,
    total: Ref | None,
    saved: list[Ref],
    *,
    spec: RowNorm,
    formulas: _Chains[Formula | None],
    input_dtype: np.dtype,
) -> None:
    """Generates the forward. `saved` is empty if no backward will read the statistics."""
    rows, width = x.shape
    for row in each_row(program, rows, width):
        if addend and total:
            for span in spans(width):
                total[row, span] = x[row, span] + addend[row, span]
        # The sum is read back from where it was stored, so the norm sees it rounded.
        line = _input_row(program, total or x, sides.before, row, formulas.before, input_dtype)
        stats = _statistics(line, spec)
        for ref, stat in zip(saved, stats, strict=False):
            ref[row] = stat
        for span in spans(width):
            # This pass reads only the cache, so the next row can arrive from memory meanwhile.
            for ref in filter(None, (x, addend)):
                ref.prefetch(row + 1, span.start)
            value = _output(_standardize(line[span], stats), scale, bias, span, spec)
            if formulas.after:
                (value,) = formulas.after(value, *chains.load_sides(sides.after, row, span))
            y[row, span] = value


def _differentiate(
    program: Program,
    x: Ref,
    scale: Ref | None,
    bias: Ref | None,
    sides: _Chains[list[Ref]],
    saved: list[Ref],
    cotangent: Ref,
    dtotal: Ref | None,
    dx: Ref,
    dweights: list[Ref | None],
    dsides: _Chains[list[Ref | None]],
    *,
    spec: RowNorm,
    prologue: Formula | None,
    pull_backs: _Chains[Formula | None],
    input_dtype: np.dtype,
) -> None:
    """Makes two passes over each row: one for the means that `dx` needs, and one for `dx`."""
    rows, width = x.shape
    summed = [*dweights, *chains.summed_gradients([*dsides.after, *dsides.before])]

    def differentiate_row(row: Index, add: Add) -> None:
        stats = [ref[row] for ref in saved]
        line = _input_row(program, x, sides.before, row, prologue, input_dtype)
        # The first pass keeps the epilogue's gradient, so that the second need not redo it.
        dy = program.private(width) if pull_backs.after else cotangent[row]

        def terms(span: Span) -> list[Value]:
            x_hat = _standardize(line[span], stats)
            own, others = cotangent[row, span], []
            if pull_backs.after:
                y = _output(x_hat, scale, bias, span, spec)
                own, *others = pull_backs.after(own, y, *chains.load_sides(sides.after, row, span))
                dy[span] = own
                chains.store_gradients(dsides.after, row, span, others)
            # These go to the totals in the order of `summed`: scale, bias, and side inputs.
            add(span, [own * x_hat, own, *others, *[None] * len(dsides.before)])
            d_hat = _apply_scale(own, scale, span, spec)
            return [d_hat * x_hat, d_hat][: len(stats)]

        means = [total / width for total in sums_over(width, terms, len(stats))]
        for span in spans(width):
            for ref in filter(None, (x, cotangent, dtotal)):
                ref.prefetch(row + 1, span.start)
            x_hat = _standardize(line[span], stats)
            # These two lines are `common.row_norm.input_gradient`.
            gradient = fma(x_hat, -means[0], _apply_scale(dy[span], scale, span, spec))
            gradient = _standardize(gradient, [stats[0], *means[1:]])
            if pull_backs.before:
                inputs = x[row, span], *chains.load_sides(sides.before, row, span)
                gradient, *others = pull_backs.before(gradient, *inputs)
                chains.store_gradients(dsides.before, row, span, others)
                add(span, [*[None] * (len(summed) - len(others)), *others])
            dx[row, span] = gradient + dtotal[row, span] if dtotal else gradient

    for row, add in each_row_with_sums(program, rows, width, summed):
        differentiate_row(row, add)


def forward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    spec: RowNorm,
    addend: Array | None = None,
    prologue: Attached | None = None,
    epilogue: Attached | None = None,
) -> tuple[Array | tuple[Array, Array], Stats]:
    """Normalises the rows. With an `addend` it normalises the sum, and returns that too."""
    rows, ends = as_rows(x), (prologue, epilogue)
    y, total, stats = launch_kernel(
        launch,
        _normalize,
        (rows, as_rows(addend), scale, bias, _Chains(*map(chains.side_operands, ends))),
        (
            like(rows, epilogue.chain.dtype if epilogue else spec.dtype),
            None if addend is None else like(rows, jnp.result_type(x, addend)),
            [floats(len(rows))] * (launch.training * (1 + spec.center)),
        ),
        work=x.size,
        spec=spec,
        formulas=_Chains(*map(chains.formula, ends)),
        input_dtype=prologue.chain.dtype if prologue else x.dtype,
    )
    y, stats = y.reshape(x.shape), tuple(stat.reshape(x.shape[:-1]) for stat in stats)
    return y if total is None else (y, total.reshape(x.shape)), stats


def backward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    stats: Stats,
    dy: Array,
    *,
    spec: RowNorm,
    dtotal: Array | None = None,
    prologue: Attached | None = None,
    epilogue: Attached | None = None,
) -> tuple[Array | None, ...]:
    """Returns the gradients. `dtotal`, the cotangent of a residual sum, is added to the input's."""
    rows, ends = as_rows(x), (prologue, epilogue)
    sides = _Chains(*map(chains.side_operands, ends))
    split = 3 + len(sides.before)
    wanted = launch.wanted[3:split], launch.wanted[split:]
    dx, dweights, dsides = launch_kernel(
        launch,
        _differentiate,
        (rows, scale, bias, sides, [s.ravel() for s in stats], as_rows(dy), as_rows(dtotal)),
        (
            like(rows),
            [floats(x.shape[-1]) if is_wanted else None for is_wanted in launch.wanted[1:3]],
            _Chains(*map(chains.gradient_types, ends, wanted)),
        ),
        work=2 * x.size,
        spec=spec,
        prologue=chains.formula(prologue),
        pull_backs=_Chains(*(chains.formula(end, gradient=True) for end in ends)),
        input_dtype=prologue.chain.dtype if prologue else x.dtype,
    )
    before, after = map(chains.shape_gradients, ends, dsides)
    return dx.reshape(x.shape), *dweights, *before, *after


LOWERING = Lowering(
    forward, backward, inlining=Inlining(GENERATED, backward_sides=ANY_SIDES, takes_prologue=True)
)
RESIDUAL = with_residual(LOWERING, adds=True)
ADAPTIVE = with_adaptive_weights(LOWERING, divides_cores=False)
