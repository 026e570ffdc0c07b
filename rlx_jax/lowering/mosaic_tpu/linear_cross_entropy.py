"""Products whose logits never leave VMEM. The gradients' own products stay with XLA."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common import linear_cross_entropy as common
from rlx_jax.lowering.common.linear_cross_entropy import Logits, Piece, Summary, Tokens
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_tpu import blocks
from rlx_jax.lowering.mosaic_tpu.blocks import Blocked
from rlx_jax.policy.configs import grid

# The kernel is read again for each block of tokens, so those are as tall as will fit.
_BLOCKS = ((1024, 512), (512, 512), (256, 256), (128, 128))
_TILES_IN_VMEM = 6


def _block(launch: Launch, depth: int) -> tuple[int, int] | None:
    def needed(rows: int, columns: int) -> int:
        return 4 * (3 * (rows + columns) * depth + _TILES_IN_VMEM * rows * columns)

    return next((b for b in _BLOCKS if needed(*b) <= 0.8 * launch.target.scratch_bytes), None)


def unsupported_reason(launch: Launch, hidden: Any, *others: Any, **attrs: Any) -> str | None:
    if _block(launch, hidden.shape[-1]) is None:
        return f"no block of depth {hidden.shape[-1]:,} fits in VMEM"
    return None


def slower_reason(
    launch: Launch, hidden: Any, kernel: Any, *others: Any, **attrs: Any
) -> str | None:
    return blocks.costly_dtype(hidden) or blocks.costly_size(
        "a vocabulary", kernel.shape[1], blocks.LANES
    )


class _Grid:
    """Blocks of tokens by blocks of classes."""

    def __init__(
        self, launch: Launch, hidden: Array, kernel: Array, bias: Any, softcap: float | None
    ) -> None:
        self.launch, self.softcap, depth = launch, softcap, hidden.shape[1]
        self.shape = (hidden.shape[0], kernel.shape[1])
        rows, columns = _block(launch, depth) or _BLOCKS[-1]
        self.block = tuple(map(min, (launch.config.size("rows", rows), columns), self.shape))
        self.precision = blocks.dot_precision(launch, hidden)
        self.flops = 2 * hidden.size * kernel.shape[1]
        self.inputs = [
            Blocked(hidden, (self.block[0], depth), lambda i, j, *_: (i, 0)),
            self._by_class(kernel),
            None if bias is None else self._by_class(bias[None]),
        ]

    def _by_class(self, array: Array) -> Blocked:
        return Blocked(array, (array.shape[0], self.block[1]), lambda i, j, *_: (0, j))

    def by_token(self, array: Any) -> Blocked:
        return Blocked(array, (self.block[0], 1), lambda i, j, *_: (i, 0))

    def logits(self, refs: Any) -> Logits:
        hidden, kernel, bias = refs
        right = kernel[...].astype(hidden.dtype)
        products = lax.dot(
            hidden[...], right, precision=self.precision, preferred_element_type="f4"
        )
        index = lax.broadcasted_iota(jnp.int32, self.block, 1) + pl.program_id(1) * self.block[1]
        counted = index < self.shape[1] if self.shape[1] % self.block[1] else None
        return Logits(products, blocks.load(bias), index, counted, self.softcap)

    def run(self, kernel: Any, inputs: Any, output: Any, name: str, **options: Any) -> Any:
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
    launch: Launch, hidden: Array, kernel: Array, bias: Any, labels: Array, softcap: float | None
) -> Summary:
    def summarize(refs: Any, labels: Any, outs: Summary) -> None:
        def write(summary: Summary) -> None:
            for ref, column in zip(outs, summary, strict=True):
                ref[...] = column

        pl.when(pl.program_id(1) == 0)(lambda: write(Summary.start(grid.block[0], jnp.float32)))
        write(grid.logits(refs).fold(Summary(*(ref[...] for ref in outs)), labels[...]))

    grid = _Grid(launch, hidden, kernel, bias, softcap)
    output = Summary(*[grid.by_token(ShapeDtypeStruct((labels.size, 1), jnp.float32))] * 3)
    return grid.run(summarize, grid.by_token(labels[:, None]), output, "forward", accumulates=True)


def _logit_gradient(
    launch: Launch, hidden: Array, piece: Piece, tokens: Tokens, softcap: float | None
) -> Array:
    def gradient(scalars: Any, refs: Any, token_refs: Tokens, out: Any) -> None:
        logits = grid.logits(refs).after(*scalars)
        out[...] = logits.gradient(Tokens(*(ref[...] for ref in token_refs))).astype(out.dtype)

    grid = _Grid(launch, hidden, piece.kernel, piece.bias, softcap)
    tokens, repeated = piece.localize(tokens)
    columns = Tokens(*(grid.by_token(array[:, None]) for array in tokens))
    output = Blocked(ShapeDtypeStruct(grid.shape, hidden.dtype), grid.block, lambda i, j, _: (i, j))
    return grid.run(gradient, columns, output, "backward", scalars=[repeated])


def forward(launch: Launch, *operands: Any, **attrs: Any) -> Any:
    return common.forward_with(functools.partial(_summarize, launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Any:
    return common.backward_with(functools.partial(_logit_gradient, launch), *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    slower_reason=slower_reason,
    configs=grid(rows=(256, 512, 2048)),
)
