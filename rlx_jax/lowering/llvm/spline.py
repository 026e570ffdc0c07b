"""`spline_activation`, with channels along the lanes. A vector meets every bump in registers."""

from collections.abc import Iterator

from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.spline import FAR, Grid
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    exp,
    fma,
    loop,
    round_up,
    spans,
    splat,
    where,
)
from rlx_jax.lowering.llvm.row_loops import as_rows, each_row, each_row_with_sums
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like

_FEWEST_CHANNELS = 8


def slower_reason(launch: Launch, x: ShapeDtypeStruct, *_: object, grid: Grid) -> str | None:
    channels = x.shape[-1]
    return f"{channels} channels leave most lanes idle" if channels < _FEWEST_CHANNELS else None


def _each_bump(x: Value, count: int, grid: Grid) -> Iterator[tuple[Index, Value, Value]]:
    """Loops over the bumps, with the offset of `x` from each centre and the bump's value there."""
    place, centre = (x - grid.first) / grid.spacing, Variable(splat(0.0))
    place = where(abs(place) > FAR, FAR, place)
    for bump in loop(count):
        offset = place - centre.value
        yield bump, offset, exp(-offset * offset)
        centre.value += 1.0


def _activate(program: Program, x: Ref, heights: Ref, y: Ref, *, grid: Grid) -> None:
    for row in each_row(program, len(x), x.shape[1] * len(heights)):
        for span in spans(x.shape[1]):
            total = Variable(splat(0.0))
            for bump, _, value in _each_bump(x[row, span], len(heights), grid):
                total.value = fma(heights[bump, span], value, total.value)
            y[row, span] = total.value


def _differentiate(
    program: Program, x: Ref, heights: Ref, dy: Ref, dx: Ref, dheights: Ref, *, grid: Grid
) -> None:
    """Generates the backward. `dheights` has whole vectors for each bump."""
    flat = dheights.reshape(-1)
    for row, add in each_row_with_sums(program, len(x), len(flat), [flat]):
        for span in spans(x.shape[1]):
            total, seed = Variable(splat(0.0)), dy[row, span]
            for bump, offset, value in _each_bump(x[row, span], len(heights), grid):
                total.value = fma(heights[bump, span] * offset, value, total.value)
                add(Span(span.start + bump * dheights.shape[1]), [value * seed])
            dx[row, span] = total.value * seed * (-2 / grid.spacing)


def forward(launch: Launch, x: Array, coefficients: Array, *, grid: Grid) -> Array:
    rows, work = as_rows(x), x.size * coefficients.shape[1]
    (y,) = launch_kernel(
        launch, _activate, (rows, coefficients.T), [like(rows)], work=work, grid=grid
    )
    return y.reshape(x.shape)


def backward(
    launch: Launch, x: Array, coefficients: Array, dy: Array, *, grid: Grid
) -> tuple[Array, Array]:
    channels, bumps = coefficients.shape
    dx, dheights = launch_kernel(
        launch,
        _differentiate,
        (as_rows(x), coefficients.T, as_rows(dy)),
        (like(as_rows(x)), floats(bumps, round_up(channels, 16))),
        work=x.size * bumps,
        grid=grid,
    )
    return dx.reshape(x.shape), dheights[:, :channels].T


LOWERING = Lowering(forward, backward, slower_reason=slower_reason)
