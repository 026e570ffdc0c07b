"""Rotary embeddings, in one pass over the array. The backward is the same loop, transposed.

`common.rotation` gives the formula. The public op's tables are a special case of its tables.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import rotation
from rlx_jax.lowering.common.rotation import Rotation
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.llvm.language import Index, Program, Ref, iota, spans, swap_pairs, where
from rlx_jax.lowering.llvm.row_loops import as_rows, each_row
from rlx_jax.lowering.llvm.runtime.launch import launch_kernel, like

_FEWEST_FEATURES = 8
_TASK_ELEMENTS = 2**15
_AHEAD = 1024  # Elements that are fetched early. The hardware's prefetcher stops at each page.

_Run = tuple[int, int]
"""For adjacent axes along which the tables vary, the rows between two entries, and the entries."""


def _turn_halves(x: Ref, cos: Ref, sin: Ref, y: Ref, count: int, is_transposed: bool) -> None:
    """Turns the pairs `(i, i + count)` of one row."""
    second = len(cos) - count  # This is 0 if the two features of a pair share an entry.
    for span in spans(count):
        x.prefetch(2 * span.start + _AHEAD)
        a, b, sin1, sin2 = x[span], x[span + count], sin[span], sin[span + second]
        if is_transposed:
            sin1, sin2 = -sin2, -sin1
        y[span] = a * cos[span] - b * sin1
        y[span + count] = b * cos[span + second] + a * sin2


def _turn_neighbours(x: Ref, cos: Ref, sin: Ref, y: Ref, count: int, is_transposed: bool) -> None:
    """Turns the pairs `(2i, 2i + 1)` of one row. A vector always holds whole pairs."""
    for span in spans(2 * count):
        x.prefetch(span.start + _AHEAD)
        own, sines = x[span], sin[span]
        signed = where((iota() & 1).equals(0), -sines, sines)
        mixed = swap_pairs(own * signed) if is_transposed else swap_pairs(own) * signed
        y[span] = own * cos[span] + mixed


def _rotate(
    program: Program,
    x: Ref,
    cos: Ref,
    sin: Ref,
    y: Ref,
    *,
    runs: tuple[_Run, ...],
    count: int,
    interleaved: bool,
    is_transposed: bool,
) -> None:
    (rows, size), turn = x.shape, _turn_neighbours if interleaved else _turn_halves
    for row in each_row(program, rows, size, _TASK_ELEMENTS):
        entry: Index = 0
        for step, length in runs:
            entry = entry * length + row // step % length
        turn(x[row], cos[entry], sin[entry], y[row], count, is_transposed)
        for span in spans(size - 2 * count, 2 * count):
            y[row, span] = x[row, span]


def _runs(shape: tuple[int, ...], table: tuple[int, ...]) -> tuple[_Run, ...]:
    """Says how a row's number gives that of its row in the tables."""
    runs, step = [], math.prod(shape[:-1])
    for varies, axes in itertools.groupby(range(len(shape) - 1), lambda axis: table[axis] > 1):
        length = math.prod(shape[axis] for axis in axes)
        step //= length
        runs += [(step, length)] * varies
    return tuple(runs)


def _launch(
    launch: Launch, x: Array, cos: Array, sin: Array, spec: Rotation, dtype: np.dtype, back: bool
) -> Array:
    if spec.interleaved and cos.shape[-1] < spec.rotary_dim:  # Each lane loads an entry of its own.
        cos, sin = jnp.repeat(cos, 2, -1), jnp.repeat(sin, 2, -1)
    rows = as_rows(x)
    (y,) = launch_kernel(
        launch,
        _rotate,
        [rows, as_rows(cos), as_rows(sin)],
        [like(rows, dtype)],
        work=x.size,
        runs=_runs(x.shape, cos.shape),
        count=spec.rotary_dim // 2,
        interleaved=spec.interleaved,
        is_transposed=back,
    )
    return y.reshape(x.shape)


def forward(launch: Launch, x: Array, cos: Array, sin: Array, *, spec: Rotation) -> Array:
    return _launch(launch, x, cos, sin, spec, spec.dtype, False)


def backward(
    launch: Launch, x: Array, cos: Array, sin: Array, dy: Array, *, spec: Rotation
) -> tuple[Array, Array, Array]:
    # The tables are seldom learnt, so their gradients are left to XLA, which can drop them.
    dx = _launch(launch, dy, cos, sin, spec, x.dtype, True)
    return dx, *rotation.table_gradients(x, cos, dy, spec)


def _slower_reason(
    launch: Launch, x: ShapeDtypeStruct, *tables: object, **attrs: object
) -> str | None:
    if x.size < rotation.FEWEST_ELEMENTS:
        return "XLA is as fast for so small an array, and fuses with its neighbours"
    return "heads this small leave most lanes idle" if x.shape[-1] < _FEWEST_FEATURES else None


def _spec(x: Array, cos: Array, interleaved: bool) -> Rotation:
    """Describes a call of the public op, whose tables have no axis for the heads."""
    return Rotation(x.ndim, 2 * cos.shape[-1], interleaved, x.dtype)


def _public_forward(
    launch: Launch, x: Array, cos: Array, sin: Array, *, interleaved: bool
) -> Array:
    return forward(launch, x, cos[..., None, :], sin[..., None, :], spec=_spec(x, cos, interleaved))


def _public_backward(
    launch: Launch, x: Array, cos: Array, sin: Array, dy: Array, *, interleaved: bool
) -> tuple[Array, Array, Array]:
    spec = _spec(x, cos, interleaved)
    dx, dcos, dsin = backward(launch, x, cos[..., None, :], sin[..., None, :], dy, spec=spec)
    return dx, dcos.squeeze(-2), dsin.squeeze(-2)


ROTATION = Lowering(forward, backward, slower_reason=_slower_reason)
LOWERING = Lowering(_public_forward, _public_backward, slower_reason=_slower_reason)
