"""`dequant_matmul` and its grouped form.

A few rows are bound by reading the weights, and go to `bands`. So do rows that are rounded to 8
bits. Many rows go to `gemm`, which decodes each slab once, into the cache.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.chains import Attached
from rlx_jax.lowering.common.quant.layout import PANEL, RUN
from rlx_jax.lowering.common.quant.matmul import PackedMap
from rlx_jax.lowering.contract import ANY_SIDES, Inlining, Launch, Lowering
from rlx_jax.lowering.llvm.affine import Tail, as_outputs, launch_with_tail, tail_gradients
from rlx_jax.lowering.llvm.elementwise import GENERATED
from rlx_jax.lowering.llvm.experts import ExpertRows, sort_by_expert
from rlx_jax.lowering.llvm.gemm import Blocking, FinishRow, Right, multiply_block
from rlx_jax.lowering.llvm.language import (
    PADDING,
    Program,
    Ref,
    block_length,
    ceil_div,
    loop,
    machine,
    round_up,
    when,
)
from rlx_jax.lowering.llvm.quant import panels
from rlx_jax.lowering.llvm.quant.bands import multiply_bands, tallest_band
from rlx_jax.lowering.llvm.row_loops import as_rows
from rlx_jax.lowering.llvm.runtime.launch import launch_kernel
from rlx_jax.lowering.llvm.tiles import Tile
from rlx_jax.policy.configs import Config, grid

_TASK_BYTES = (
    2**18
)  # A task of bands has about this many bytes of weights, which stay in the cache.
_TASK_ROWS = 96


def unsupported_reason(
    launch: Launch, *operands: object, linear_map: PackedMap, **attrs: object
) -> str | None:
    return panels.why_not(linear_map.layout)


def _sizes(linear_map: PackedMap) -> tuple[int, int]:
    return linear_map.T.outputs, linear_map.outputs


def _blocking(linear_map: PackedMap, rows: int, cores: int, config: Config) -> Blocking:
    """Returns blocks that cut no run and no panel."""
    usual = Blocking.fit(rows, *_sizes(linear_map), cores, config)
    tile = Tile.fit(rows, machine().lanes * machine().registers // 8)
    return Blocking(tile, usual.rows, round_up(usual.depth, RUN), round_up(usual.columns, PANEL))


def _right(program: Program, linear_map: PackedMap, words: Ref, blocking: Blocking) -> Right:
    if not linear_map.is_transposed:
        return panels.Decoded(linear_map.layout, words)
    scratch = program.private(PANEL, blocking.depth + PADDING)
    return panels.DecodedTranspose(linear_map.layout, words, scratch)


def _multiply(
    program: Program,
    x: Ref,
    words: Ref,
    finish: FinishRow,
    *,
    linear_map: PackedMap,
    config: Config,
) -> None:
    rows, tallest, (depth, columns) = len(x), tallest_band(linear_map), _sizes(linear_map)
    if linear_map.is_transposed or (rows > tallest and not linear_map.activations):
        blocking = _blocking(linear_map, rows, program.cores, config)
        for place in program.tasks(*blocking.grid(rows, columns)):
            right = _right(program, linear_map, words, blocking)
            multiply_block(
                program, x, right, finish, blocking, place, (rows, depth, columns), depth
            )
        return
    down, fitting = (
        ceil_div(rows, _TASK_ROWS),
        config.size("task_bytes", _TASK_BYTES) // (4 * words.strides[0]),
    )
    # With few tasks, single panels let a thread that wakes late still take its share.
    each = max(min(fitting, len(words) * down // (4 * program.cores)), 1)
    for across, block in program.tasks(ceil_div(len(words), each), down):
        top, first = block * _TASK_ROWS, across * each
        multiply_bands(
            program,
            linear_map,
            x.shifted(top).__getitem__,
            block_length(rows, top, _TASK_ROWS),
            words,
            lambda row, *others, top=top: finish(top + row, *others),
            height=min(rows, tallest),
            first_panel=first,
            panels=block_length(len(words), first, each),
        )


def _work(linear_map: PackedMap, rows: int) -> int:
    return linear_map.layout.depth * linear_map.layout.columns * (8 + rows) // 32


def _matmul(launch: Launch, linear_map: PackedMap, x: Array, words: Array, tail: Tail) -> Any:
    sums, work = ShapeDtypeStruct((len(x), linear_map.outputs), x.dtype), _work(linear_map, len(x))
    return launch_with_tail(
        launch, _multiply, (x, words), sums, tail, work=work, linear_map=linear_map
    )


def forward(
    launch: Launch,
    x: Array,
    words: Array,
    *,
    linear_map: PackedMap,
    epilogue: Attached | None = None,
) -> Any:
    tail = Tail(epilogue=epilogue)
    return as_outputs(_matmul(launch, linear_map, as_rows(x), words, tail), x.shape[:-1], tail)


def backward(
    launch: Launch, *inputs: Any, linear_map: PackedMap, epilogue: Attached | None = None
) -> tuple[Array | None, ...]:
    # `tail_gradients` counts a bias and a residual among the operands.
    with_addends = dataclasses.replace(
        launch, wanted=(*launch.wanted[:2], False, False, *launch.wanted[2:])
    )
    dz, (_, _, *dsides) = tail_gradients(with_addends, inputs, None, epilogue)
    x, words = inputs[:2]
    dx = _matmul(launch, linear_map.T, dz, words, Tail())[0] if launch.wanted[0] else None
    return dx if dx is None else dx.reshape(x.shape), None, *dsides


def _by_expert(
    program: Program,
    x: Ref,
    words: Ref,
    sorting: tuple[Ref, Ref],
    y: Ref,
    *,
    linear_map: PackedMap,
    fill: float,
    config: Config,
) -> None:
    """Gives each block of each expert's columns a task, which goes down all that expert's rows."""
    count, (depth, columns) = len(words), _sizes(linear_map)
    share = ceil_div(len(x), count)
    blocking = _blocking(linear_map, max(2 * share, 24), 1, config)
    if len(x) < 4 * program.cores:  # So few experts have rows that they must be cut to be shared.
        narrow = round_up(ceil_div(columns, 2 * program.cores), PANEL)
        blocking = dataclasses.replace(blocking, columns=min(blocking.columns, narrow))
    height, each = min(share, tallest_band(linear_map)), blocking.columns // PANEL
    for expert, across in program.tasks(count, ceil_div(columns, blocking.columns)):
        rows, own = ExpertRows.of(sorting, expert), words[expert]
        finish = rows.scatter(y)
        is_few = rows.count <= (
            len(x) if linear_map.activations else 0 if linear_map.is_transposed else 4
        )
        if not linear_map.is_transposed:
            with when(is_few):
                place = {
                    "first_panel": across * each,
                    "panels": block_length(len(own), across * each, each),
                }
                multiply_bands(
                    program,
                    linear_map,
                    lambda i, rows=rows: x[rows.index(i)],
                    rows.count,
                    own,
                    finish,
                    height=height,
                    **place,
                )
        if not linear_map.activations:
            with when(~is_few):
                right, sizes = (
                    _right(program, linear_map, own, blocking),
                    (rows.count, depth, columns),
                )
                for down in loop(ceil_div(rows.count, blocking.rows)):
                    multiply_block(
                        program,
                        rows.of_matrix(x),
                        right,
                        finish,
                        blocking,
                        (across, down),
                        sizes,
                        depth,
                    )
    ExpertRows.fill_the_rest(program, sorting, y, fill)


def _grouped(
    launch: Launch, linear_map: PackedMap, x: Array, words: Array, experts: Array, fill: float
) -> Array:
    (y,) = launch_kernel(
        launch,
        _by_expert,
        (x, words, sort_by_expert(experts, len(words))),
        [ShapeDtypeStruct((len(x), linear_map.outputs), x.dtype)],
        work=_work(linear_map, len(x)) * min(len(x), len(words)),
        linear_map=linear_map,
        fill=fill,
        config=launch.config,
    )
    return y


def grouped_forward(launch: Launch, *operands: Any, linear_map: PackedMap) -> Array:
    x, words, experts = operands
    return _grouped(launch, linear_map, x, words, experts, jnp.nan)


def grouped_backward(
    launch: Launch, *inputs: Any, linear_map: PackedMap
) -> tuple[Array, None, None]:
    _, words, experts, dy = inputs
    return _grouped(launch, linear_map.T, dy, words, experts, 0.0), None, None


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    configs=grid(slab_per_lane=(2048, 8192)) + grid(task_bytes=(2**16, 2**20)),
    inlining=Inlining(GENERATED, backward_sides=ANY_SIDES),
)
GROUPED = Lowering(grouped_forward, grouped_backward, unsupported_reason=unsupported_reason)
