"""RMS and layer norm, which read a row once if it fits in registers, and else in pieces."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.norm_variants import with_adaptive_weights, with_residual
from rlx_jax.lowering.common.numerics import moments, shifted_statistics
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_gpu.blocks import Block, Span, Tiling
from rlx_jax.lowering.mosaic_gpu.formulas import GENERATED, compute
from rlx_jax.lowering.mosaic_gpu.launching import THREADS, launch_kernel, unsupported_reason
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Line
from rlx_jax.lowering.pallas import Ref, like, untimed
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.configs import grid

# A thread can hold this many elements of a row without spilling registers.
_MOST_FORWARD = 64
_MOST_BACKWARD = 32
_PROGRAMS_PER_CORE = 4

_Refs = tuple[Ref, Ref, Ref | None, Sequence[Ref]]
"""A backward's references to `x`, `dy`, the scale and the statistics."""


def slower_reason(
    launch: Launch, x: ShapeDtypeStruct, *others: object, **attrs: object
) -> str | None:
    """Takes the norms of a training step whose rows it reads once, with full-width loads.

    For those, `rlx-jax compile` counts fewer launches and bytes in a whole step. JAX does not
    support Mosaic GPU on a T4, so there nothing is taken on trust.
    """
    width = x.shape[-1]
    is_read_once = width % 8 == 0 and width <= _MOST_BACKWARD * THREADS
    fills_gpu = x.size // width >= launch.resident_programs(1)
    is_clear = launch.training and is_read_once and fills_gpu
    return None if is_clear and launch.target.compute_capability >= 80 else untimed(launch)


class _Rows:
    """A block of whole rows. If they fit in registers, every pass over them shares one load."""

    def __init__(self, tiling: Tiling, rows: Span, load: Callable[[Block], Any]) -> None:
        self.tiling, self.rows, self.load = tiling, rows, load
        spans = tiling.across.spans() if tiling.holds_rows else []
        blocks = [tiling.block(rows, columns) for columns in spans]
        self.held = [(block, load(block)) for block in blocks]
        self.first = tiling.block(rows, tiling.across.span(0))

    def fold(self, step: Callable[[Block, Any, Any], Any], carry: Any = None) -> Any:
        """Repeats `carry = step(block, loaded, carry)` along the rows."""

        def loading(columns: Span, carry: Any) -> Any:
            block = self.tiling.block(self.rows, columns)
            return step(block, self.load(block), carry)

        for block, loaded in self.held:
            carry = step(block, loaded, carry)
        return carry if self.held else self.tiling.across.fold_all(loading, carry)

    def means(self, count: int, terms: Callable[..., Sequence[Array]], *lines: Line) -> list[Line]:
        """Returns the row means of the `count` results of `terms(loaded, *lines)`."""
        registers, features = self.tiling.registers, self.tiling.across.length

        def add(block: Block, loaded: Any, totals: list[Array]) -> list[Array]:
            pairs = zip(totals, compute(registers, terms, loaded, *lines), strict=True)
            return [total + block.without_overlap(term, ACROSS) for total, term in pairs]

        # The totals stay whole tiles, so threads need not exchange values until the end.
        totals = self.fold(add, [registers.full(0)] * count)
        return [Line(total.sum(ACROSS) / features, DOWN) for total in totals]


def _statistics(rows: _Rows, spec: RowNorm) -> Sequence[Line]:
    registers = rows.tiling.registers
    if not spec.center:
        (square,) = rows.means(1, lambda x: [x * x])
        return [compute(registers, lambda s: jax.lax.rsqrt(s + spec.epsilon), square)]
    # A plain mean is off by a few roundings, which a constant row would magnify by 1/√epsilon.
    (rough,) = rows.means(1, lambda x: [x])
    finish = functools.partial(shifted_statistics, epsilon=spec.epsilon)
    return compute(registers, finish, rough, *rows.means(2, moments, rough))


def _as_rows(array: Any) -> Any:
    return None if array is None else array.reshape(-1, array.shape[-1])


def forward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    spec: RowNorm,
    addend: Array | None = None,
    epilogue: Attached | None = None,
) -> tuple[Array | tuple[Array, Array], Stats]:
    """Normalises the rows of `x`, and in training also returns their statistics.

    With an `addend`, it normalises `x + addend` and returns that sum as a second output. An
    `epilogue` runs on the result before that is stored.
    """
    flat, (chain, sides) = _as_rows(x), epilogue or (None, ())
    # An addend, a mean and an epilogue need registers too, which leaves room for less.
    is_plain = epilogue is None and addend is None and not spec.center
    tiling = Tiling.of(launch, flat.shape, [x], _MOST_FORWARD // (1 if is_plain else 2))

    def output(x: Array, stats: Stats, weights: Sequence[Any], sides: Sequence[Array]) -> Array:
        y = formulas.output(x, stats, *weights, spec=spec)
        return chain.on_tiles(y, *sides) if chain else y

    def kernel(
        program: Array,
        x_ref: Ref,
        addend_ref: Ref | None,
        weight_refs: Sequence[Ref | None],
        side_refs: Sequence[Ref],
        y_ref: Ref,
        total_ref: Ref | None,
        stat_refs: Sequence[Ref],
    ) -> None:
        def load(block: Block) -> Array:
            if addend_ref is None or total_ref is None:
                return block.load(x_ref)
            # The backward reads the sum as it was stored, so the forward must round it too.
            total = (block.load(x_ref) + block.load(addend_ref)).astype(total_ref.dtype)
            return total.astype(jnp.float32)

        def normalize(span: Span, _: None) -> None:
            def write(block: Block, values: Array, _: None) -> None:
                others = block.per_column(weight_refs), block.sides(side_refs)
                block.store(y_ref, compute(tiling.registers, output, values, stats, *others))
                if total_ref is not None:
                    block.store(total_ref, values)

            rows = _Rows(tiling, span, load)
            stats = _statistics(rows, spec)
            rows.fold(write)
            # Outside training there are no references, and the statistics are dropped.
            for ref, stat in zip(stat_refs, stats, strict=False):
                rows.first.store_line(ref, line=stat)

        tiling.down.fold(program, normalize)

    y, total, stats = launch_kernel(
        launch,
        kernel,
        [flat, _as_rows(addend), [scale, bias], [_as_rows(s) if s.ndim > 1 else s for s in sides]],
        [
            like(flat, (chain or spec).dtype),
            None if addend is None else like(flat, jnp.result_type(x, addend)),
            [ShapeDtypeStruct(flat.shape[:1], jnp.float32)] * (1 + spec.center) * launch.training,
        ],
        name=f"{spec.name}_forward",
        grid=(tiling.down.programs,),
    )
    outputs = y.reshape(x.shape) if total is None else (y.reshape(x.shape), total.reshape(x.shape))
    return outputs, tuple(stat.reshape(x.shape[:-1]) for stat in stats)


def _load_parts(refs: _Refs, spec: RowNorm, block: Block) -> tuple[Array, Array, Array]:
    """Returns a tile's normalised input `x_hat`, the cotangent `d_hat` of that, and `dy`."""

    def parts(x: Array, dy: Array, scale: Array | None, stats: Stats) -> tuple[Array, ...]:
        return formulas.standardize(x, stats), formulas.apply_scale(dy, scale, spec), dy

    x, dy, scale, stats = refs
    loaded = block.load(x), block.load(dy), block.per_column(scale), block.per_row(stats)
    return compute(block.registers, parts, *loaded)


def _gradient_means(rows: _Rows, spec: RowNorm) -> list[Line]:
    return rows.means(
        1 + spec.center, lambda parts: formulas.gradient_terms(parts[0], parts[1], spec)
    )


def _wide_row_means(launch: Launch, tiling: Tiling, inputs: list[Any], spec: RowNorm) -> Any:
    """Returns the row means that the input's gradient needs, for rows that fit in no program."""

    def kernel(program: Array, refs: _Refs, mean_refs: Sequence[Ref]) -> None:
        def average(span: Span, _: None) -> None:
            rows = _Rows(tiling, span, functools.partial(_load_parts, refs, spec))
            for ref, mean in zip(mean_refs, _gradient_means(rows, spec), strict=True):
                rows.first.store_line(ref, line=mean)

        tiling.down.fold(program, average)

    types = [ShapeDtypeStruct((tiling.down.length,), jnp.float32)] * (1 + spec.center)
    options = {"name": f"{spec.name}_row_means", "grid": (tiling.down.programs,)}
    return launch_kernel(launch, kernel, [inputs], [types], **options)[0]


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
) -> Gradients:
    """Returns the gradients of `x`, the scale and the bias. `dtotal` is added to the first.

    Each program goes down a slab of rows, and writes one partial sum of each weight's gradient.
    XLA adds those up, which unlike atomics gives the same bits on every run.
    """
    inputs = [_as_rows(x), _as_rows(dy), scale, [stat.ravel() for stat in stats]]
    tiling = Tiling.of(launch, inputs[0].shape, [x], _MOST_BACKWARD, sums_down=True)
    means = [] if tiling.holds_rows else _wide_row_means(launch, tiling, inputs, spec)
    if tiling.holds_rows:
        tiling = dataclasses.replace(tiling, across=tiling.across.among(1))
    tiling = tiling.in_slabs(launch.resident_programs(_PROGRAMS_PER_CORE))
    registers = tiling.registers

    def kernel(
        slab: Array,
        piece: Array,
        refs: _Refs,
        mean_refs: Sequence[Ref],
        dtotal_ref: Ref | None,
        dx_ref: Ref,
        partial_refs: Sequence[Ref | None],
    ) -> None:
        load = functools.partial(_load_parts, refs, spec)

        def pull_back(block: Block, parts: Any, means: list[Line], sums: list[Any]) -> list[Any]:
            x_hat, d_hat, dy = parts
            rstd = block.per_row(refs[3][0])
            dx = compute(registers, formulas.input_gradient, x_hat, d_hat, rstd, means)
            block.store(dx_ref, dx if dtotal_ref is None else dx + block.load(dtotal_ref))
            pairs = zip(sums, (dy * x_hat, dy), strict=True)
            return [s if s is None else s + block.without_overlap(t, DOWN) for s, t in pairs]

        def sweep(spans: list[Span]) -> None:
            """Goes down the slab, in these columns: one piece of a wide row, or all of another."""

            def step(span: Span, sums: list[list[Any]]) -> list[list[Any]]:
                if tiling.holds_rows:
                    rows = _Rows(tiling, span, load)
                    held, own = rows.held, _gradient_means(rows, spec)
                else:
                    block = tiling.block(span, spans[0])
                    held, own = [(block, load(block))], block.per_row(mean_refs)
                return [pull_back(*tile, own, s) for tile, s in zip(held, sums, strict=True)]

            zeros = [None if ref is None else registers.full(0) for ref in partial_refs]
            totals = tiling.down.fold(slab, step, [zeros] * len(spans))
            for columns, sums in zip(spans, totals, strict=True):
                for ref, total in zip(partial_refs, sums, strict=True):
                    if ref is not None:
                        registers.store(ref.at[slab, columns.slice], Line(total.sum(DOWN), ACROSS))

        if tiling.holds_rows:
            sweep(tiling.across.spans())
        else:
            tiling.across.fold(piece, lambda columns, _: sweep([columns]))

    partial = ShapeDtypeStruct((tiling.down.programs, x.shape[-1]), jnp.float32)
    dx, partials = launch_kernel(
        launch,
        kernel,
        [inputs, means, _as_rows(dtotal)],
        [like(inputs[0]), [partial if wanted else None for wanted in launch.wanted[1:]]],
        name=f"{spec.name}_backward",
        grid=tiling.grid,
    )
    dscale, dbias = (None if part is None else part.sum(0) for part in partials)
    return dx.reshape(x.shape), dscale, dbias


def _why_not_adaptive(launch: Launch, x: Any, scale: Any, *others: Any, **attrs: Any) -> str | None:
    # It maps over the samples, which puts them on an axis of the grid that CUDA limits.
    samples, most = scale.size // scale.shape[-1], BACKENDS["mosaic_gpu"].mapped_limit or 0
    if samples > most:
        return f"takes up to {most:,} samples, not {samples:,}"
    return unsupported_reason(launch, x, scale, *others, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(programs_per_core=(2, 8)),
    inlining=Inlining(GENERATED),
)
RESIDUAL = with_residual(LOWERING, adds=True)
ADAPTIVE = dataclasses.replace(
    with_adaptive_weights(LOWERING), unsupported_reason=_why_not_adaptive
)
