"""The output projection and its cross-entropy, with logits that never leave the registers.

The backward's kernel forms the logits again and stores their gradient, for one piece of the
vocabulary at a time. XLA does the two matmuls that turn this into the operands' gradients.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import linear_cross_entropy as common
from rlx_jax.lowering.common.linear_cross_entropy import Form, Logits, Piece, Summary, Tokens
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.pallas import Ref
from rlx_jax.lowering.triton import tiles
from rlx_jax.lowering.triton.tiles import Tile, span
from rlx_jax.policy.configs import grid

_ROWS = _COLUMNS = 128
_STAGES = 3
# The forward splits the vocabulary among at least this many programs for each block of tokens.
# Programs that run together then share their inputs in the L2 cache.
_PARTS = 16

_Projection = tuple[Ref, Ref, Ref | None]
"""The references to the hidden states, the kernel and the bias."""


def slower_reason(
    launch: Launch,
    hidden: ShapeDtypeStruct,
    kernel: ShapeDtypeStruct,
    *others: object,
    **attrs: object,
) -> str | None:
    return tiles.matmul_slower_reason(launch, hidden, kernel)


def _logits(launch: Launch, refs: _Projection, tile: Tile, form: Form) -> Logits:
    """Computes one tile of the logits."""
    hidden, kernel, bias = refs
    logits = tiles.matmul(launch, tile, hidden, kernel)
    own_bias = None if bias is None else tiles.load_line(bias, tile.columns)[None, :]
    index = tile.columns[None, :]
    # A class past the end of the vocabulary has a logit of 0, which must not enter the softmax.
    counted = index < kernel.shape[1] if kernel.shape[1] % _COLUMNS else None
    return Logits(logits, own_bias, index, counted, form, tiles.fast_exp)


def _load_column(ref: Ref, rows: Array) -> Array:
    return tiles.load_line(ref, rows, dtype=ref.dtype)[:, None]


def _summarize(
    launch: Launch,
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    form: Form,
) -> Summary:
    """Returns each token's largest logit, its sum of exponentials, and its label's logit."""
    blocks, steps = pl.cdiv(labels.size, _ROWS), pl.cdiv(kernel.shape[1], _COLUMNS)
    # With few tokens it takes more parts to fill the GPU. No part may be left without a tile.
    parts = min(max(_PARTS, launch.resident_programs(2) // blocks), steps)

    def summarize(refs: _Projection, labels: Ref, outs: Summary) -> None:
        block, part = tiles.unravel_program(blocks, parts)
        rows = span(block, _ROWS)
        own = _load_column(labels, rows)

        def fold(step: Array, state: Summary) -> Summary:
            tile = Tile(rows, span(step * parts + part, _COLUMNS))
            return _logits(launch, refs, tile, form).fold(state, own)

        # The parts take the tiles in turn, so this one has `part`, `part + parts`, and so on.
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
    return summaries.merge()


def _logit_gradient(
    launch: Launch, hidden: Array, piece: Piece, tokens: Tokens, form: Form
) -> Array:
    """Returns the gradient of the logits of one piece of the vocabulary."""
    shape = (hidden.shape[0], piece.kernel.shape[1])
    grid = (pl.cdiv(shape[0], _ROWS), pl.cdiv(shape[1], _COLUMNS))

    def gradient(refs: _Projection, token_refs: Tokens, repeated: Ref | None, out: Ref) -> None:
        row, column = tiles.unravel_program(*grid)
        tile = Tile(span(row, _ROWS), span(column, _COLUMNS))
        # The last piece may overlap the one before, and the classes in both must count only once.
        logits = _logits(launch, refs, tile, form).after(repeated)
        tile.store(
            out, logits.gradient(Tokens(*(_load_column(ref, tile.rows) for ref in token_refs)))
        )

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


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[Any, tuple[Array, Array]]:
    return common.forward_with(functools.partial(_summarize, launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> tuple[Array | None, ...]:
    return common.backward_with(functools.partial(_logit_gradient, launch), *inputs, **attrs)


LOWERING = Lowering(
    forward, backward, slower_reason=slower_reason, configs=grid(programs_per_core=(1, 4))
)
