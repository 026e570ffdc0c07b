"""RMS and layer norm, which read a row once if it fits in registers, and else in strips."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.norm_variants import with_residual
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import strips
from rlx_jax.lowering.mosaic_gpu.strips import Slabs, Strip, as_rows, from_rows, unsupported_reason
from rlx_jax.lowering.pallas import Ref, like
from rlx_jax.policy.configs import grid

# These are the widest rows that compile without spilling registers.
_WIDEST_FORWARD = 4096
_WIDEST_BACKWARD = 2048

_BackwardRefs = tuple[Ref, Ref, Ref | None, Sequence[Ref]]
"""The references to `x`, `dy`, the scale and the statistics."""


def _pad_weight(weight: Array | None) -> Array | None:
    return None if weight is None else strips.pad(weight)


def _mean(features: int, widest: int, term: Callable[[Strip], Array]) -> Array:
    """Returns the mean of `term` over a row's features, which leaves out the row's padding."""

    def add(strip: Strip, total: Array) -> Array:
        values = term(strip)
        if features % strips.THREADS:
            # Padding reads as 0, but `term` may subtract a mean from it.
            values = strip.zero_from(values, features)
        return total + values.sum()

    length = features + -features % strips.THREADS
    return strips.fold_strips(length, widest, add, jnp.float32(0)) / features


def forward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    spec: RowNorm,
    addend: Array | None = None,
) -> tuple[Array | tuple[Array, Array], Stats]:
    """Normalises each row of `x` in a program, and in training also returns its statistics.

    With an `addend`, it normalises `x + addend` and returns that sum as a second output.
    """
    rows = as_rows(x)
    count, length = rows.shape
    # A row that fits gets a limit above its length, so it is one strip outside any loop.
    widest = _WIDEST_FORWARD + strips.THREADS if length <= _WIDEST_FORWARD else _WIDEST_BACKWARD

    def kernel(
        row: Array,
        x_ref: Ref,
        addend_ref: Ref | None,
        weight_refs: Sequence[Ref | None],
        y_ref: Ref,
        total_ref: Ref | None,
        stat_refs: Sequence[Ref],
    ) -> None:
        def load(strip: Strip) -> Array:
            if addend_ref is None or total_ref is None:
                return strip.load(x_ref, row)
            total = strip.load(x_ref, row) + strip.load(addend_ref, row)
            # The backward reads the sum as it was stored, so the forward must round it too.
            return total.astype(total_ref.dtype).astype(jnp.float32)

        # With no loop around it, a strip that is loaded once can serve every pass over the row.
        read = functools.cache(load) if length < widest else load

        def write(strip: Strip, _: None) -> None:
            values, weights = read(strip), map(strip.load_optional, weight_refs)
            strip.store(y_ref, row, values=formulas.output(values, stats, *weights, spec=spec))
            if total_ref is not None:
                strip.store(total_ref, row, values=values)

        stats = formulas.statistics(
            lambda f: _mean(x.shape[-1], widest, lambda s: f(read(s))), spec
        )
        strips.fold_strips(length, widest, write)
        # Outside training there are no references, and the statistics are dropped.
        for ref, stat in zip(stat_refs, stats, strict=False):
            ref[row] = stat

    y, total, stats = strips.launch_kernel(
        launch,
        kernel,
        [
            rows,
            None if addend is None else as_rows(addend),
            [_pad_weight(scale), _pad_weight(bias)],
        ],
        [
            like(rows, spec.dtype),
            None if addend is None else like(rows, jnp.result_type(x, addend)),
            [ShapeDtypeStruct((count,), jnp.float32)] * (1 + spec.center) * launch.training,
        ],
        name=f"{spec.name}_forward",
        grid=(count,),
    )
    y = from_rows(y, x.shape)
    outputs = y if total is None else (y, from_rows(total, x.shape))
    return outputs, tuple(stat.reshape(x.shape[:-1]) for stat in stats)


def _load_parts(
    refs: _BackwardRefs, row: Array, strip: Strip, spec: RowNorm
) -> tuple[Array, Array, Array]:
    """Returns a strip's normalised input `x_hat`, the cotangent `d_hat` of that, and `dy`."""
    x_ref, dy_ref, scale_ref, stat_refs = refs
    x_hat = formulas.standardize(strip.load(x_ref, row), [ref[row] for ref in stat_refs])
    dy = strip.load(dy_ref, row)
    return x_hat, formulas.apply_scale(dy, strip.load_optional(scale_ref), spec), dy


def _wide_row_means(launch: Launch, inputs: list[Any], features: int, spec: RowNorm) -> list[Array]:
    """Returns the row means that the input's gradient needs, for rows of several strips.

    A program of the backward sees only one strip of such a row, so it cannot form them itself.
    """
    count, length = inputs[0].shape

    def kernel(row: Array, refs: _BackwardRefs, mean_refs: Sequence[Ref]) -> None:
        def add(strip: Strip, totals: list[Array]) -> list[Array]:
            terms = formulas.gradient_terms(*_load_parts(refs, row, strip, spec)[:2], spec)
            return [total + term.sum() for total, term in zip(totals, terms, strict=True)]

        totals = strips.fold_strips(
            length, _WIDEST_BACKWARD, add, [jnp.float32(0)] * len(mean_refs)
        )
        for ref, total in zip(mean_refs, totals, strict=True):
            ref[row] = total / features

    types = [ShapeDtypeStruct((count,), jnp.float32)] * (1 + spec.center)
    name = f"{spec.name}_row_means"
    return strips.launch_kernel(launch, kernel, [inputs], [types], name=name, grid=(count,))[0]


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

    Each program writes one partial sum of each weight's gradient, and XLA adds those up.
    """
    features = x.shape[-1]
    inputs = [as_rows(x), as_rows(dy), _pad_weight(scale), [stat.ravel() for stat in stats]]
    count, length = inputs[0].shape
    slabs = Slabs.of(launch, count, length, _WIDEST_BACKWARD)
    means = _wide_row_means(launch, inputs, features, spec) if slabs.width < length else []

    def kernel(
        slab: Array,
        piece: Array,
        refs: _BackwardRefs,
        mean_refs: Sequence[Ref],
        dtotal_ref: Ref | None,
        dx_ref: Ref,
        partial_refs: Sequence[Ref | None],
    ) -> None:
        strip = slabs.strip(piece)

        def step(row: Array, totals: list[Array | None]) -> list[Array | None]:
            # Every term of a sum has `dy` as a factor. Its padding is zeros, so none needs a mask.
            x_hat, d_hat, dy = _load_parts(refs, row, strip, spec)
            # If this strip is the whole row, there is no earlier pass, and the means are formed
            # here.
            means = [ref[row] for ref in mean_refs] or [
                term.sum() / features for term in formulas.gradient_terms(x_hat, d_hat, spec)
            ]
            dx = formulas.input_gradient(x_hat, d_hat, refs[3][0][row], means)
            dx = dx if dtotal_ref is None else dx + strip.load(dtotal_ref, row)
            strip.store(dx_ref, row, values=dx)
            pairs = zip(totals, (dy * x_hat, dy), strict=True)
            return [None if total is None else total + term for total, term in pairs]

        zeros = [None if ref is None else strip.zeros() for ref in partial_refs]
        for ref, total in zip(partial_refs, slabs.fold_rows(slab, step, zeros), strict=True):
            if ref is not None and total is not None:
                strip.store(ref, slab, values=total)

    partial = ShapeDtypeStruct((slabs.grid[0], length), jnp.float32)
    dx, partials = strips.launch_kernel(
        launch,
        kernel,
        [inputs, means, None if dtotal is None else as_rows(dtotal)],
        [like(inputs[0], x.dtype), [partial if wanted else None for wanted in launch.wanted[1:]]],
        name=f"{spec.name}_backward",
        grid=slabs.grid,
    )
    dscale, dbias = (None if part is None else part.sum(0)[:features] for part in partials)
    return from_rows(dx, x.shape), dscale, dbias


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    configs=grid(programs_per_core=(2, 8)),
    inlining=Inlining(frozenset()),
)
RESIDUAL = with_residual(LOWERING, adds=True)
