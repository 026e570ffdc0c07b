"""The kernels of a convolution in which each group of channels is a matmul."""

import dataclasses
import math

from rlx_jax.lowering.common.affine import Convolution
from rlx_jax.lowering.llvm.convolution.patches import Patches, Phase
from rlx_jax.lowering.llvm.gemm import Blocking, FinishRow, multiply_block, pack_panels
from rlx_jax.lowering.llvm.language import (
    Index,
    Program,
    Ref,
    block_length,
    ceil_div,
    fill,
    loop,
    maximum,
    minimum,
    round_up,
    spans,
    when,
)
from rlx_jax.lowering.llvm.row_loops import add_parts
from rlx_jax.policy.configs import Config

_FEWEST_PIXELS = 512  # A part of the kernel's gradient sums over at least this many.


def _group(array: Ref, index: Index, groups: int) -> Ref:
    """Returns one group's share of an array's last axis."""
    size = array.shape[-1] // groups
    return array.shifted(*[0] * (len(array.shape) - 1), index * size).corner(
        *array.shape[:-1], size
    )


def _cores(program: Program, others: int) -> int:
    """Returns the cores for which to cut one matmul, when so many others run beside it."""
    return 1 if others >= 2 * program.cores else program.cores


def convolve(
    program: Program, x: Ref, kernel: Ref, finish: FinishRow, *, conv: Convolution, config: Config
) -> None:
    """Generates the forward."""
    weights, groups = kernel.reshape(-1, kernel.shape[3]), conv.groups
    sizes = Patches.of(x, kernel.shape[:2], conv).rows, len(weights), kernel.shape[3] // groups
    blocking = Blocking.fit(*sizes, _cores(program, groups), config)
    for *place, group in program.tasks(*blocking.grid(sizes[0], sizes[2]), groups):

        def finish_group(row: Index, first: Index, *rest: object, group: Index = group) -> None:
            finish(row, group * sizes[2] + first, *rest)  # pyright: ignore[reportArgumentType]

        patches = Patches.of(_group(x, group, groups), kernel.shape[:2], conv)
        own = _group(weights, group, groups)
        multiply_block(program, patches, own, finish_group, blocking, place, sizes, sizes[1])


@dataclasses.dataclass(frozen=True)
class _FlippedKernel:
    """The taps of one phase, as a matrix from their output channels to the input channels."""

    kernel: Ref
    phase: Phase

    def pack(self, panels: Ref, start: Index, first: Index, depth: Index, columns: Index) -> None:
        """Implements `gemm.Right`."""
        outputs, across = self.kernel.shape[3], self.phase.patches.across.taps
        for tap in loop(start // outputs, ceil_div(start + depth, outputs)):
            low = maximum(start - tap * outputs, 0)
            high = minimum(start + depth - tap * outputs, outputs)
            matrix = self.kernel[self.phase.tap(tap // across, tap % across)].shifted(first, low)
            pack_panels(
                panels.shifted(0, tap * outputs + low - start), matrix.T, high - low, columns
            )


def input_gradient(
    program: Program, dz: Ref, kernel: Ref, dx: Ref, *, conv: Convolution, config: Config
) -> None:
    """Generates the gradient of the image, as a matmul for each phase and group."""
    groups, (*window, channels, outputs) = conv.groups, kernel.shape
    rows = len(dx) * math.prod(map(ceil_div, dx.shape[1:3], conv.strides))
    deepest = math.prod(map(ceil_div, window, conv.strides)) * outputs // groups
    cores = _cores(program, groups * math.prod(conv.strides))
    blocking = Blocking.fit(rows, deepest, channels, cores, config)
    grid = blocking.grid(rows, channels)
    for across, down, group, *offsets in program.tasks(*grid, groups, *conv.strides):
        phase = Phase.of(_group(dz, group, groups), offsets, dx.shape[1:3], window, conv)
        own, depth = _group(dx.reshape(-1, dx.shape[3]), group, groups), phase.patches.columns

        def store(
            row: Index, first: Index, count: Index, sums: Ref, phase: Phase = phase, own: Ref = own
        ) -> None:
            for pixel in phase.pixel(row):
                for span in spans(count):
                    own[pixel, span + first] = sums[span]

        with when(depth > 0):
            weights = _FlippedKernel(_group(kernel, group, groups), phase)
            sizes, place = (rows, depth, channels), (across, down)
            multiply_block(program, phase.patches, weights, store, blocking, place, sizes, deepest)
        # A stride that is longer than the kernel passes over some pixels altogether.
        if any(stride > taps for stride, taps in zip(conv.strides, window, strict=True)):
            zeros = program.private(blocking.columns)
            with when(depth < 1):
                fill(zeros, 0.0)
                top, first = down * blocking.rows, across * blocking.columns
                for row in loop(top, top + block_length(rows, top, blocking.rows)):
                    store(row, first, block_length(channels, first, blocking.columns), zeros)


def kernel_gradient(
    program: Program, x: Ref, dz: Ref, dkernel: Ref, *, conv: Convolution, config: Config
) -> None:
    """Generates the gradient of the kernel, which is the patches' transpose times the cotangent.

    A small kernel has too few blocks to share out, so tasks also split the pixels.
    """
    groups, window = conv.groups, dkernel.shape[:2]
    dz, matrix = dz.reshape(-1, dz.shape[3]), dkernel.reshape(-1, dkernel.shape[3])
    pixels, rows, columns = len(dz), len(matrix), dkernel.shape[3] // groups
    blocking = Blocking.fit(rows, pixels, columns, 1, config, is_transposed=True)
    # The split changes the order of a sum, so it goes by `slots` and not by `cores`.
    wanted = ceil_div(2 * program.slots, groups * math.prod(blocking.grid(rows, columns)))
    length = round_up(max(ceil_div(pixels, wanted), _FEWEST_PIXELS), blocking.depth)
    parts = ceil_div(pixels, length)
    if parts < wanted:
        cores = _cores(program, groups * parts)
        blocking = Blocking.fit(rows, pixels, columns, cores, config, is_transposed=True)
    partial = program.shared(parts, *matrix.shape) if parts > 1 else None

    for part, *place, group in program.tasks(parts, *blocking.grid(rows, columns), groups):
        target = _group(partial[part] if partial else matrix, group, groups)

        def store(row: Index, first: Index, count: Index, sums: Ref, target: Ref = target) -> None:
            for span in spans(count):
                target[row, span + first] = sums[span]

        start = part * length
        patches = Patches.of(_group(x, group, groups), window, conv).transpose(start)
        own, depth = _group(dz, group, groups).shifted(start), block_length(pixels, start, length)
        sizes = rows, depth, columns
        multiply_block(program, patches, own, store, blocking, place, sizes, min(length, pixels))
    if partial:
        add_parts(program, partial.reshape(parts, -1), matrix.reshape(-1))
