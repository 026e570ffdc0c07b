"""RMS and layer norm. A row that fits in registers is read once; a wider one is read in pieces."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import row_norm as formulas
from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.norm_variants import with_adaptive_weights, with_residual
from rlx_jax.lowering.common.row_norm import Gradients, RowNorm, Stats
from rlx_jax.lowering.contract import Inlining, Launch, Lowering, no_reason
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import TILE_ELEMENTS, Tile, span
from rlx_jax.policy.configs import grid

# The widest rows that compile without spilling registers.
_WIDEST_FORWARD = 16384
_WIDEST_BACKWARD = 8192


@dataclasses.dataclass(frozen=True)
class _Tiling:
    height: int
    width: int
    blocks: int
    pieces: int
    """How many tiles make a row."""

    @classmethod
    def of(cls, launch: Launch, x: Array, widest: int) -> "_Tiling":
        rows, features = x.shape
        width = pl.next_power_of_2(features) if features <= widest else TILE_ELEMENTS
        share = pl.next_power_of_2(pl.cdiv(rows, launch.resident_programs(2)))
        height = max(1, min(launch.config.size("tile_elements", TILE_ELEMENTS) // width, share))
        return cls(height, width, pl.cdiv(rows, height), pl.cdiv(features, width))

    @property
    def warps(self) -> int:
        return tiles.warps_for(self.height * self.width)

    def tile(self, block: Any, piece: Any) -> Tile:
        return Tile(span(block, self.height), span(piece, self.width))


def _weight(ref: Any, tile: Tile) -> Array | None:
    return None if ref is None else tile.load_for_columns(ref)


def _as_rows(array: Array | None) -> Array | None:
    return None if array is None else array.reshape(-1, array.shape[-1])


def _per_row(refs: Any, tile: Tile) -> list[Array]:
    return [tiles.load_line(ref, tile.rows)[:, None] for ref in refs]


def slower_reason(launch: Launch, x: Any, *weights: Any, spec: RowNorm, **attrs: Any) -> str | None:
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
) -> tuple[Any, Stats]:
    """With an `addend`, it normalises `x + addend` and returns that sum as a second output.

    An `epilogue` runs on the result before that is stored.
    """
    chain, sides = epilogue or (None, ())
    flat = x.reshape(-1, x.shape[-1])
    rows, features = flat.shape
    tiling = _Tiling.of(launch, flat, _WIDEST_FORWARD if epilogue is None else TILE_ELEMENTS)

    def kernel(x_ref: Any, addend_ref: Any, weight_refs: Any, *refs: Any) -> None:
        side_refs, y_ref, total_ref, stat_refs = refs

        def load(tile: Tile) -> Array:
            if addend_ref is None:
                return tile.load(x_ref)
            total = tile.load(x_ref) + tile.load(addend_ref)
            return total.astype(total_ref.dtype).astype(jnp.float32)

        block = pl.program_id(0)
        held = load(tiling.tile(block, 0)) if tiling.pieces == 1 else None

        def read(tile: Tile) -> Array:
            return load(tile) if held is None else held

        def row_mean(f: Callable[[Array], Array]) -> Array:
            def term(piece: Any) -> Array:
                tile = tiling.tile(block, piece)
                return tile.masked(x_ref, f(read(tile)))

            return tiles.accumulate(tiling.pieces, term).sum(1)[:, None] / features

        def write(piece: Any) -> None:
            tile = tiling.tile(block, piece)
            values, weights = read(tile), (_weight(ref, tile) for ref in weight_refs)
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
    """The means that the input's gradient needs, for rows of several tiles."""
    rows, features = inputs[0].shape

    def kernel(x_ref: Any, dy_ref: Any, scale_ref: Any, stat_refs: Any, mean_refs: Any) -> None:
        block = pl.program_id(0)
        first = tiling.tile(block, 0)
        stats = _per_row(stat_refs, first)

        def terms(piece: Any) -> list[Array]:
            tile = tiling.tile(block, piece)
            x_hat = formulas.normalized(tile.load(x_ref), stats)
            d_hat = formulas.scaled(tile.load(dy_ref), _weight(scale_ref, tile), spec)
            return [tile.masked(x_ref, t) for t in formulas.gradient_terms(x_hat, d_hat, spec)]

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
    """Each program takes many rows, and writes one partial sum of each weight's gradient.

    XLA adds the partial sums, which unlike atomics gives the same bits on every run.
    """
    features = x.shape[-1]
    inputs = [x.reshape(-1, features), dy.reshape(-1, features), scale, [s.ravel() for s in stats]]
    tiling = _Tiling.of(launch, inputs[0], _WIDEST_BACKWARD)
    means = _wide_row_means(launch, tiling, inputs, spec) if tiling.pieces > 1 else []
    per_core = max(1, 2 * TILE_ELEMENTS // (tiling.height * tiling.width))
    steps = pl.cdiv(tiling.blocks, pl.cdiv(launch.resident_programs(per_core), tiling.pieces))
    slabs = pl.cdiv(tiling.blocks, steps)

    def kernel(x_ref: Any, dy_ref: Any, scale_ref: Any, stat_refs: Any, *refs: Any) -> None:
        mean_refs, dtotal_ref, dx_ref, partial_refs = refs
        slab, piece = tiles.unravel_program(slabs, tiling.pieces)
        columns = span(piece, tiling.width)
        scale = _weight(scale_ref, tiling.tile(slab, piece))

        def step(index: Any) -> list[Array | None]:
            tile = Tile(span(slab * steps + index, tiling.height), columns)
            stats, dy = _per_row(stat_refs, tile), tile.load(dy_ref)
            x_hat = tile.masked(x_ref, formulas.normalized(tile.load(x_ref), stats))
            d_hat = formulas.scaled(dy, scale, spec)
            means = _per_row(mean_refs, tile) or [
                term.sum(1)[:, None] / features
                for term in formulas.gradient_terms(x_hat, d_hat, spec)
            ]
            dx = formulas.input_gradient(x_hat, d_hat, stats[0], means)
            tile.store(dx_ref, dx if dtotal_ref is None else dx + tile.load(dtotal_ref))
            pairs = zip(partial_refs, (dy * x_hat, dy), strict=True)
            return [None if ref is None else term for ref, term in pairs]

        for ref, total in zip(partial_refs, tiles.accumulate(steps, step), strict=True):
            if ref is not None:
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
