"""The output projection and its cross-entropy, a piece of the vocabulary in each round.

The forward reduces each strip of logits as it leaves the registers, and stores none. The backward
forms them again, stores their gradient for one piece, and multiplies that both ways.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.lowering.common import linear_cross_entropy as common
from rlx_jax.lowering.common.linear_cross_entropy import Form, Summary, Tokens
from rlx_jax.lowering.common.loss_terms import Terms
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.affine import cast_weights
from rlx_jax.lowering.llvm.cross_entropy import highest
from rlx_jax.lowering.llvm.gemm import Blocking, FinishRow, gemm
from rlx_jax.lowering.llvm.language import (
    LOWEST,
    PADDING,
    Index,
    Program,
    Ref,
    Span,
    Value,
    Variable,
    block_length,
    ceil_div,
    copy_transposed,
    exp,
    fma,
    lane_sum,
    loop,
    maximum,
    round_up,
    soft_cap,
    spans,
    splat,
    when,
    where,
)
from rlx_jax.lowering.llvm.row_loops import as_rows
from rlx_jax.lowering.llvm.runtime.launch import floats, launch_kernel, like
from rlx_jax.policy.configs import Config, grid

_PIECE_ELEMENTS = 5 * 2**18  # A piece of the logits' gradient takes about 5 MiB.
_NARROWEST_PIECE = 512  # Or adding up the gradient of `hidden` would be most of the traffic.
_TOKENS_A_TASK = 256


@dataclasses.dataclass
class _Piece:
    """The classes of the current round. Making one has the program run a round for each piece."""

    program: Program
    hidden: Ref
    kernel: Ref
    bias: Ref | None
    form: Form
    config: Config

    def __post_init__(self) -> None:
        depth, classes = self.kernel.shape
        widest = max(_PIECE_ELEMENTS // len(self.hidden), _NARROWEST_PIECE)
        self.width = min(round_up(ceil_div(classes, ceil_div(classes, widest)), 64), classes)
        self.start = self.program.rounds(ceil_div(classes, self.width)) * self.width
        self.count = block_length(classes, self.start, self.width)
        self.weights = self.kernel.shifted(0, self.start).corner(depth, self.width)
        self.blocking = self.choose_blocking(self.hidden, self.weights)

    def choose_blocking(self, left: Ref, right: Ref) -> Blocking:
        # The forward's totals are summed block by block, so blocks go by `slots` and not `cores`.
        return Blocking.of(left, right, self.program.slots, self.config)

    def project(self, finish: FinishRow) -> None:
        """Adds the tasks that multiply `hidden` by the piece."""
        gemm(
            self.program, self.hidden, self.weights, finish, self.blocking, live_columns=self.count
        )

    def logits(self, products: Value, columns: Span) -> tuple[Value, Value | None]:
        """Returns the logits of some of the piece's columns, and the soft cap's derivative."""
        logits = products + self.bias[columns + self.start] if self.bias else products
        return soft_cap(logits, self.form.softcap)


def _summarize(
    program: Program,
    hidden: Ref,
    kernel: Ref,
    bias: Ref | None,
    labels: Ref,
    summary: Summary[Ref],
    **options: Any,
) -> None:
    """Generates the forward. One stage summarises blocks of logits, and the next merges them."""
    piece, tokens = _Piece(program, hidden, kernel, bias, **options), len(hidden)
    width = piece.blocking.columns
    blocks, smoothing = ceil_div(piece.width, width), piece.form.terms.smoothing
    tops, totals = (program.shared(blocks, tokens) for _ in range(2))
    # With smoothing, these have each block's part of the mean logit, and that of the rounds so far.
    sums = program.shared(blocks + 1, tokens) if smoothing else None

    def fold(token: Index, first: Index, count: Index, logits: Ref) -> None:
        if bias or piece.form.softcap:
            for span in spans(count):
                logits[span] = piece.logits(logits[span], span + first)[0]
        top, total = highest(logits, count), Variable(splat(0.0))
        for span in spans(count):
            total.value += span.keep(exp(logits[span] - top), 0.0)
        tops[first // width, token], totals[first // width, token] = top, lane_sum(total.value)
        if sums:
            total.value = splat(0.0)
            for span in spans(count):
                total.value = fma(logits[span], 1 / kernel.shape[1], total.value)
            sums[first // width, token] = lane_sum(total.value)
        place = labels[token] - (piece.start + first)
        # At most one block holds the label, so no two tasks write this element.
        with when((place >= 0) & (place < count)):
            summary.picked[token] = logits[place]

    piece.project(fold)
    program.barrier()
    for task in program.tasks(ceil_div(tokens, _TOKENS_A_TASK)):
        first = task * _TOKENS_A_TASK
        for span in spans(block_length(tokens, first, _TOKENS_A_TASK), first):
            top, total = Variable(splat(LOWEST)), Variable(splat(0.0))
            # The summary holds garbage until the first round has written it.
            with when(piece.start > 0):
                top.value, total.value = summary.top[span], summary.total[span]
            for block in loop(ceil_div(piece.count, width)):
                higher = maximum(tops[block, span], top.value)
                more = totals[block, span] * exp(tops[block, span] - higher)
                top.value, total.value = higher, fma(total.value, exp(top.value - higher), more)
            summary.top[span], summary.total[span] = top.value, total.value
            # No block wrote `picked` for a label that is out of range.
            is_outside = (labels[span] < 0) | (labels[span] >= kernel.shape[1])
            summary.picked[span] = where(is_outside, 0.0, summary.picked[span])
            if sums:
                total.value = where(piece.start > 0, sums[blocks, span], 0.0)
                for block in loop(ceil_div(piece.count, width)):
                    total.value += sums[block, span]
                sums[blocks, span] = total.value
                with when(piece.start + piece.count >= kernel.shape[1]):
                    own = summary.picked[span] * (1 - smoothing) if smoothing < 1 else 0.0
                    summary.picked[span] = fma(total.value, smoothing, own)


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[Any, tuple[Array, Array]]:
    def summarize(
        hidden: Array, kernel: Array, bias: Array | None, labels: Array, form: Form
    ) -> Summary[Array]:
        return launch_kernel(
            launch,
            _summarize,
            (hidden, cast_weights(kernel, hidden), bias, labels),
            [Summary(*[floats(len(hidden))] * 3)],
            work=kernel.size * (1 + len(hidden) // 32),
            form=form,
            config=launch.config,
        )[0]

    return common.forward_with(summarize, *operands, **attrs)


def _is_unused(tokens: Tokens[Ref], index: "Index | Span") -> Value:
    return tokens.dloss[index].equals(0.0) & tokens.share[index].equals(0.0)


def _transpose_hidden(piece: _Piece, used: Tokens[Ref]) -> Ref:
    """Returns `hidden.T`, which the first round makes for all the rounds."""
    (tokens, depth), program = piece.hidden.shape, piece.program
    padded = program.shared(round_up(depth, 16), round_up(tokens, 16) + PADDING)
    for task in program.tasks(ceil_div(tokens, _TOKENS_A_TASK)):
        first = task * _TOKENS_A_TASK
        count = block_length(tokens, first, _TOKENS_A_TASK)
        with when(piece.start < 1):
            copy_transposed(padded.shifted(0, first), piece.hidden.shifted(first), count, depth)
            # A token whose loss is not used becomes 0, or a NaN in it would reach `dkernel`.
            for row in loop(depth):
                for span in spans(count, first):
                    padded[row, span] = where(_is_unused(used, span), 0.0, padded[row, span])
    return padded.corner(depth, tokens)


def _logit_gradient(piece: _Piece, tokens: Tokens[Ref]) -> Ref:
    """Adds the tasks that form the piece's logits again, and returns their gradient's scratch."""
    height = len(piece.hidden)
    dlogits = piece.program.shared(height, piece.width + PADDING).corner(height, piece.width)

    def finish(token: Index, first: Index, count: Index, products: Ref) -> None:
        label, top, share, dloss = (ref[token] for ref in tokens)
        smoothing, is_unused = piece.form.terms.smoothing, _is_unused(tokens, token)
        of_each = dloss * (smoothing / piece.form.classes) if smoothing else 0.0
        of_label = fma(dloss, 1 - smoothing, of_each)
        for span in spans(count):
            logits, slope = piece.logits(products[span], span + first)
            is_label = (span + (piece.start + first)).indices.equals(label)
            gradient = fma(exp(logits - top), share, -where(is_label, of_label, of_each))
            gradient = gradient if slope is None else gradient * slope
            dlogits[token, span + first] = where(is_unused, 0.0, gradient)

    piece.project(finish)
    return dlogits


def _differentiate(
    program: Program,
    hidden: Ref,
    kernel: Ref,
    bias: Ref | None,
    tokens: Tokens[Ref],
    dhidden: Ref | None,
    dkernel: Ref | None,
    dbias: Ref | None,
    **options: Any,
) -> None:
    """Generates the backward. A gradient that nobody wants is None, and costs nothing."""
    piece = _Piece(program, hidden, kernel, bias, **options)
    dlogits = _logit_gradient(piece, tokens)
    transposed = dkernel and _transpose_hidden(piece, tokens)
    program.barrier()  # The three gradients are independent, and share the next stage.
    if dhidden:

        def add(token: Index, first: Index, count: Index, more: Ref) -> None:
            for span in spans(count):
                # Every round adds to this gradient, which holds garbage before the first.
                earlier = where(piece.start > 0, dhidden[token, span + first], 0.0)
                dhidden[token, span + first] = earlier + more[span]

        factors = dlogits, piece.weights.T
        gemm(program, *factors, add, piece.choose_blocking(*factors), live_depth=piece.count)
    if dkernel and transposed:

        def store(row: Index, first: Index, count: Index, sums: Ref) -> None:
            for span in spans(count):
                dkernel[row, span + (piece.start + first)] = sums[span]

        factors = transposed, dlogits
        gemm(program, *factors, store, piece.choose_blocking(*factors), live_columns=piece.count)
    if dbias:
        for block in program.tasks(ceil_div(piece.width, 64)):
            for span in spans(maximum(block_length(piece.count, block * 64, 64), 0), block * 64):
                total = Variable(splat(0.0))
                for token in loop(len(hidden)):
                    total.value += dlogits[token, span]
                dbias[span + piece.start] = total.value


def backward(
    launch: Launch,
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    saved: tuple[Array, Array],
    *cotangents: Array,
    softcap: float | None,
    terms: Terms,
) -> tuple[Array | None, ...]:
    form = Form(softcap, terms, kernel.shape[1])
    rows, tokens = as_rows(hidden), common.used_tokens(form, labels, saved, *cotangents)
    types = like(rows, jnp.float32), like(kernel), like(bias, jnp.float32)
    dhidden, dkernel, dbias = launch_kernel(
        launch,
        _differentiate,
        (rows, cast_weights(kernel, hidden), bias, tokens),
        [own if is_wanted else None for own, is_wanted in zip(types, launch.wanted, strict=False)],
        work=3 * kernel.size * (1 + len(rows) // 32),
        form=form,
        config=launch.config,
    )
    return None if dhidden is None else dhidden.reshape(hidden.shape), dkernel, dbias, None


LOWERING = Lowering(forward, backward, configs=grid(slab_per_lane=(2048, 8192)))
