"""The output projection and its cross-entropy, with logits that never leave VMEM.

The backward's kernel forms the logits again and stores their gradient, for one piece of the
vocabulary at a time. XLA does the two matmuls that turn this into the operands' gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import linear_cross_entropy as common
from rlx_jax.lowering.common.linear_cross_entropy import Form, Logits, Piece, Summary, Tokens
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked
from rlx_jax.lowering.pallas import ArrayOrType, Ref
from rlx_jax.policy.configs import grid

# These are tokens by classes, in order of preference. The weights are read again for each block of
# tokens, so a block is as tall as will fit.
_BLOCKS = ((1024, 512), (512, 512), (256, 256), (128, 128))
_TILES_IN_VMEM = 6  # This allows for the logits and for temporaries of their size.

_Projection = tuple[Ref, Ref, Ref | None]
"""The references to the hidden states, the kernel and the bias."""


def _block(launch: Launch, depth: int) -> tuple[int, int] | None:
    """Returns the largest block that fits in VMEM with the whole `depth`, or None if none does."""

    def needed(rows: int, columns: int) -> int:
        # This counts three float32 copies of each operand's block, of which the pipeline holds two.
        return 4 * (3 * (rows + columns) * depth + _TILES_IN_VMEM * rows * columns)

    return next((b for b in _BLOCKS if needed(*b) <= 0.8 * launch.target.scratch_bytes), None)


def unsupported_reason(
    launch: Launch, hidden: ShapeDtypeStruct, *others: object, **attrs: object
) -> str | None:
    if _block(launch, hidden.shape[-1]) is None:
        return f"no block of depth {hidden.shape[-1]:,} fits in VMEM"
    return None


def slower_reason(
    launch: Launch,
    hidden: ShapeDtypeStruct,
    kernel: ShapeDtypeStruct,
    *others: object,
    **attrs: object,
) -> str | None:
    return blocks.dtype_slower_reason(hidden) or blocks.size_slower_reason(
        "a vocabulary", kernel.shape[1], blocks.LANES
    )


class _Grid:
    """A grid of blocks of tokens by blocks of classes, and the projection's inputs cut to it."""

    def __init__(
        self,
        launch: Launch,
        hidden: Array,
        kernel: Array,
        bias: Array | None,
        form: Form,
    ) -> None:
        self.launch, self.form, depth = launch, form, hidden.shape[1]
        self.shape = (hidden.shape[0], kernel.shape[1])
        rows, columns = _block(launch, depth) or _BLOCKS[-1]
        self.block = tuple(map(min, (launch.config.size("rows", rows), columns), self.shape))
        self.precision = blocks.dot_precision(launch, hidden)
        self.flops = 2 * hidden.size * kernel.shape[1]
        self.inputs = [
            # A block has the whole depth, so one matmul completes a tile of logits.
            Blocked(hidden, (self.block[0], depth), lambda i, j, *_: (i, 0)),
            self._by_class(kernel),
            None if bias is None else self._by_class(bias[None]),
        ]

    def _by_class(self, array: Array) -> Blocked:
        return Blocked(array, (array.shape[0], self.block[1]), lambda i, j, *_: (0, j))

    def by_token(self, array: ArrayOrType) -> Blocked:
        """Cuts a `[tokens, 1]` column into the grid's blocks of tokens."""
        return Blocked(array, (self.block[0], 1), lambda i, j, *_: (i, 0))

    def logits(self, refs: _Projection) -> Logits:
        """Computes this grid step's tile of the logits."""
        hidden, kernel, bias = refs
        right = kernel[...].astype(hidden.dtype)
        logits = lax.dot(hidden[...], right, precision=self.precision, preferred_element_type="f4")
        index = lax.broadcasted_iota(jnp.int32, self.block, 1) + pl.program_id(1) * self.block[1]
        # Columns past the end of the vocabulary hold garbage, which must not enter the softmax.
        counted = index < self.shape[1] if self.shape[1] % self.block[1] else None
        return Logits(logits, blocks.load_optional(bias), index, counted, self.form)

    def run(
        self, kernel: Callable[..., None], inputs: object, output: object, name: str, **options: Any
    ) -> Any:
        """Runs `kernel(projection_refs, input_refs, output_refs)`, and returns the output."""
        return blocks.launch_kernel(
            self.launch,
            kernel,
            [self.inputs, inputs],
            [output],
            name=f"linear_cross_entropy_{name}",
            grid=tuple(map(pl.cdiv, self.shape, self.block)),
            flops=self.flops,
            temporary_bytes=4 * _TILES_IN_VMEM * self.block[0] * self.block[1],
            **options,
        )[0]


def _summarize(
    launch: Launch,
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    form: Form,
) -> Summary:
    """Returns each token's largest logit, its sum of exponentials, and its label's logit."""

    def summarize(refs: _Projection, labels: Ref, outs: Summary) -> None:
        def write(summary: Summary) -> None:
            for ref, column in zip(outs, summary, strict=True):
                ref[...] = column

        # The output blocks stay in VMEM across the classes, so they hold the running summary.
        pl.when(pl.program_id(1) == 0)(lambda: write(Summary.start(grid.block[0], jnp.float32)))
        write(grid.logits(refs).fold(Summary(*(ref[...] for ref in outs)), labels[...]))

    grid = _Grid(launch, hidden, kernel, bias, form)
    output = Summary(*[grid.by_token(ShapeDtypeStruct((labels.size, 1), jnp.float32))] * 3)
    return grid.run(summarize, grid.by_token(labels[:, None]), output, "forward", accumulates=True)


def _logit_gradient(
    launch: Launch, hidden: Array, piece: Piece, tokens: Tokens, form: Form
) -> Array:
    """Returns the gradient of the logits of one piece of the vocabulary."""

    def gradient(
        scalars: Sequence[Ref | None], refs: _Projection, token_refs: Tokens, out: Ref
    ) -> None:
        # The last piece may overlap the one before, and the classes in both must count only once.
        logits = grid.logits(refs).after(*scalars)
        out[...] = logits.gradient(Tokens(*(ref[...] for ref in token_refs))).astype(out.dtype)

    grid = _Grid(launch, hidden, piece.kernel, piece.bias, form)
    tokens, repeated = piece.localize(tokens)
    columns = Tokens(*(grid.by_token(array[:, None]) for array in tokens))
    output = Blocked(ShapeDtypeStruct(grid.shape, hidden.dtype), grid.block, lambda i, j, _: (i, j))
    return grid.run(gradient, columns, output, "backward", scalars=[repeated])


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[Any, tuple[Array, Array]]:
    return common.forward_with(functools.partial(_summarize, launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> tuple[Array | None, ...]:
    return common.backward_with(functools.partial(_logit_gradient, launch), *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(rows=(256, 512, 2048)),
)
