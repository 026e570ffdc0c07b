"""RMS and layer norm, with their residual, adaptive and epilogue forms.

A row is read from memory once. Its further passes find it in the cache.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.common.epilogue import Finished
from rlx_jax.lowering.common.norm_variants import Adaptive, Residual
from rlx_jax.lowering.common.row_norm import RowNorm, Stats
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm.elementwise import GENERATED, Formula, on_floats
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    fma,
    rsqrt,
    spans,
    sums_over,
)
from rlx_jax.lowering.llvm.row_loops import Add, as_rows, each_row, each_row_with_sums
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like


def _scaled(values: Value, scale: Ref | None, span: Span, spec: RowNorm) -> Value:
    if not scale:
        return values
    return values * (scale[span] + spec.scale_offset if spec.scale_offset else scale[span])


def _output(x_hat: Value, scale: Ref | None, bias: Ref | None, span: Span, spec: RowNorm) -> Value:
    y = _scaled(x_hat, scale, span, spec)
    return y + bias[span] if bias else y


def _normalized(x: Value, stats: Sequence[Value]) -> Value:
    return (x - stats[1] if len(stats) > 1 else x) * stats[0]


def _statistics(x: Ref, spec: RowNorm) -> list[Value]:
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
    return [rsqrt(abs(square - drift * drift) + spec.epsilon), rough + drift]


def _at(sides: Sequence[Ref], row: Index, span: Span) -> list[Value]:
    return [side[span] if len(side.shape) == 1 else side[row, span] for side in sides]


def _normalize(
    program: Program,
    x: Ref,
    addend: Ref | None,
    scale: Ref | None,
    bias: Ref | None,
    sides: list[Ref],
    y: Ref,
    total: Ref | None,
    saved: list[Ref],
    *,
    spec: RowNorm,
    epilogue: Formula | None,
) -> None:
    rows, width = x.shape
    for row in each_row(program, rows, width):
        if addend and total:
            for span in spans(width):
                total[row, span] = x[row, span] + addend[row, span]
        line = (total or x)[row]
        stats = _statistics(line, spec)
        for ref, stat in zip(saved, stats, strict=False):
            ref[row] = stat
        for span in spans(width):
            for ref in filter(None, (x, addend)):
                ref.prefetch(row + 1, span.start)
            value = _output(_normalized(line[span], stats), scale, bias, span, spec)
            y[row, span] = epilogue(value, *_at(sides, row, span))[0] if epilogue else value


def _differentiate(
    program: Program,
    x: Ref,
    scale: Ref | None,
    bias: Ref | None,
    sides: list[Ref],
    saved: list[Ref],
    cotangent: Ref,
    dtotal: Ref | None,
    dx: Ref,
    dweights: list[Ref | None],
    dsides: list[Ref],
    *,
    spec: RowNorm,
    pull_back: Formula | None,
) -> None:
    rows, width = x.shape
    summed = [*dweights, *(ref if len(ref.shape) == 1 else None for ref in dsides)]

    def differentiate_row(row: Index, add: Add) -> None:
        stats = [ref[row] for ref in saved]
        dy = program.private(width) if pull_back else cotangent[row]

        def terms(span: Span) -> list[Value]:
            x_hat = _normalized(x[row, span], stats)
            if pull_back:
                y = _output(x_hat, scale, bias, span, spec)
                own, *others = pull_back(cotangent[row, span], y, *_at(sides, row, span))
                dy[span] = own
                for ref, gradient in zip(dsides, others, strict=True):
                    if len(ref.shape) > 1:
                        ref[row, span] = gradient
            else:
                own, others = dy[span], []
            add(span, [own * x_hat, own, *others])
            d_hat = _scaled(own, scale, span, spec)
            return [d_hat * x_hat, d_hat][: len(stats)]

        means = [total / width for total in sums_over(width, terms, len(stats))]
        for span in spans(width):
            for ref in filter(None, (x, cotangent, dtotal)):
                ref.prefetch(row + 1, span.start)
            x_hat = _normalized(x[row, span], stats)
            gradient = fma(x_hat, -means[0], _scaled(dy[span], scale, span, spec))
            gradient = _normalized(gradient, [stats[0], *means[1:]])
            dx[row, span] = gradient + dtotal[row, span] if dtotal else gradient

    for row, add in each_row_with_sums(program, rows, width, summed):
        differentiate_row(row, add)


def _sides_as_rows(sides: Sequence[Array]) -> list[Array]:
    return [side if side.ndim == 1 else as_rows(side) for side in sides]


def forward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    spec: RowNorm,
    addend: Array | None = None,
    epilogue: Chain | None = None,
    sides: Sequence[Array] = (),
) -> tuple[Any, Stats]:
    """With an `addend` it normalises the sum, and returns that beside the result."""
    rows = as_rows(x)
    y, total, stats = launch_kernel(
        launch,
        _normalize,
        (rows, as_rows(addend), scale, bias, _sides_as_rows(sides)),
        (
            like(rows, epilogue.dtype if epilogue else spec.dtype),
            None if addend is None else like(rows, jnp.result_type(x, addend)),
            [floats(len(rows))] * (launch.training * (1 + spec.center)),
        ),
        work=x.size,
        spec=spec,
        epilogue=epilogue and _epilogue(epilogue, 1 + len(sides)),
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
    pull_back: Formula | None = None,
    sides: Sequence[Array] = (),
) -> tuple[Array | None, ...]:
    """`dtotal` is added to the input's gradient. With `pull_back`, `dy` is an epilogue's."""
    rows, flat_sides = as_rows(x), _sides_as_rows(sides)
    dx, dweights, dsides = launch_kernel(
        launch,
        _differentiate,
        (rows, scale, bias, flat_sides, [s.ravel() for s in stats], as_rows(dy), as_rows(dtotal)),
        (
            like(rows),
            [floats(x.shape[-1]) if is_wanted else None for is_wanted in launch.wanted[1:3]],
            [like(side, jnp.float32 if side.ndim == 1 else None) for side in flat_sides],
        ),
        work=2 * x.size,
        spec=spec,
        pull_back=pull_back,
    )
    dsides = [gradient.reshape(side.shape) for gradient, side in zip(dsides, sides, strict=True)]
    return dx.reshape(x.shape), *dweights, *dsides


@functools.lru_cache(maxsize=256)
def _epilogue(chain: Chain, inputs: int) -> Formula:
    return on_floats(chain.on_chip, inputs)


@functools.lru_cache(maxsize=256)
def _pull_back(chain: Chain, *dtypes: Any) -> Formula | None:
    """From the cotangent and the chain's inputs to their gradients, if that can be generated.

    It differentiates the user's own steps, since `on_chip` leaves out their `stop_gradient`s.
    """
    formula = Formula.of(lambda dy, *inputs: jax.vjp(chain, *inputs)[1](dy), chain.dtype, *dtypes)
    return None if formula.lacking else formula


class _Finished(Finished):
    """Its backward also runs the epilogue's derivative inside the kernel."""

    def remark(self, launch: Launch, *operands: Any, chain: Chain, **attrs: Any) -> str | None:
        if not launch.wanted:
            return super().remark(launch, chain=chain)
        if _pull_back(chain, attrs["spec"].dtype, *(side.dtype for side in operands[3:])):
            return None
        return "XLA differentiates the epilogue, as the kernel lacks a step of that"

    def backward(self, *arguments: Any, spec: RowNorm, chain: Chain, **_: Any) -> tuple[Any, ...]:
        launch, x, scale, bias, *sides, stats, dy = arguments
        if formula := _pull_back(chain, spec.dtype, *(side.dtype for side in sides)):
            return backward(
                launch, x, scale, bias, stats, dy, spec=spec, pull_back=formula, sides=sides
            )
        return super().backward(*arguments, spec=spec, chain=chain)


RESIDUAL = Residual(forward, backward, fuses=True)
ADAPTIVE = Adaptive(forward, backward, divides_cores=False)
FINISHED = _Finished(forward, backward, GENERATED)
