"""Where the codes and the fields of a packed matrix lie in its array of int32 words.

The array is `[panels, rows, 64]`. A panel is 64 columns of the matrix, and each word belongs to one
column. So a vector of words is decoded by plain shifts and masks, with no shuffle between lanes,
and a matmul reads a panel from start to end. Checkpoints store this array: a change here is a new
`VERSION`, and needs a migration.

A panel's rows are each field's in turn, with as many values to a word as fit, lowest first. The
codes follow, in runs of 32 steps along the depth. A run has one word for each bit of a code: those
of the first plane, and then of the second. In a plane of `b` bits, a word holds `32 / b` steps, and
its step `j` is at bit `8 · (j mod 4) + b · (j div 4)`. One shift and one mask then leave four
neighbouring steps in the four bytes, which is what integer dot products take.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlx_jax.lowering.common.quant.schemes import Field, Scheme

VERSION = 1
PANEL, RUN = 64, 32


def step_shifts(width: int) -> np.ndarray:
    """Returns the bit at which each step of a word starts, in a plane of this width."""
    steps = np.arange(32 // width, dtype=np.int32)
    return 8 * (steps % 4) + width * (steps // 4)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A `[depth, columns]` matrix in one scheme."""

    scheme: Scheme
    depth: int
    columns: int

    @property
    def runs(self) -> int:
        return -(-self.depth // RUN)

    @property
    def panels(self) -> int:
        return -(-self.columns // PANEL)

    def count(self, field: Field) -> int:
        """Returns how many values of a field each column has, with those of the last run's end."""
        return -(-self.runs * RUN // field.span)

    @functools.cached_property
    def starts(self) -> list[int]:
        """The first row of each field, and then that of the codes."""
        rows = (-(-self.count(field) * field.bits // 32) for field in self.scheme.fields)
        return list(itertools.accumulate(rows, initial=0))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.panels, self.starts[-1] + self.runs * self.scheme.bits, PANEL

    def planes(self) -> Iterator[tuple[int, int]]:
        """Yields each plane's width and its lowest bit, which is also its first word in a run."""
        widths = self.scheme.planes
        return zip(widths, itertools.accumulate(widths, initial=0), strict=False)

    def field_places(self, step: Any) -> Iterator[tuple[Field, Any, Any]]:
        """Yields each field, with the row and the shift of its value for a step of the depth."""
        for field, start in zip(self.scheme.fields, self.starts, strict=False):
            index, per_word = step // field.span, 32 // field.bits
            yield field, start + index // per_word, index % per_word * field.bits

    def assemble(self, xp: Any, codes: Any, fields: Sequence[Any]) -> Any:
        """Returns the words, given NumPy or `jax.numpy`, and integers with a row for each column.

        `codes` is `[columns, depth]`, and `fields` has the bits of each field's values.
        """

        def merge(values: Any, shifts: np.ndarray, length: int) -> Any:
            missing = (-len(values) % PANEL, length + -length % shifts.size - values.shape[1])
            values = xp.pad(values.astype(np.int32), [(0, count) for count in missing])
            return (values.reshape(len(values), -1, shifts.size) << shifts).sum(2, dtype=np.int32)

        def plane(width: int, lowest: int) -> Any:
            words = merge((codes >> lowest) & (2**width - 1), step_shifts(width), self.runs * RUN)
            return words.reshape(len(words), self.runs, width)

        parts = [
            merge(bits, np.arange(0, 32, field.bits, dtype=np.int32), self.count(field))
            for field, bits in zip(self.scheme.fields, fields, strict=True)
        ]
        runs = xp.concatenate([plane(*each) for each in self.planes()], 2)
        columns = xp.concatenate([*parts, runs.reshape(len(runs), -1)], 1)
        return columns.reshape(-1, PANEL, columns.shape[1]).swapaxes(1, 2)
