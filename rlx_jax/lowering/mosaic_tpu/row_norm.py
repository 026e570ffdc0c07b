"""RMS and layer norm on blocks of whole rows, so that each row is read once."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.norm_variants import with_adaptive_weights, with_residual
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.common.tile_functions import ARITHMETIC
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked, load, load_optional
from rlx_jax.lowering.pallas import ArrayOrType, Ref


class _Rows:
    """Cuts a norm's arrays into blocks of rows. The `new_` methods describe outputs."""

    def __init__(self, launch: Launch, x: Array) -> None:
        self.width = x.shape[-1]
        self.count = x.size // self.width
        self.height = blocks.block_rows(launch, self.count, self.width)
        self.halves = blocks.Halves(self.count, self.height)
        self.blocks = self.halves.blocks

    def matrix(self, array: Array | None) -> Blocked | None:
        return None if array is None else self._matrix(array.reshape(self.count, self.width))

    def new_matrix(self, dtype: DTypeLike) -> Blocked:
        return self._matrix(ShapeDtypeStruct((self.count, self.width), dtype))

    def weight(self, array: Array | None) -> Blocked | None:
        return None if array is None else Blocked(array[None], (1, self.width), lambda *_: (0, 0))

    def stat(self, array: Array) -> Blocked:
        """Cuts a statistic that has a number for each row."""
        # A block's numbers lie along the lanes. In a column, each would be padded to 128.
        padded = jnp.pad(array.ravel(), (0, self.blocks * self.height - self.count))
        return self._line(padded.reshape(self.blocks, 1, self.height))

    def new_stat(self) -> Blocked:
        return self._line(ShapeDtypeStruct((self.blocks, 1, self.height), jnp.float32))

    def new_total(self) -> Blocked:
        """Returns a sum over the rows for each half, to which each of its grid steps adds."""
        sums = ShapeDtypeStruct((self.halves.grid[0], 1, self.width), jnp.float32)
        return Blocked(sums, (None, 1, self.width), lambda half, _: (half, 0, 0))

    def _matrix(self, array: ArrayOrType) -> Blocked:
        return Blocked(array, (self.height, self.width), lambda *at: (self._block(*at), 0))

    def _line(self, array: ArrayOrType) -> Blocked:
        return Blocked(array, (None, *array.shape[1:]), lambda *at: (self._block(*at), 0, 0))

    def _block(self, *place: Array) -> Array:
        """Returns the block at a place in the forward's grid, or in the backward's two halves."""
        return self.halves.block(*place) if len(place) == 2 else place[0]


def unsupported_reason(
    launch: Launch, x: ShapeDtypeStruct, *others: object, **attrs: object
) -> str | None:
    return blocks.width_unsupported_reason(launch, x.shape[-1])


def slower_reason(
    launch: Launch, x: ShapeDtypeStruct, *others: object, **attrs: object
) -> str | None:
    shape = blocks.size_slower_reason("a width", x.shape[-1], blocks.LANES)
    return blocks.dtype_slower_reason(x) or shape or blocks.floor_slower_reason(x)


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
    chain, sides = epilogue or (None, ())

    def kernel(
        x_ref: Ref,
        addend_ref: Ref | None,
        scale_ref: Ref | None,
        bias_ref: Ref | None,
        side_refs: Sequence[Ref],
        y_ref: Ref,
        total_ref: Ref | None,
        stat_refs: Sequence[Ref],
    ) -> None:
        x = load(x_ref)
        if addend_ref is not None and total_ref is not None:
            # The backward reads the sum as it was stored, so the forward must round it too.
            total_ref[...] = total = (x + load(addend_ref)).astype(total_ref.dtype)
            x = total.astype(jnp.float32)
        stats = formulas.statistics(lambda f: f(x).mean(1, keepdims=True), spec)
        y = formulas.output(x, stats, load_optional(scale_ref), load_optional(bias_ref), spec)
        if chain is not None:
            y = chain.on_tiles(y, *map(load, side_refs))
        y_ref[...] = y.astype(y_ref.dtype)
        # Outside training there are no references, and the statistics are dropped.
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
    """Returns the gradients of `x`, the scale and the bias. `dtotal` is added to the first."""

    def kernel(
        x_ref: Ref,
        dy_ref: Ref,
        scale_ref: Ref | None,
        stat_refs: Sequence[Ref],
        dtotal_ref: Ref | None,
        dx_ref: Ref,
        total_refs: Sequence[Ref | None],
    ) -> None:
        stats, dy = [ref[...].T for ref in stat_refs], load(dy_ref)
        x_hat = formulas.standardize(load(x_ref), stats)
        d_hat = formulas.apply_scale(dy, load_optional(scale_ref), spec)
        means = [
            term.mean(1, keepdims=True) for term in formulas.gradient_terms(x_hat, d_hat, spec)
        ]
        dx = formulas.input_gradient(x_hat, d_hat, stats[0], means)
        dx_ref[...] = (dx if dtotal_ref is None else dx + load(dtotal_ref)).astype(dx_ref.dtype)
        # The weights' gradients are summed in VMEM from block to block, so a half runs in order.
        for ref, term in zip(total_refs, (dy * x_hat, dy), strict=True):
            if ref is not None:
                rows.halves.add_column_sums(ref, term, pl.program_id(0), pl.program_id(1))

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
        grid=rows.halves.grid,
        accumulates=True,
    )
    dscale, dbias = (None if total is None else total.sum((0, 1)) for total in totals)
    return dx.reshape(x.shape), dscale, dbias


def _adaptive_slower_reason(
    launch: Launch, x: ShapeDtypeStruct, scale: ShapeDtypeStruct, *others: object, **attrs: object
) -> str | None:
    # Each sample is normalised as a matrix of its own, whose rows lie along the sublanes.
    rows = x.size // scale.size
    return slower_reason(launch, x) or blocks.size_slower_reason("a row count", rows, 8)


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
