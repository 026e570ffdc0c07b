"""The patches of an image: for each pixel of a result, the pixels under the kernel's taps.

The gradient of a convolution's input is itself a convolution, of the cotangent with the flipped
kernel. With a stride of 2, the even and the odd pixels meet different taps. So each such *phase*
is a smaller convolution of its own, and no multiplication is spent on the holes between strides.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlx_jax.lowering.common.affine import Convolution
from rlx_jax.lowering.llvm.gemm import PackLeft
from rlx_jax.lowering.llvm.language import (
    PADDING,
    Index,
    Program,
    Ref,
    Span,
    Value,
    ceil_div,
    loop,
    machine,
    maximum,
    minimum,
    spans,
    when,
    where,
)
from rlx_jax.lowering.llvm.language.values import as_value


class Axis(NamedTuple):
    """How the patches lie along the height or the width.

    Tap `i` of patch `n` is on pixel `origin + n · stride + i · dilation`, which may be padding.
    """

    patches: int
    taps: Index
    origin: Index
    stride: int
    dilation: int


@dataclasses.dataclass(frozen=True)
class Patches:
    """A matrix with a row for each pixel of a result, and a column for each tap and channel."""

    image: Ref
    """`[batch, height, width, channels]`. It may be a view of one group's channels."""
    down: Axis
    across: Axis
    transposed_from: "Index | None" = None
    """If set, a matmul takes the transpose of that matrix's rows from this one on."""

    @classmethod
    def of(cls, image: Ref, window: Sequence[int], conv: Convolution) -> "Patches":
        """Returns the patches of a convolution's input."""
        counts = conv.result_size(image.shape[1:3], window)
        fields = zip(counts, window, conv.padding, conv.strides, conv.dilation, strict=True)
        down, across = (Axis(n, taps, -pad[0], *steps) for n, taps, pad, *steps in fields)
        return cls(image, down, across)

    def transpose(self, first_row: Index) -> "Patches":
        return dataclasses.replace(self, transposed_from=first_row)

    @property
    def rows(self) -> int:
        return len(self.image) * self.down.patches * self.across.patches

    @property
    def columns(self) -> Index:
        return self.down.taps * self.across.taps * self.image.shape[3]

    def place(self, row: Index) -> tuple[Index, Index, Index]:
        """Returns a patch's sample, and its number along each axis."""
        line = row // self.across.patches
        return line // self.down.patches, line % self.down.patches, row % self.across.patches

    def _corner(self, row: Index) -> tuple[Ref, Index, Index]:
        """Returns a patch's image, and the pixel under its first tap."""
        sample, y, x = self.place(row)
        down, across = self.down, self.across
        return self.image[sample], down.origin + y * down.stride, across.origin + x * across.stride

    def taps(self, row: Index) -> Iterator[tuple[Index, Index, Ref, Value]]:
        """Loops over a patch's taps. It gives their place, a pixel, and whether that is theirs.

        A tap in the padding gets the nearest pixel, whose values must then count as 0.
        """
        (image, top, left), (height, width) = self._corner(row), self.image.shape[1:3]
        for i in loop(self.down.taps):
            y, has_line = _clamp(top + i * self.down.dilation, height)
            for j in loop(self.across.taps):
                x, has_pixel = _clamp(left + j * self.across.dilation, width)
                yield i, j, image[y, x], has_line & has_pixel

    def packer(self, program: Program, rows: int, depth: int) -> PackLeft:
        """Implements `gemm.Left`."""
        if (first := self.transposed_from) is None:
            block = program.private(rows, depth + PADDING)
            return lambda top, start, height, steps: self._pack(block, top, start, height, steps)
        # A register tile reads the left matrix an element at a time, so a view of it will do.
        block = program.private(depth, rows + PADDING)
        return lambda top, start, height, steps: (
            self._pack(block, first + start, top, steps, height).T
        )

    def _pack(self, block: Ref, top: Index, start: Index, rows: Index, columns: Index) -> Ref:
        """Copies a block of the matrix, in runs of columns that are adjacent in the image too."""
        (_, height, width, channels), pitch = self.image.shape, self.image.strides[2]
        is_joined = self.across.dilation == 1 and pitch == channels  # A run is a line of taps.
        length, runs = (
            (channels * self.across.taps, 1) if is_joined else (channels, self.across.taps)
        )
        for run in loop(start // length, (start + columns + length - 1) // length):
            low, high = (
                maximum(start - run * length, 0),
                minimum(start + columns - run * length, length),
            )
            i, j = (run, 0) if is_joined else (run // runs, run % runs)
            for row in loop(rows):
                image, y, x = self._corner(top + row)
                y, has_line = _clamp(y + i * self.down.dilation, height)
                first = (x + j * self.across.dilation) * pitch
                line = image[y].reshape(-1).shifted(first)
                # These bound the run's columns that are not padding.
                begin, end = -first, where(has_line, width * pitch - first, -first)
                is_inside = (end >= high) & (begin <= low)
                target = block[row].shifted(run * length - start)
                # Both loops may write past the run, where the next run or the padding is.
                with when(is_inside):
                    for span in spans(high - low, low):
                        target[Span(span.start)] = line[span]
                with when(~is_inside):
                    for column in loop(low, high, machine().lanes):
                        at = Span(column).indices
                        exists = (at >= begin) & (at < minimum(end, high))
                        target[Span(column)] = line[Span(column, exists)]
        return block


def _clamp(index: Index, size: int) -> tuple[Index, Value]:
    """Returns the nearest index that an axis has, and whether that is the index itself."""
    return minimum(maximum(index, 0), size - 1), as_value(index >= 0) & (index < size)


@dataclasses.dataclass(frozen=True)
class Phase:
    """The pixels of an input that are whole strides apart, and so meet the same taps."""

    patches: Patches
    """The patches of the cotangent, one for each of those pixels."""
    conv: Convolution
    image_size: tuple[int, ...]
    offsets: tuple[Index, ...]
    """Its first pixel."""
    last_taps: tuple[Index, ...]
    """The kernel's tap that goes with a patch's first."""

    @classmethod
    def of(
        cls,
        cotangent: Ref,
        offsets: Sequence[Index],
        image_size: tuple[int, ...],
        window: Sequence[int],
        conv: Convolution,
    ) -> "Phase":
        """Returns a phase. Along each axis, either the stride or the dilation must be 1."""
        axes, last_taps = [], []
        for axis, offset in enumerate(offsets):
            stride, gap, pad = conv.strides[axis], conv.dilation[axis], conv.padding[axis][0]
            choices = []
            for own in range(stride):
                nearest, first_tap = divmod(own + pad, stride)
                taps = max(ceil_div(window[axis] - first_tap, stride), 0)
                choices.append((taps, nearest - (taps - 1) * gap, first_tap + (taps - 1) * stride))
            taps, origin, last_tap = (_pick(offset, each) for each in zip(*choices, strict=True))
            axes.append(Axis(ceil_div(image_size[axis], stride), taps, origin, 1, gap))
            last_taps.append(last_tap)
        return cls(Patches(cotangent, *axes), conv, image_size, tuple(offsets), tuple(last_taps))

    def tap(self, i: Index, j: Index) -> tuple[Index, Index]:
        """Returns the kernel's tap that multiplies a patch's."""
        (down, across), strides = self.last_taps, self.conv.strides
        return down - i * strides[0], across - j * strides[1]

    def pixel(self, row: Index) -> Iterator[Index]:
        """Gives the input's pixel for a patch, as a row. A last patch may have none."""
        (sample, *numbers), (height, width) = self.patches.place(row), self.image_size
        steps = zip(self.offsets, numbers, self.conv.strides, strict=True)
        y, x = (offset + number * stride for offset, number, stride in steps)
        with when(as_value(y < height) & (x < width)):
            yield (sample * height + y) * width + x


def _pick(index: Index, choices: Sequence[int]) -> Index:
    """Returns `choices[index]`, as a Python int if all the choices are the same."""
    result: Index = choices[0]
    for place, choice in enumerate(choices):
        if choice != choices[0]:
            result = where(as_value(index).equals(place), choice, result)
    return result
