"""Decodes packed weights in jnp, bit for bit as their own formats define them."""

import math
import types
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.quant.layout import PANEL, Layout, step_shifts
from rlx_jax.lowering.common.quant.schemes import Field, field_value


def _from_half_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


CONVERSIONS: Any = types.SimpleNamespace(
    from_integer=lambda integers: integers.astype(jnp.float32),
    from_bits=lambda bits: lax.bitcast_convert_type(bits, jnp.float32),
    from_half_bits=_from_half_bits,
)


def look_up(table: tuple[int, ...], codes: Array) -> Array:
    """Returns the codes' entries in a table of 16 bytes, with selects that XLA can fuse."""
    words = np.array(table, np.int8).view("<i4")
    low, high = (jnp.where(codes & 4 != 0, words[i + 1], words[i]) for i in (0, 2))
    return jnp.where(codes & 8 != 0, high, low) << (24 - 8 * (codes & 3)) >> 24


def _codes(layout: Layout, words: Array) -> Array:
    """Returns `[..., steps, lanes]` codes from `[..., rows, lanes]` words."""
    (*leading, _, lanes), codes = words.shape, 0
    runs = words[..., layout.starts[-1] :, :].reshape(*leading, layout.runs, -1, 1, lanes)
    for width, lowest in layout.planes():
        shifts = lax.expand_dims(step_shifts(width), (*range(len(leading) + 2), -1))
        piece = (runs[..., lowest : lowest + width, :, :] >> shifts) & (2**width - 1)
        codes |= piece.reshape(*leading, -1, lanes) << lowest
    return jnp.asarray(codes)[..., : layout.depth, :]


def _field(layout: Layout, words: Array, index: int, field: Field | None = None) -> Array:
    """Returns a field's value for every step. `field` reads its bits in another format."""
    field, (*leading, _, lanes) = field or layout.scheme.fields[index], words.shape
    own = words[..., layout.starts[index] : layout.starts[index + 1], None, :]
    shifts = lax.expand_dims(
        np.arange(0, 32, field.bits, dtype=np.int32), (*range(own.ndim - 2), -1)
    )
    values = field_value(field, own, shifts, CONVERSIONS).reshape(*leading, -1, lanes)
    steps = jnp.repeat(values[..., : layout.count(field), :], min(field.span, layout.depth), -2)
    return steps[..., : layout.depth, :]


def decode(layout: Layout, words: Array) -> Array:
    """Returns float32 `[..., depth, lanes]` weights from `[..., rows, lanes]` words."""
    scheme, codes = layout.scheme, _codes(layout, words)
    levels = look_up(scheme.table, codes) if scheme.table else codes - scheme.offset
    fields = [_field(layout, words, index) for index in range(len(scheme.fields))]
    (scale, bias, zero), values = scheme.combine(fields), levels.astype(jnp.float32)
    values = scale * (values if zero is None else values - zero)
    if scheme.scales[0].format == "e8m0":
        exponents = _field(layout, words, 0, Field("u8", scheme.group)).astype(jnp.int32)
        values = jnp.where(exponents < 2, _times_subnormal(levels, exponents), values)
    return values if bias is None else values + bias


def _times_subnormal(levels: Array, exponents: Array) -> Array:
    """Returns `levels · 2 ** (exponents - 128)` by its bits, since XLA takes that scale for 0."""
    size = abs(levels)
    normal = lax.bitcast_convert_type(size.astype(jnp.float32), jnp.int32) + (exponents - 128 << 23)
    bits = jnp.where(size << exponents < 4, size << exponents + 21, normal)
    return CONVERSIONS.from_bits(bits | levels & -(2**31))


def decode_panels(layout: Layout, words: Array) -> Array:
    """Returns the `[..., depth, panels · 64]` weights of some whole panels."""
    panels = jnp.moveaxis(decode(layout, words), -3, -2)
    return panels.reshape(*panels.shape[:-2], math.prod(panels.shape[-2:]))


def decode_columns(layout: Layout, words: Array, columns: Array) -> Array:
    """Returns `[..., depth]`: the columns with these indices, which is a lookup of embeddings."""
    own = words[columns // PANEL, :, columns % PANEL]
    return decode(layout, own[..., None])[..., 0]


def unpack(
    words: Array,
    *,
    layout: Layout,
    shape: tuple[int, ...],
    is_transposed: bool,
    dtype: np.dtype,
    activations: object,
) -> Array:
    """Returns every matrix of a stack in `shape`, with its columns first if it `is_transposed`."""
    matrices = decode_panels(layout, words)[..., : layout.columns].astype(dtype)
    return (matrices.mT if is_transposed else matrices).reshape(*words.shape[:-3], *shape)
