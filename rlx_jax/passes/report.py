"""What `explain` returns, and how it is shown."""

import collections
import dataclasses
import html
import os
from collections.abc import Sequence
from typing import Literal, overload

from rlx_jax.ir.equations import Role
from rlx_jax.ir.kinds import OpKind

_COLUMNS = ("calls", "kind", "role", "input", "path", "backend", "source", "reason")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One kernel call in a `Report`, with the lowering that it gets.

    A derivative carries its forward's kind and source line.
    """

    kind: OpKind
    """The kind of the kernel."""
    role: Role
    """`"forward"`, `"backward"` for a VJP, or `"tangent"` for a JVP."""
    path: Literal["native", "common"]
    """`"native"` for a backend's own kernel, or `"common"` for the portable body."""
    backend: str
    """The backend's name, such as `"llvm"` or `"triton"`, or else `"common"`."""
    reason: str
    """Why that lowering was chosen."""
    input: str
    """The type of the first input, such as `f32[8,128]`."""
    source: str | None
    """The `file:line` of your code that made the call, if JAX recorded one."""
    name: str = ""
    """The name of its kind, or of a custom op."""


@dataclasses.dataclass(frozen=True)
class Fusion:
    """A kernel call that `fuse` made from plain code, or extended with its neighbours."""

    kind: OpKind
    """The kind of the kernel."""
    reason: str
    """What it was raised from, and what it took in."""
    source: str | None
    """The `file:line` of your code, if JAX recorded one."""


@dataclasses.dataclass(frozen=True)
class NearMiss:
    """Code that resembles a kernel, but does not run as one."""

    kind: OpKind | None
    """The kind that it resembles, or None for a whole function that is not fused."""
    reason: str
    """What stood in the way."""
    source: str | None
    """The `file:line` of your code, if JAX recorded one."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Sequence[Entry]):
    """The result of `explain`: a sequence of one `Entry` for each kernel call, in program order.

    It prints as its summary and a table, in which equal entries share a row.
    """

    device: str
    """The name of the device for which the lowerings were chosen."""
    entries: list[Entry]
    """The kernel calls, which indexing or iterating over the report gives too."""
    near_misses: list[NearMiss]
    """The code that resembles a kernel and was left as it is."""
    fusions: list[Fusion] = dataclasses.field(default_factory=list)
    """The kernel calls that `fuse` made or extended."""
    summary: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    """How many forward calls are kernels, and how many there are with the near misses, as in
    `{"norms": (24, 25)}`. The keys are those of `"attention"`, `"norms"`, `"rotary"`,
    `"convolutions"` and `"losses"` that occur."""

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        return self.entries[index]

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows()] if self.entries else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*self._opening(), self._title(), *lines, *self._notes()])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            style = 'style="text-align: left"'
            return f"<tr>{''.join(f'<{tag} {style}>{html.escape(c)}</{tag}>' for c in cells)}</tr>"

        body = "".join(row(cells, "td") for cells in self._rows())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        caption = f"<caption>{html.escape(self._title())}</caption>"
        opening = "".join(f"<p><b>{line}</b></p>" for line in self._opening())
        return f"{opening}<table>{caption}{row(_COLUMNS, 'th')}{body}</table>{notes}"

    def _opening(self) -> list[str]:
        counts = [f"{name} {kernels} of {total}" for name, (kernels, total) in self.summary.items()]
        return [", ".join(counts)] if counts else []

    def _title(self) -> str:
        native = sum(entry.path == "native" for entry in self.entries)
        return f"{len(self)} kernel call(s) on {self.device}, {native} native"

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (str(count), e.name, e.role, e.input, e.path, e.backend, _short(e.source), e.reason)
            for e, count in collections.Counter(self.entries).items()
        ]

    def _notes(self) -> list[str]:
        fusions = [
            f"{count} × {fusion.kind} at {_short(fusion.source)}: {fusion.reason}"
            for fusion, count in collections.Counter(self.fusions).items()
        ]
        return fusions + [
            f"No {f'{miss.kind} kernel' if miss.kind else 'fusion'} at {_short(miss.source)}: "
            f"{miss.reason}"
            for miss in self.near_misses
        ]


def _short(source: str | None) -> str:
    return os.path.basename(source) if source else "?"
