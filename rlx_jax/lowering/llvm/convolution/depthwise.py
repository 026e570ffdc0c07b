"""The kernels of a convolution with one filter for each channel, which lie along the lanes."""

import math

from rlx_jax.lowering.common.affine import Convolution
from rlx_jax.lowering.llvm.convolution.patches import Patches, Phase
from rlx_jax.lowering.llvm.gemm import FinishRow
from rlx_jax.lowering.llvm.language import (
    Program,
    Ref,
    Value,
    block_length,
    ceil_div,
    fill,
    fma,
    loop,
    spans,
    where,
)
from rlx_jax.lowering.llvm.row_loops import add_parts, each_row
from rlx_jax.policy.configs import Config

_TASK_ELEMENTS = 2**14  # Each element takes a multiplication for every tap, so tasks are small.
_PART_PIXELS = 256, 2048  # The partial sums stay few, and each stays short enough to be accurate.
_PARTS = 32


def _add_products(sums: Ref, pixel: Ref, is_inside: Value, factors: Ref) -> None:
    for span in spans(len(pixel)):
        sums[span] = fma(where(is_inside, pixel[span], 0.0), factors[span], sums[span])


def convolve(
    program: Program, x: Ref, kernel: Ref, finish: FinishRow, *, conv: Convolution, config: Config
) -> None:
    """Generates the forward."""
    patches, channels = Patches.of(x, kernel.shape[:2], conv), x.shape[3]
    for row in each_row(program, patches.rows, channels, _TASK_ELEMENTS):
        sums = program.private(channels)
        fill(sums, 0.0)
        for i, j, pixel, is_inside in patches.taps(row):
            _add_products(sums, pixel, is_inside, kernel[i, j, 0])
        finish(row, 0, channels, sums)


def input_gradient(
    program: Program, dz: Ref, kernel: Ref, dx: Ref, *, conv: Convolution, config: Config
) -> None:
    """Generates the gradient of the image."""
    channels, target = dx.shape[3], dx.reshape(-1, dx.shape[3])
    rows = len(dx) * math.prod(map(ceil_div, dx.shape[1:3], conv.strides))
    height = ceil_div(_TASK_ELEMENTS, channels)
    for task, *offsets in program.tasks(ceil_div(rows, height), *conv.strides):
        phase = Phase.of(dz, offsets, dx.shape[1:3], kernel.shape[:2], conv)
        sums, top = program.private(channels), task * height
        for row in loop(top, top + block_length(rows, top, height)):
            for own in phase.pixel(row):
                fill(sums, 0.0)
                for i, j, pixel, is_inside in phase.patches.taps(row):
                    _add_products(sums, pixel, is_inside, kernel[*phase.tap(i, j), 0])
                for span in spans(channels):
                    target[own, span] = sums[span]


def kernel_gradient(
    program: Program, x: Ref, dz: Ref, dkernel: Ref, *, conv: Convolution, config: Config
) -> None:
    """Generates the gradient of the kernel. Each task sums over some pixels."""
    patches, dz = Patches.of(x, dkernel.shape[:2], conv), dz.reshape(-1, dz.shape[3])
    height = min(max(ceil_div(len(dz), _PARTS), _PART_PIXELS[0]), _PART_PIXELS[1])
    partial = program.shared(ceil_div(len(dz), height), *dkernel.shape)
    for part in program.tasks(len(partial)):
        top = part * height
        fill(partial[part], 0.0)
        for row in loop(top, top + block_length(len(dz), top, height)):
            for i, j, pixel, is_inside in patches.taps(row):
                _add_products(partial[part, i, j, 0], pixel, is_inside, dz[row])
    add_parts(program, partial.reshape(len(partial), -1), dkernel.reshape(-1))
