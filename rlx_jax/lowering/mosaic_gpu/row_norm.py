"""RMS and layer norm. A row that fits in registers is read once; a wider one is read in strips."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.norm_variants import with_residual
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import strips
from rlx_jax.lowering.mosaic_gpu.strips import Slabs, Strip, as_rows, unpadded, unsupported_reason
from rlx_jax.lowering.pallas import like
from rlx_jax.policy.configs import grid

# The widest rows that compile without spilling registers.
_WIDEST_FORWARD = 4096
_WIDEST_BACKWARD = 2048


def _mean(features: int, widest: int, term: Callable[[Strip], Array]) -> Array:
    def add(strip: Strip, total: Array) -> Array:
        values = term(strip)
        return (
            total + (strip.masked(values, features) if features % strips.THREADS else values).sum()
        )

    length = features + -features % strips.THREADS
    return strips.along(length, widest, add, jnp.float32(0)) / features


def forward(
    launch: Launch, x: Array, scale: Any, bias: Any, *, spec: RowNorm, addend: Array | None = None
) -> tuple[Any, Stats]:
    """With an `addend`, it normalises `x + addend` and returns that sum as a second output."""
    rows = as_rows(x)
    count, length = rows.shape
    widest = _WIDEST_FORWARD + strips.THREADS if length <= _WIDEST_FORWARD else _WIDEST_BACKWARD

    def kernel(row: Array, x_ref: Any, addend_ref: Any, weight_refs: Any, *refs: Any) -> None:
        y_ref, total_ref, stat_refs = refs

        def load(strip: Strip) -> Array:
            if addend_ref is None:
                return strip.load(x_ref, row)
            total = strip.load(x_ref, row) + strip.load(addend_ref, row)
            return total.astype(total_ref.dtype).astype(jnp.float32)

        read = functools.cache(load) if length < widest else load

        def write(strip: Strip, _: None) -> None:
            values, weights = read(strip), map(strip.load, weight_refs)
            strip.store(y_ref, row, values=formulas.output(values, stats, *weights, spec=spec))
            if total_ref is not None:
                strip.store(total_ref, row, values=values)

        stats = formulas.statistics(
            lambda f: _mean(x.shape[-1], widest, lambda s: f(read(s))), spec
        )
        strips.along(length, widest, write)
        for ref, stat in zip(stat_refs, stats, strict=False):
            ref[row] = stat

    y, total, stats = strips.launch_kernel(
        launch,
        kernel,
        [rows, as_rows(addend), [strips.padded(scale), strips.padded(bias)]],
        [
            like(rows, spec.dtype),
            None if addend is None else like(rows, jnp.result_type(x, addend)),
            [ShapeDtypeStruct((count,), jnp.float32)] * (1 + spec.center) * launch.training,
        ],
        name=f"{spec.name}_forward",
        grid=(count,),
    )
    y = unpadded(y, x.shape)
    outputs = y if total is None else (y, unpadded(total, x.shape))
    return outputs, tuple(stat.reshape(x.shape[:-1]) for stat in stats)


def _parts(refs: Any, row: Array, strip: Strip, spec: RowNorm) -> tuple[Array, Array, Array]:
    """`x_hat`, `d_hat` and `dy`."""
    x_ref, dy_ref, scale_ref, stat_refs = refs
    x_hat = formulas.normalized(strip.load(x_ref, row), [ref[row] for ref in stat_refs])
    dy = strip.load(dy_ref, row)
    return x_hat, formulas.scaled(dy, strip.load(scale_ref), spec), dy


def _wide_row_means(launch: Launch, inputs: Any, features: int, spec: RowNorm) -> list[Array]:
    """The means that the input's gradient needs, for rows of several strips."""
    count, length = inputs[0].shape

    def kernel(row: Array, refs: Any, mean_refs: Any) -> None:
        def add(strip: Strip, totals: list[Array]) -> list[Array]:
            terms = formulas.gradient_terms(*_parts(refs, row, strip, spec)[:2], spec)
            return [total + term.sum() for total, term in zip(totals, terms, strict=True)]

        totals = strips.along(length, _WIDEST_BACKWARD, add, [jnp.float32(0)] * len(mean_refs))
        for ref, total in zip(mean_refs, totals, strict=True):
            ref[row] = total / features

    types = [ShapeDtypeStruct((count,), jnp.float32)] * (1 + spec.center)
    name = f"{spec.name}_row_means"
    return strips.launch_kernel(launch, kernel, [inputs], [types], name=name, grid=(count,))[0]


def backward(
    launch: Launch,
    x: Array,
    scale: Any,
    bias: Any,
    stats: Stats,
    dy: Array,
    *,
    spec: RowNorm,
    dtotal: Array | None = None,
) -> Gradients:
    """The cotangent's padding is zeros, so no sum needs a mask. XLA adds the slabs' sums."""
    features = x.shape[-1]
    inputs = [as_rows(x), as_rows(dy), strips.padded(scale), [stat.ravel() for stat in stats]]
    count, length = inputs[0].shape
    slabs = Slabs.of(launch, count, length, _WIDEST_BACKWARD)
    means = _wide_row_means(launch, inputs, features, spec) if slabs.width < length else []

    def kernel(slab: Array, piece: Array, refs: Any, mean_refs: Any, *others: Any) -> None:
        (dtotal_ref, dx_ref, partial_refs), strip = others, slabs.strip(piece)

        def step(row: Array, totals: list[Any]) -> list[Any]:
            x_hat, d_hat, dy = _parts(refs, row, strip, spec)
            means = [ref[row] for ref in mean_refs] or [
                term.sum() / features for term in formulas.gradient_terms(x_hat, d_hat, spec)
            ]
            dx = formulas.input_gradient(x_hat, d_hat, refs[3][0][row], means)
            dx = dx if dtotal_ref is None else dx + strip.load(dtotal_ref, row)
            strip.store(dx_ref, row, values=dx)
            pairs = zip(totals, (dy * x_hat, dy), strict=True)
            return [None if total is None else total + term for total, term in pairs]

        zeros = [None if ref is None else strip.zeros() for ref in partial_refs]
        for ref, total in zip(partial_refs, slabs.down(slab, step, zeros), strict=True):
            if ref is not None:
                strip.store(ref, slab, values=total)

    partial = ShapeDtypeStruct((slabs.grid[0], length), jnp.float32)
    dx, partials = strips.launch_kernel(
        launch,
        kernel,
        [inputs, means, as_rows(dtotal)],
        [like(inputs[0], x.dtype), [partial if wanted else None for wanted in launch.wanted[1:]]],
        name=f"{spec.name}_backward",
        grid=slabs.grid,
    )
    dscale, dbias = (None if part is None else part.sum(0)[:features] for part in partials)
    return unpadded(dx, x.shape), dscale, dbias


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    configs=grid(programs_per_core=(2, 8)),
    inlining=Inlining(frozenset()),
)
RESIDUAL = with_residual(LOWERING, adds=True)
