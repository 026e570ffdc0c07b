"""Rotary position embedding (Su et al., 2021, arXiv:2104.09864).

A row is one position with all its heads. A program loads its rows of the tables once, and goes
through the heads. The two features of a pair are either half a head apart, and then in two tiles,
or neighbours, and then in one thread's registers.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.lowering.common import rope
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import launching
from rlx_jax.lowering.mosaic_gpu.blocks import USUAL, Block, Span, Tiling
from rlx_jax.lowering.mosaic_gpu.registers import Registers, inline
from rlx_jax.lowering.pallas import Index, Ref, like, untimed

_HEADS = 4  # A program takes this many heads.


def unsupported_reason(launch: Launch, x: Any, *tables: Any, interleaved: bool) -> str | None:
    if interleaved and x.shape[-1] % 2:
        return f"takes interleaved pairs only in heads of an even size, not {x.shape[-1]}"
    return launching.unsupported_reason(launch, x, *tables)


def _swap_neighbours(registers: Registers, tile: Array) -> Array:
    """Exchanges each even column with the next. A thread's vector holds whole pairs."""
    if registers.launch.interpret:
        return tile.reshape(-1, 2)[:, ::-1].reshape(tile.shape)
    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=registers.layout)

    @inline(arg_types=(registers.layout,), return_type=result)
    def swap(_: object, array: Any) -> mgpu.FragmentedArray:
        def in_vector(vector: Any) -> Any:
            parts = (slice(i ^ 1, (i ^ 1) + 1) for i in range(array.layout.vector_length))
            return mgpu.utils.vector_concat([mgpu.utils.vector_slice(vector, p) for p in parts])

        swapped = np.frompyfunc(in_vector, 1, 1)(array.registers)
        return mgpu.FragmentedArray(_registers=swapped, _layout=array.layout, _is_signed=None)

    return swap(tile)


def _shifted(block: Block, offset: Index) -> Block:
    columns = Span(block.columns.start + offset, block.columns.size)
    return dataclasses.replace(block, columns=columns)


def forward(launch: Launch, x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    (heads, size), count = x.shape[-2:], cos.shape[-1]
    flat, tables = x.reshape(-1, heads * size), [t.reshape(-1, count) for t in (cos, sin)]
    if interleaved:  # A pair (a, b) becomes (a·cos - b·sin, b·cos + a·sin).
        pairs = [tables[0]] * 2, [-tables[1], tables[1]]
        tables = [jnp.stack(pair, -1).reshape(-1, 2 * count) for pair in pairs]
    cut = functools.partial(Tiling.of, launch, arrays=[x], most=USUAL, alignment=size)
    tiling = cut(tables[0].shape)
    # The tables may cover only the first features of a head. The rest pass through.
    rest = size - 2 * count

    def kernel(i: Array, group: Array, x_ref: Ref, cos_ref: Ref, sin_ref: Ref, y_ref: Ref) -> None:
        def turn(table: Block) -> None:
            def one_head(head: Array, _: None) -> None:
                first = _shifted(table, head * size)
                a = first.load(x_ref)
                if interleaved:
                    first.store(y_ref, a * cos + _swap_neighbours(table.registers, a) * sin)
                else:
                    second = _shifted(first, count)
                    b = second.load(x_ref)
                    first.store(y_ref, a * cos - b * sin)
                    second.store(y_ref, b * cos + a * sin)

            cos, sin = table.load(cos_ref), table.load(sin_ref)
            lax.fori_loop(group * _HEADS, jnp.minimum((group + 1) * _HEADS, heads), one_head, None)

        def rows_of_heads(rows: Span, _: None) -> None:
            tiling.across.fold_all(lambda columns, _: turn(tiling.block(rows, columns)))
            if rest:
                copy_rest(rows)

        def copy_rest(rows: Span) -> None:
            def copy(head: Array, block: Block) -> None:
                block = dataclasses.replace(block, rows=Span(rows.start + block.rows.start, height))
                block = _shifted(block, head * size + 2 * count)
                block.store(y_ref, block.load(x_ref, None))

            def one_head(head: Array, _: None) -> None:
                whole = dataclasses.replace(own, down=own.down.among(1), across=own.across.among(1))
                whole.each(0, 0, functools.partial(copy, head))

            own = cut((rows.size, rest))
            height = own.down.size
            lax.fori_loop(group * _HEADS, jnp.minimum((group + 1) * _HEADS, heads), one_head, None)

        tiling.down.fold(i, rows_of_heads)

    grid = tiling.down.programs, pl.cdiv(heads, _HEADS)
    options = {"name": "rope", "grid": grid}
    (y,) = launching.launch_kernel(launch, kernel, [flat, *tables], [like(flat)], **options)
    return y.reshape(x.shape)


def backward(launch: Launch, *inputs: Array, interleaved: bool) -> tuple[Array, Array, Array]:
    return rope.backward_with(functools.partial(forward, launch), *inputs, interleaved=interleaved)


LOWERING = Lowering(forward, backward, unsupported_reason=unsupported_reason, slower_reason=untimed)
