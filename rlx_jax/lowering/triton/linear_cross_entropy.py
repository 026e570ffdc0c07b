"""Products whose logits never leave the registers. The gradients' own products stay with XLA."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import linear_cross_entropy as common
from rlx_jax.lowering.common.linear_cross_entropy import Logits, Piece, Summary, Tokens
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_ROWS = _COLUMNS = 128
_STAGES = 3
_PARTS = 16  # Of the vocabulary. Programs that run together then share their inputs in L2.


def slower_reason(
    launch: Launch, hidden: Any, kernel: Any, *others: Any, **attrs: Any
) -> str | None:
    return tiles.costly_product(launch, hidden, kernel)


def _logits(launch: Launch, refs: Any, tile: Tile, softcap: float | None) -> Logits:
    hidden, kernel, bias = refs
    products = tiles.product(launch, tile, hidden, kernel)
    own_bias = None if bias is None else tiles.load_line(bias, tile.columns)[None, :]
    index = tile.columns[None, :]
    counted = index < kernel.shape[1] if kernel.shape[1] % _COLUMNS else None
    return Logits(products, own_bias, index, counted, softcap, tiles.fast_exp)


def _column(ref: Any, rows: Array) -> Array:
    return tiles.load_line(ref, rows, dtype=ref.dtype)[:, None]


def _summarize(
    launch: Launch, hidden: Array, kernel: Array, bias: Any, labels: Array, softcap: float | None
) -> Summary:
    blocks, steps = pl.cdiv(labels.size, _ROWS), pl.cdiv(kernel.shape[1], _COLUMNS)
    parts = min(max(_PARTS, launch.resident_programs(2) // blocks), steps)

    def summarize(refs: Any, labels: Any, outs: Summary) -> None:
        block, part = tiles.unravel_program(blocks, parts)
        rows = span(block, _ROWS)
        own = _column(labels, rows)

        def fold(step: Array, state: Summary) -> Summary:
            tile = Tile(rows, span(step * parts + part, _COLUMNS))
            return _logits(launch, refs, tile, softcap).fold(state, own)

        count = lax.div(steps - part + parts - 1, parts)
        summary = lax.fori_loop(0, count, fold, Summary.start(_ROWS, jnp.float32))
        for ref, column in zip(outs, summary, strict=True):
            tiles.store_line(ref, part, rows, values=column.sum(1))

    (summaries,) = tiles.launch_kernel(
        launch,
        summarize,
        [(hidden, kernel, bias), labels],
        [Summary(*[ShapeDtypeStruct((parts, labels.size), jnp.float32)] * 3)],
        name="linear_cross_entropy_forward",
        programs=blocks * parts,
        warps=8,
        stages=_STAGES,
    )
    return summaries.merged()


def _logit_gradient(
    launch: Launch, hidden: Array, piece: Piece, tokens: Tokens, softcap: float | None
) -> Array:
    shape = (hidden.shape[0], piece.kernel.shape[1])
    grid = (pl.cdiv(shape[0], _ROWS), pl.cdiv(shape[1], _COLUMNS))

    def gradient(refs: Any, token_refs: Tokens, repeated: Any, out: Any) -> None:
        row, column = tiles.unravel_program(*grid)
        tile = Tile(span(row, _ROWS), span(column, _COLUMNS))
        logits = _logits(launch, refs, tile, softcap).after(repeated)
        tile.store(out, logits.gradient(Tokens(*(_column(ref, tile.rows) for ref in token_refs))))

    return tiles.launch_kernel(
        launch,
        gradient,
        [(hidden, piece.kernel, piece.bias), *piece.localize(tokens)],
        [ShapeDtypeStruct(shape, hidden.dtype)],
        name="linear_cross_entropy_backward",
        programs=grid[0] * grid[1],
        warps=8,
        stages=_STAGES,
    )[0]


def forward(launch: Launch, *operands: Any, **attrs: Any) -> Any:
    return common.forward_with(functools.partial(_summarize, launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Any:
    return common.backward_with(functools.partial(_logit_gradient, launch), *inputs, **attrs)


LOWERING = Lowering(
    forward, backward, slower_reason=slower_reason, configs=grid(programs_per_core=(1, 4))
)
