"""Multiplies by packed weights, which are decoded in registers and never stored.

Only the left operand of a tensor core's matmul can come from registers, so this computes the
transpose: a panel's 64 columns are the rows of that operand, and `x` streams through shared memory.
With few rows, programs also split the depth, so that enough loads are in flight to fill the GPU.
"""

import functools
import operator
import types
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from rlx_jax.lowering.common.quant.decoding import look_up
from rlx_jax.lowering.common.quant.layout import PANEL, RUN, Layout
from rlx_jax.lowering.common.quant.matmul import PackedMap
from rlx_jax.lowering.common.quant.schemes import field_value
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import tensor_cores
from rlx_jax.lowering.mosaic_gpu.formulas import compute
from rlx_jax.lowering.mosaic_gpu.launching import launch_kernel
from rlx_jax.lowering.mosaic_gpu.matmul_tiles import piece
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Line
from rlx_jax.lowering.mosaic_gpu.streams import Ring, Stream, windows
from rlx_jax.lowering.mosaic_gpu.tensor_cores import Product, TensorCores, pad_to
from rlx_jax.lowering.pallas import Ref
from rlx_jax.policy.configs import grid

_STRIP = 8  # The tensor cores' layout can be cut after this many steps.
_FEWEST_RUNS = 8  # A part of the depth has at least this many.


def _from_half_bits(bits: Array) -> Array:
    """Converts by arithmetic, so that every value in a register stays 32 bits wide."""
    exponent, fraction = (bits >> 10) & 31, bits & 1023
    whole = jnp.where(exponent > 0, fraction + 1024, fraction).astype(jnp.float32)
    unit = lax.bitcast_convert_type((jnp.maximum(exponent, 1) + 102) << 23, jnp.float32)
    size = jnp.where(exponent < 31, whole * unit, jnp.where(fraction > 0, jnp.nan, jnp.inf))
    return jnp.where(bits > 0x7FFF, -size, size)


_CONVERSIONS: Any = types.SimpleNamespace(
    from_integer=lambda integers: integers.astype(jnp.float32),
    from_bits=lambda bits: lax.bitcast_convert_type(bits, jnp.float32),
    from_half_bits=_from_half_bits,
)


def unsupported_reason(
    launch: Launch, *operands: Any, linear_map: PackedMap, **attrs: object
) -> str | None:
    group = linear_map.layout.scheme.group
    objections = {
        "takes no transposed weights": linear_map.is_transposed,
        "does not round its inputs to int8": linear_map.activations,
        f"takes blocks of 8, 16 or a multiple of {RUN} weights, not {group}": group % RUN
        and group not in (8, 16),
    }
    found = next((reason for reason, holds in objections.items() if holds), None)
    return tensor_cores.unsupported_reason(launch) or found


def _decode_run(cores: TensorCores, layout: Layout, panel: Ref, run: Array) -> Array:
    """Returns a run of a panel as a float32 `[64, 32]` tile."""
    registers, scheme = cores.registers(PANEL, _STRIP), layout.scheme

    @functools.cache
    def code_word(row: int) -> Line:
        return registers.load_line(
            panel.at[layout.starts[-1] + run * scheme.bits + row], DOWN, None
        )

    @functools.cache
    def fields(step: int) -> Any:
        def decode(words: list[Array], shifts: list[Array]) -> Any:
            parts = zip(scheme.fields, words, shifts, strict=True)
            return scheme.combine([field_value(*part, _CONVERSIONS) for part in parts])

        _, rows, shifts = zip(*layout.field_places(run * RUN + step), strict=True)
        words = [registers.load_line(panel.at[row], DOWN, None) for row in rows]
        return compute(registers, decode, words, list(shifts))

    def weights(first: int, steps: Array, words: list[list[Array]], known: Any) -> Array:
        pieces = []
        for (width, lowest), own in zip(layout.planes(), words, strict=True):
            word = own[0] if len(own) == 1 else jnp.where(steps < 4, own[0], own[1])
            shift = 8 * (steps & 3) + (width * ((first + steps) >> 2) & 7)
            pieces.append(((word >> shift) & (2**width - 1)) << lowest)
        codes, (scale, bias, zero) = functools.reduce(operator.or_, pieces), known
        levels = look_up(scheme.table, codes) if scheme.table else codes - scheme.offset
        values = scale * (levels.astype(jnp.float32) - (0.0 if zero is None else zero))
        return values if bias is None else values + bias

    def strip(first: int) -> Array:
        # The steps of a strip are in one word of each plane, or in two of a plane of bytes.
        rows = [
            range(low + first * w // 32, low + ((first + _STRIP) * w - 1) // 32 + 1)
            for w, low in layout.planes()
        ]
        words, known = (
            [list(map(code_word, own)) for own in rows],
            fields(first - first % min(scheme.group, RUN)),
        )
        return compute(
            registers, functools.partial(weights, first), registers.index(ACROSS), words, known
        )

    return jnp.concatenate([strip(first) for first in range(0, RUN, _STRIP)], 1)


def forward(launch: Launch, x: Array, words: Array, *, linear_map: PackedMap) -> Array:
    layout, flat = linear_map.layout, x.reshape(-1, x.shape[-1])
    cores = TensorCores(launch, x.dtype, granule=RUN)
    # These many rows of `x` share each decoding.
    height = min(max(pl.next_power_of_2(len(flat)), RUN), launch.config.size("rows", 128))
    padded, ring = pad_to(flat, height, RUN), Ring(cores, [(height, RUN)], 4)
    blocks = len(padded) // height
    wanted = launch.resident_programs(8) // (blocks * layout.panels)
    parts = max(min(wanted, layout.runs // _FEWEST_RUNS), 1)

    def kernel(
        part: Array, panel: Array, block: Array, rows: Any, words: Ref, out: Ref, slots: Any
    ) -> None:
        first, stop = (lax.div(layout.runs * edge, parts) for edge in (part, part + 1))
        own = piece(block, height)
        stream = Stream(
            ring, slots, stop - first, lambda i: [windows(rows, own, piece(first + i, RUN))]
        )

        def step(turn: Array, total: Array) -> Array:
            weights = cores.split_tile(_decode_run(cores, layout, words.at[panel], first + turn))
            return cores.multiply(
                Product(weights, stream.take(turn)[0], total, right_is_transposed=True)
            )[0]

        total = lax.fori_loop(0, stop - first, step, cores.registers(PANEL, height).full(0))
        cores.store(out.at[part, piece(panel, PANEL), own], total)

    shape, dtype = (
        (parts, layout.panels * PANEL, len(padded)),
        x.dtype if parts == 1 else jnp.float32,
    )
    (sums,) = launch_kernel(
        launch,
        kernel,
        [cores.split(padded), words],
        [ShapeDtypeStruct(shape, dtype)],
        name="dequant_matmul",
        grid=(parts, layout.panels, blocks),
        shared=[ring.types],
    )
    y = sums[:, : layout.columns, : len(flat)].sum(0).T.astype(x.dtype)
    return y.reshape(*x.shape[:-1], layout.columns)


LOWERING = Lowering(
    forward,
    unsupported_reason=unsupported_reason,
    configs=grid(rows=(64,), programs_per_core=(4, 16)),
)
