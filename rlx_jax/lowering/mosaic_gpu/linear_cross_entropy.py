"""The output projection and its cross-entropy, with logits that never leave the registers.

The backward's kernel forms the logits again and stores their gradient, for one piece of the
vocabulary at a time. XLA does the two matmuls that turn this into the operands' gradients.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from rlx_jax.lowering.common import linear_cross_entropy as common
from rlx_jax.lowering.common.linear_cross_entropy import Form, Logits, Piece, Summary, Tokens
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import tensor_cores
from rlx_jax.lowering.mosaic_gpu.blocks import Block
from rlx_jax.lowering.mosaic_gpu.formulas import compute
from rlx_jax.lowering.mosaic_gpu.matmul_tiles import DEPTH, MatmulTiles
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, LOWEST, Line
from rlx_jax.lowering.mosaic_gpu.streams import Stream
from rlx_jax.lowering.mosaic_gpu.tensor_cores import pad_to
from rlx_jax.lowering.pallas import Ref
from rlx_jax.policy.configs import grid

# The forward splits the vocabulary among at least this many programs for each block of tokens.
# Programs that run together then share their inputs in the L2 cache.
_PARTS = 16


def slower_reason(
    launch: Launch, hidden: ShapeDtypeStruct, *others: object, **attrs: object
) -> str | None:
    return tensor_cores.slower_for_planes(launch, hidden)


class _Projection:
    """The hidden states, the kernel and the bias, padded to whole tiles."""

    def __init__(self, launch: Launch, hidden: Array, kernel: Array, bias: Array | None) -> None:
        self.classes = kernel.shape[1]
        self.tiles = tiles = MatmulTiles.of(launch, hidden.dtype, len(hidden), self.classes)
        left, right = pad_to(hidden, tiles.height, DEPTH), pad_to(kernel, DEPTH, tiles.width)
        self.shape, self.steps = (len(left), right.shape[1]), len(right) // DEPTH
        self.grid = self.shape[0] // tiles.height, self.shape[1] // tiles.width
        padded = None if bias is None else pad_to(bias, tiles.width)
        self.operands = [tiles.cores.split(left), tiles.cores.split(right), padded]

    def per_token(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: pad_to(array, self.tiles.height), arrays)

    def known(self, block: Block, products: Array, bias: Ref | None) -> tuple[Any, ...]:
        """Returns what `logits` reads, for a tile of `hidden @ kernel`."""
        classes = block.registers.index(ACROSS) + block.columns.start
        return products, block.per_column(bias), classes

    def logits(self, known: tuple[Any, ...], form: Form) -> Logits:
        products, bias, classes = known
        # A class past the end of the vocabulary has a logit of 0, which must not enter the softmax.
        counted = classes < self.classes if self.classes < self.shape[1] else None
        return Logits(products, bias, classes, counted, form)


def _summarize(
    launch: Launch,
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    form: Form,
) -> Summary:
    """Returns each token's largest logit, its sum of exponentials, and its label's logit."""
    projection = _Projection(launch, hidden, kernel, bias)
    tiles, steps, (blocks, across) = projection.tiles, projection.steps, projection.grid
    # With few tokens it takes more parts to fill the GPU. No part may be left without a tile.
    parts = min(max(_PARTS, launch.resident_programs(2) // blocks), across)

    def add(known: Any, state: Summary, labels: Array) -> Summary:
        return projection.logits(known, form).fold(state, labels)

    def summarize(i: Array, part: Array, *refs: Any) -> None:
        left, right, bias_ref, labels_ref, outs, ring = refs

        # The parts take the tiles in turn, so this one has `part`, `part + parts`, and so on.
        def sources(turn: Any) -> Any:
            j = lax.div(turn, steps) * parts + part
            return tiles.sources(left, right, i, j, lax.rem(turn, steps))

        def fold(number: Array, state: Summary) -> Summary:
            total = tiles.accumulate(stream, number * steps, steps)
            for block, products in tiles.narrow(tiles.block(i, number * parts + part), total):
                known = projection.known(block, products, bias_ref)
                state = compute(block.registers, add, known, state, own)
            return state

        # One stream spans all the tiles, so the next tile's copies run during this one's softmax.
        count, first = lax.div(across - part + parts - 1, parts), tiles.block(i, 0)
        stream = Stream(tiles.ring, ring, count * steps, sources)
        own = first.per_row(labels_ref, dtype=None)
        start = (first.registers.full(v, DOWN) for v in (LOWEST, 0, 0))
        summary: Summary[Line] = lax.fori_loop(0, count, fold, Summary(*start))
        for ref, line in zip(outs, summary, strict=True):
            first.store_line(ref, part, line=line)

    (summaries,) = tiles.launch(
        summarize,
        [*projection.operands, projection.per_token(labels)],
        [Summary(*[ShapeDtypeStruct((parts, projection.shape[0]), jnp.float32)] * 3)],
        name="linear_cross_entropy_forward",
        grid=(blocks, parts),
        fast_math=True,
    )
    return Summary(*(array[:, : labels.size] for array in summaries)).merge()


def _logit_gradient(
    launch: Launch, hidden: Array, piece: Piece, tokens: Tokens, form: Form
) -> Array:
    """Returns the gradient of the logits of one piece of the vocabulary."""
    projection = _Projection(launch, hidden, piece.kernel, piece.bias)
    tiles, steps = projection.tiles, projection.steps

    def pull_back(known: Any, tokens: Tokens, repeated: list[Array] | None) -> Array:
        # The last piece may overlap the one before, and the classes in both must count only once.
        return projection.logits(known, form).after(repeated).gradient(tokens)

    def gradient(i: Array, j: Array, *refs: Any) -> None:
        left, right, bias_ref, token_refs, repeated_ref, out, ring = refs
        stream = Stream(tiles.ring, ring, steps, lambda k: tiles.sources(left, right, i, j, k))
        whole, repeated = tiles.block(i, j), None if repeated_ref is None else [repeated_ref[0]]
        own = whole.per_row(token_refs, dtype=None)
        for block, products in tiles.narrow(whole, tiles.accumulate(stream, 0, steps)):
            known = projection.known(block, products, bias_ref)
            tiles.store(block, out, compute(block.registers, pull_back, known, own, repeated))

    local, repeated = piece.localize(tokens)
    (dlogits,) = tiles.launch(
        gradient,
        [*projection.operands, projection.per_token(local), repeated],
        [ShapeDtypeStruct(projection.shape, hidden.dtype)],
        name="linear_cross_entropy_backward",
        grid=projection.grid,
        fast_math=True,
    )
    return dlogits[: len(hidden), : projection.classes]


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[Any, tuple[Array, Array]]:
    return common.forward_with(functools.partial(_summarize, launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> tuple[Array | None, ...]:
    gradient = functools.partial(_logit_gradient, launch)
    return common.backward_with(gradient, *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=tensor_cores.unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(programs_per_core=(1, 4), slots=(2,)),
)
