"""RMS and layer norm on blocks of whole rows."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.norm_variants import with_adaptive_weights, with_residual
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.common.tile_functions import ARITHMETIC
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked, load


class _Rows:
    """Cuts arrays into blocks of rows."""

    def __init__(self, launch: Launch, x: Array) -> None:
        self.width = x.shape[-1]
        self.count = x.size // self.width
        self.height = blocks.block_rows(launch, self.count, self.width)
        self.blocks = pl.cdiv(self.count, self.height)

    def matrix(self, array: Array | None) -> Blocked | None:
        return None if array is None else self._matrix(array.reshape(self.count, self.width))

    def new_matrix(self, dtype: Any) -> Blocked:
        return self._matrix(ShapeDtypeStruct((self.count, self.width), dtype))

    def weight(self, array: Array | None) -> Blocked | None:
        return None if array is None else Blocked(array[None], (1, self.width), lambda i: (0, 0))

    def stat(self, array: Array) -> Blocked:
        """Statistics lie along the lanes: as a column, each would be padded to 128 numbers."""
        padded = jnp.pad(array.ravel(), (0, self.blocks * self.height - self.count))
        return self._line(padded.reshape(self.blocks, 1, self.height))

    def new_stat(self) -> Blocked:
        return self._line(ShapeDtypeStruct((self.blocks, 1, self.height), jnp.float32))

    def new_total(self) -> Blocked:
        return Blocked(
            ShapeDtypeStruct((1, self.width), jnp.float32), (1, self.width), lambda i: (0, 0)
        )

    def _matrix(self, array: Any) -> Blocked:
        return Blocked(array, (self.height, self.width), lambda i: (i, 0))

    def _line(self, array: Any) -> Blocked:
        return Blocked(array, (None, *array.shape[1:]), lambda i: (i, 0, 0))


def unsupported_reason(launch: Launch, x: Any, *others: Any, **attrs: Any) -> str | None:
    return blocks.too_wide(launch, x.shape[-1])


def slower_reason(launch: Launch, x: Any, *others: Any, **attrs: Any) -> str | None:
    return blocks.costly_dtype(x) or blocks.costly_size("a width", x.shape[-1], blocks.LANES)


def forward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    spec: RowNorm,
    addend: Array | None = None,
    epilogue: Attached | None = None,
) -> tuple[Any, Stats]:
    """With an `addend`, it normalises `x + addend` and returns that sum as a second output.

    An `epilogue` runs on the result before that is stored.
    """
    chain, sides = epilogue or (None, ())

    def kernel(x_ref: Any, addend_ref: Any, scale_ref: Any, bias_ref: Any, *refs: Any) -> None:
        side_refs, y_ref, total_ref, stat_refs = refs
        x = x_ref[...].astype(jnp.float32)
        if addend_ref is not None:
            total_ref[...] = total = (x + load(addend_ref)).astype(total_ref.dtype)
            x = total.astype(jnp.float32)
        stats = formulas.statistics(lambda f: f(x).mean(1, keepdims=True), spec)
        y = formulas.output(x, stats, load(scale_ref), load(bias_ref), spec)
        if chain is not None:
            y = chain.on_tiles(y, *(ref[...].astype(jnp.float32) for ref in side_refs))
        y_ref[...] = y.astype(y_ref.dtype)
        for ref, stat in zip(stat_refs, stats, strict=False):
            ref[...] = stat.T

    rows = _Rows(launch, x)
    y, total, stats = blocks.launch_kernel(
        launch,
        kernel,
        [
            rows.matrix(x),
            rows.matrix(addend),
            rows.weight(scale),
            rows.weight(bias),
            [rows.matrix(side) if side.ndim > 1 else rows.weight(side) for side in sides],
        ],
        [
            rows.new_matrix((chain or spec).dtype),
            None if addend is None else rows.new_matrix(jnp.result_type(x, addend)),
            [rows.new_stat()] * (1 + spec.center) * launch.training,
        ],
        name=f"{spec.name}_forward",
        grid=(rows.blocks,),
    )
    outputs = y.reshape(x.shape) if total is None else (y.reshape(x.shape), total.reshape(x.shape))
    return outputs, tuple(s.ravel()[: rows.count].reshape(x.shape[:-1]) for s in stats)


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
    def kernel(x_ref: Any, dy_ref: Any, scale_ref: Any, stat_refs: Any, *refs: Any) -> None:
        dtotal_ref, dx_ref, total_refs = refs
        stats, dy = [ref[...].T for ref in stat_refs], dy_ref[...].astype(jnp.float32)
        x_hat = formulas.normalized(x_ref[...].astype(jnp.float32), stats)
        d_hat = formulas.scaled(dy, load(scale_ref), spec)
        means = [
            term.mean(1, keepdims=True) for term in formulas.gradient_terms(x_hat, d_hat, spec)
        ]
        dx = formulas.input_gradient(x_hat, d_hat, stats[0], means)
        dx_ref[...] = (
            dx if dtotal_ref is None else dx + dtotal_ref[...].astype(jnp.float32)
        ).astype(dx_ref.dtype)
        for ref, term in zip(total_refs, (dy * x_hat, dy), strict=True):
            if ref is not None:
                blocks.add_column_sums(ref, term, pl.program_id(0), rows.count)

    rows = _Rows(launch, x)
    total = rows.new_total()
    dx, totals = blocks.launch_kernel(
        launch,
        kernel,
        [
            rows.matrix(x),
            rows.matrix(dy),
            rows.weight(scale),
            [rows.stat(s) for s in stats],
            rows.matrix(dtotal),
        ],
        [rows.new_matrix(x.dtype), [total if wanted else None for wanted in launch.wanted[1:]]],
        name=f"{spec.name}_backward",
        grid=(rows.blocks,),
        accumulates=True,
    )
    dscale, dbias = (None if total is None else total[0] for total in totals)
    return dx.reshape(x.shape), dscale, dbias


def _adaptive_slower_reason(
    launch: Launch, x: Any, scale: Any, *others: Any, **attrs: Any
) -> str | None:
    return slower_reason(launch, x) or blocks.costly_size("a row count", x.size // scale.size, 8)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=blocks.ROW_CONFIGS,
    inlining=Inlining(ARITHMETIC),
)
RESIDUAL = with_residual(LOWERING, adds=True)
ADAPTIVE = dataclasses.replace(
    with_adaptive_weights(LOWERING), slower_reason=_adaptive_slower_reason
)
