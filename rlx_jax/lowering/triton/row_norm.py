"""RMS and layer norm, which read a row once if it fits in registers, and else in pieces."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.norm_variants import with_adaptive_weights, with_residual
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.contract import Inlining, Launch, Lowering, no_reason
from rlx_jax.lowering.pallas import Index, Ref
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import TILE_ELEMENTS, Tile, span
from rlx_jax.policy.configs import grid

# These are the widest rows that compile without spilling registers.
_WIDEST_FORWARD = 16384
_WIDEST_BACKWARD = 8192


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """How a `[rows, features]` array is cut into tiles of `height` by `width`."""

    height: int
    width: int
    blocks: int
    """The number of tiles down the rows."""
    pieces: int
    """The number of tiles across a row."""

    @classmethod
    def of(cls, launch: Launch, x: Array, widest: int) -> "_Tiling":
        """Returns a tiling in which a row of up to `widest` features is one piece."""
        rows, features = x.shape
        width = pl.next_power_of_2(features) if features <= widest else TILE_ELEMENTS
        # With few rows the tiles get shorter, so that enough programs remain to fill the GPU.
        share = pl.next_power_of_2(pl.cdiv(rows, launch.resident_programs(2)))
        height = max(1, min(launch.config.size("tile_elements", TILE_ELEMENTS) // width, share))
        return cls(height, width, pl.cdiv(rows, height), pl.cdiv(features, width))

    @property
    def warps(self) -> int:
        return tiles.warps_for(self.height * self.width)

    def tile(self, block: Index, piece: Index) -> Tile:
        return Tile(span(block, self.height), span(piece, self.width))


def _load_weight(ref: Ref | None, tile: Tile) -> Array | None:
    return None if ref is None else tile.load_for_columns(ref)


def _as_rows(array: Array | None) -> Array | None:
    return None if array is None else array.reshape(-1, array.shape[-1])


def _load_per_row(refs: Sequence[Ref], tile: Tile) -> list[Array]:
    """Loads vectors that have an entry for each row, as columns."""
    return [tiles.load_line(ref, tile.rows)[:, None] for ref in refs]


def slower_reason(
    launch: Launch, x: ShapeDtypeStruct, *weights: object, spec: RowNorm, **attrs: object
) -> str | None:
    if not launch.training and not spec.center and x.shape[-1] <= _WIDEST_FORWARD:
        return "without a backward, XLA's RMS norm is already one kernel that reads x once"
    return None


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
    flat = x.reshape(-1, x.shape[-1])
    rows, features = flat.shape
    # An epilogue's side inputs and temporaries need registers too, which leaves room for less.
    tiling = _Tiling.of(launch, flat, _WIDEST_FORWARD if epilogue is None else TILE_ELEMENTS)

    def kernel(
        x_ref: Ref,
        addend_ref: Ref | None,
        weight_refs: Sequence[Ref | None],
        side_refs: Sequence[Ref],
        y_ref: Ref,
        total_ref: Ref | None,
        stat_refs: Sequence[Ref],
    ) -> None:
        def load(tile: Tile) -> Array:
            if addend_ref is None or total_ref is None:
                return tile.load(x_ref)
            total = tile.load(x_ref) + tile.load(addend_ref)
            # The backward reads the sum as it was stored, so the forward must round it too.
            return total.astype(total_ref.dtype).astype(jnp.float32)

        block = pl.program_id(0)
        # A row of one piece stays in registers. A wider one is loaded again for each pass.
        held = load(tiling.tile(block, 0)) if tiling.pieces == 1 else None

        def read(tile: Tile) -> Array:
            return load(tile) if held is None else held

        def row_mean(f: Callable[[Array], Array]) -> Array:
            def term(piece: Index) -> Array:
                tile = tiling.tile(block, piece)
                # Padding reads as 0, but `f` may subtract a mean from it.
                return tile.zero_outside(x_ref, f(read(tile)))

            return tiles.accumulate(tiling.pieces, term).sum(1)[:, None] / features

        def write(piece: Index) -> None:
            tile = tiling.tile(block, piece)
            values, weights = read(tile), (_load_weight(ref, tile) for ref in weight_refs)
            y = formulas.output(values, stats, *weights, spec=spec)
            if chain is not None:
                others = (
                    tile.load(r) if r.ndim > 1 else tile.load_for_columns(r) for r in side_refs
                )
                y = chain.on_tiles(y, *others)
            tile.store(y_ref, y)
            if total_ref is not None:
                tile.store(total_ref, values)

        stats = formulas.statistics(row_mean, spec)
        tiles.accumulate(tiling.pieces, write)
        # Outside training there are no references, and the statistics are dropped.
        for ref, stat in zip(stat_refs, stats, strict=False):
            tiles.store_line(ref, span(block, tiling.height), values=stat.sum(1))

    stat_types = [ShapeDtypeStruct((rows,), jnp.float32)] * (1 + spec.center) * launch.training
    total_type = (
        None if addend is None else ShapeDtypeStruct(flat.shape, jnp.result_type(x, addend))
    )
    y, total, stats = tiles.launch_kernel(
        launch,
        kernel,
        [flat, _as_rows(addend), [scale, bias], [_as_rows(s) if s.ndim > 1 else s for s in sides]],
        [ShapeDtypeStruct(flat.shape, (chain or spec).dtype), total_type, stat_types],
        name=f"{spec.name}_forward",
        programs=tiling.blocks,
        warps=tiling.warps,
    )
    outputs = y.reshape(x.shape) if total is None else (y.reshape(x.shape), total.reshape(x.shape))
    return outputs, tuple(stat.reshape(x.shape[:-1]) for stat in stats)


def _wide_row_means(
    launch: Launch, tiling: _Tiling, inputs: list[Any], spec: RowNorm
) -> list[Array]:
    """Returns the row means that the input's gradient needs, for rows of several tiles.

    A program of the backward sees only one piece of such a row, so it cannot form them itself.
    """
    rows, features = inputs[0].shape

    def kernel(
        x_ref: Ref,
        dy_ref: Ref,
        scale_ref: Ref | None,
        stat_refs: Sequence[Ref],
        mean_refs: Sequence[Ref],
    ) -> None:
        block = pl.program_id(0)
        first = tiling.tile(block, 0)
        stats = _load_per_row(stat_refs, first)

        def terms(piece: Index) -> list[Array]:
            tile = tiling.tile(block, piece)
            x_hat = formulas.standardize(tile.load(x_ref), stats)
            d_hat = formulas.apply_scale(tile.load(dy_ref), _load_weight(scale_ref, tile), spec)
            return [
                tile.zero_outside(x_ref, t) for t in formulas.gradient_terms(x_hat, d_hat, spec)
            ]

        for ref, total in zip(mean_refs, tiles.accumulate(tiling.pieces, terms), strict=True):
            tiles.store_line(ref, first.rows, values=total.sum(1) / features)

    types = [ShapeDtypeStruct((rows,), jnp.float32)] * (1 + spec.center)
    options = {"name": f"{spec.name}_row_means", "programs": tiling.blocks, "warps": tiling.warps}
    return tiles.launch_kernel(launch, kernel, inputs, [types], **options)[0]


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

    Each program goes down a slab of many rows, and writes one partial sum of each weight's
    gradient. XLA adds the partial sums, which unlike atomics gives the same bits on every run.
    """
    features = x.shape[-1]
    inputs = [x.reshape(-1, features), dy.reshape(-1, features), scale, [s.ravel() for s in stats]]
    tiling = _Tiling.of(launch, inputs[0], _WIDEST_BACKWARD)
    means = _wide_row_means(launch, tiling, inputs, spec) if tiling.pieces > 1 else []
    # There are only as many slabs as fill the GPU, because each one writes a partial sum.
    per_core = max(1, 2 * TILE_ELEMENTS // (tiling.height * tiling.width))
    steps = pl.cdiv(tiling.blocks, pl.cdiv(launch.resident_programs(per_core), tiling.pieces))
    slabs = pl.cdiv(tiling.blocks, steps)

    def kernel(
        x_ref: Ref,
        dy_ref: Ref,
        scale_ref: Ref | None,
        stat_refs: Sequence[Ref],
        mean_refs: Sequence[Ref],
        dtotal_ref: Ref | None,
        dx_ref: Ref,
        partial_refs: Sequence[Ref | None],
    ) -> None:
        slab, piece = tiles.unravel_program(slabs, tiling.pieces)
        columns = span(piece, tiling.width)
        scale = _load_weight(scale_ref, tiling.tile(slab, piece))

        def step(index: Index) -> list[Array | None]:
            tile = Tile(span(slab * steps + index, tiling.height), columns)
            stats, dy = _load_per_row(stat_refs, tile), tile.load(dy_ref)
            # Centring makes the padding non-zero, so it is cleared before it enters any sum.
            x_hat = tile.zero_outside(x_ref, formulas.standardize(tile.load(x_ref), stats))
            d_hat = formulas.apply_scale(dy, scale, spec)
            means = _load_per_row(mean_refs, tile) or [
                term.sum(1)[:, None] / features
                for term in formulas.gradient_terms(x_hat, d_hat, spec)
            ]
            dx = formulas.input_gradient(x_hat, d_hat, stats[0], means)
            tile.store(dx_ref, dx if dtotal_ref is None else dx + tile.load(dtotal_ref))
            pairs = zip(partial_refs, (dy * x_hat, dy), strict=True)
            return [None if ref is None else term for ref, term in pairs]

        for ref, total in zip(partial_refs, tiles.accumulate(steps, step), strict=True):
            if ref is not None and total is not None:
                tiles.store_line(ref, slab, columns, values=total.sum(0))

    partial = ShapeDtypeStruct((slabs, features), jnp.float32)
    dx, partials = tiles.launch_kernel(
        launch,
        kernel,
        [*inputs, means, _as_rows(dtotal)],
        [
            ShapeDtypeStruct(inputs[0].shape, x.dtype),
            [partial if w else None for w in launch.wanted[1:]],
        ],
        name=f"{spec.name}_backward",
        programs=slabs * tiling.pieces,
        warps=tiling.warps,
    )
    dscale, dbias = (None if partial is None else partial.sum(0) for partial in partials)
    return dx.reshape(x.shape), dscale, dbias


LOWERING = Lowering(
    forward,
    backward,
    slower_reason=slower_reason,
    configs=grid(tile_elements=(2048, 8192), programs_per_core=(1, 4)),
    inlining=Inlining(tiles.GENERATED),
)
# XLA's kernel for a plain RMS norm is no rival to these, so they have no `slower_reason`.
_ALWAYS_FASTER = dataclasses.replace(LOWERING, slower_reason=no_reason)
RESIDUAL = with_residual(_ALWAYS_FASTER, adds=True)
ADAPTIVE = with_adaptive_weights(_ALWAYS_FASTER)
