"""Kernels that are elementwise throughout: SwiGLU, and gates with any activation."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax import Array

from rlx_jax.lowering.common import gate, swiglu
from rlx_jax.lowering.common.rows import Formula as RowFormula
from rlx_jax.lowering.common.rows import on_rows
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm.elementwise import GENERATED, Formula, on_floats
from rlx_jax.lowering.llvm.language import Program, Ref, block_length, ceil_div, spans
from rlx_jax.lowering.llvm.runtime.launch import launch_kernel, like

_TASK_ELEMENTS = 2**15  # Enough to hide the cost of taking a task, and few enough to share evenly.
_AHEAD = 1024  # Elements that are fetched early. The hardware's prefetcher stops at each page.


def _map(program: Program, inputs: list[Ref], outputs: list[Ref], *, f: Formula) -> None:
    size = len(inputs[0])
    for task in program.tasks(ceil_div(size, _TASK_ELEMENTS)):
        first = task * _TASK_ELEMENTS
        for span in spans(block_length(size, first, _TASK_ELEMENTS), first):
            for ref in inputs:
                ref.prefetch(span.start + _AHEAD)
            for ref, value in zip(outputs, f(*(ref[span] for ref in inputs)), strict=True):
                ref[span] = value


@dataclasses.dataclass(frozen=True)
class _FlatRows:
    """`common.rows.Rows` for formulas that read no index and no column, so that rows can join."""

    launch: Launch
    name: str

    def map(
        self,
        f: RowFormula,
        matrices: Sequence[Array],
        columns: Sequence[Array],
        dtypes: Sequence[np.dtype],
        wide: np.dtype,
    ) -> Sequence[Array]:
        inputs = [matrix.ravel() for matrix in matrices]
        (results,) = launch_kernel(
            self.launch,
            _map,
            [inputs],
            [[like(inputs[0], dtype) for dtype in dtypes]],
            work=inputs[0].size * len(inputs),
            f=on_floats(lambda *values: f(None, *values), len(inputs)),
        )
        return [result.reshape(matrices[0].shape) for result in results]


def _slower_reason(launch: Launch, *operands: object, **attrs: object) -> str | None:
    # On whole arrays this kernel is the faster one, but a lowering cannot see what feeds it.
    return "a gate often reads two halves of one array, which XLA fuses and this would need copied"


SWIGLU = dataclasses.replace(
    on_rows(swiglu, _FlatRows, "swiglu"),
    slower_reason=_slower_reason,
    inlining=swiglu.inlining(GENERATED),
)
GATE = dataclasses.replace(
    on_rows(gate, _FlatRows, "gate"),
    unsupported_reason=gate.needing_only(GENERATED),
    slower_reason=_slower_reason,
)
