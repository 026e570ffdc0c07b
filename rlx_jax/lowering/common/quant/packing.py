"""Chooses the codes and fields of any scheme, for the least squared error that a search finds.

For each group of weights it tries several scales, rounds the weights to each, and fits the scale
and the bias to those levels by least squares. The best pair is then rounded to the scheme's fields,
and the neighbours of a coarse field are tried too. llama.cpp's own choice is among the candidates
of its simple types, and its k-quants search in the same way with another weighting.

Arrays here are `[groups, steps, columns]`, so that sums over a group are elementwise.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.quant.decoding import CONVERSIONS, look_up
from rlx_jax.lowering.common.quant.layout import Layout
from rlx_jax.lowering.common.quant.schemes import Field, Scheme, field_value

T = TypeVar("T")

# The extreme weights of a group are put this many steps beyond the extreme levels.
_OVERSHOOTS = (0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1)
_FLOATS = {"f16": jnp.float16, "bf16": jnp.bfloat16, "e4m3": jnp.float8_e4m3fn}


def _divide(a: Array, b: Array) -> Array:
    return jnp.where(b != 0, a / b, 0.0)


def _sum(values: Array) -> Array:
    return values.sum(1, keepdims=True)


def _extreme(values: Array) -> Array:
    """Returns the value of the largest magnitude in each group, with its sign."""
    low, high = values.min(1, keepdims=True), values.max(1, keepdims=True)
    return jnp.where(-low > high, low, high)


def _nearest(scheme: Scheme, weights: Array, scale: Array, bias: Any) -> tuple[Array, Array]:
    """Returns the nearest code to each weight, and its level."""
    exact, levels = (weights - bias) * _divide(jnp.ones(()), scale), np.array(scheme.levels)
    if scheme.table is None:
        own = jnp.clip(jnp.round(exact), levels[0], levels[-1])
        return own.astype(jnp.int32) + scheme.offset, own
    values, codes = np.unique(levels, return_index=True)
    rank = sum((exact > float(edge)).astype(jnp.int32) for edge in (values[1:] + values[:-1]) / 2)
    own = look_up(tuple(np.resize(codes, 16).tolist()), jnp.asarray(rank))
    return own, look_up(scheme.table, own).astype(jnp.float32)


def _error(scheme: Scheme, weights: Array, scale: Array, bias: Any) -> Array:
    error = _sum(jnp.square(scale * _nearest(scheme, weights, scale, bias)[1] + bias - weights))
    return jnp.where(jnp.isnan(error), jnp.inf, error)


def _best(attempt: Callable[[Any], tuple[Array, T]], options: Sequence[Any]) -> T:
    """Returns, for each group, the result of the option that has the least error."""

    def step(best: tuple[Array, T], option: Array) -> tuple[tuple[Array, T], None]:
        found = attempt(option)
        return jax.tree.map(lambda a, b: jnp.where(found[0] < best[0], a, b), found, best), None

    stacked = jnp.asarray(options, jnp.float32)
    types = jax.eval_shape(attempt, stacked[0])
    start = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), types[1])
    return lax.scan(step, (jnp.full(types[0].shape, jnp.inf, jnp.float32), start), stacked)[0][1]


def _to_bits(field: Field, values: Array, nudge: Any = 0) -> Array:
    """Rounds values to a field, and then moves them by `nudge` of its steps if it is coarse."""
    nudge = jnp.asarray(nudge).astype(jnp.int32)
    if field.bounds:
        return jnp.clip(jnp.round(values).astype(jnp.int32) + nudge, *field.bounds) & 255
    if field.format == "f32":
        return lax.bitcast_convert_type(values, jnp.int32)
    if field.format == "e8m0":
        return jnp.clip((lax.bitcast_convert_type(values, jnp.int32) >> 23) + 1 + nudge, 0, 254)
    if field.format == "e4m3":
        rounded = jnp.minimum(values, 448.0).astype(_FLOATS["e4m3"])
        return jnp.clip(lax.bitcast_convert_type(rounded, jnp.uint8) + nudge, 0, 126)
    rounded = values.astype(_FLOATS[field.format])
    return lax.bitcast_convert_type(rounded, jnp.uint16).astype(jnp.int32)


def _from_bits(field: Field, bits: Array) -> Array:
    return field_value(field, bits, 0, CONVERSIONS)


def _round(fields: Sequence[Field], values: Array) -> Array:
    """Rounds to a lone float field, so that the search sees the error that will really be made."""
    is_fine = len(fields) == 1 and fields[0].bits > 8
    return _from_bits(fields[0], _to_bits(fields[0], values)) if is_fine else values


def _fit_symmetric(scheme: Scheme, weights: Array) -> tuple[Array, Array]:
    levels, last = sorted(scheme.levels), scheme.scales[-1]
    extreme, gap = _extreme(weights), (levels[-1] - levels[0]) / (len(levels) - 1)
    is_signed = last.format not in ("e4m3", "e8m0")
    ends = [levels[0], levels[-1]] if is_signed else [levels[-1]]
    extreme = extreme if is_signed else abs(extreme)

    def attempt(option: Array) -> tuple[Array, Array]:
        scale, refits = extreme / option[0], option[1]
        own = _nearest(scheme, weights, scale, 0.0)[1]
        scale = jnp.where(refits > 0, _divide(_sum(own * weights), _sum(own * own)), scale)
        scale = _round(scheme.scales, scale)
        return _error(scheme, weights, scale, 0.0), scale

    options = [(end, 0) for end in ends]
    options += [(levels[0 if is_signed else -1] + gap * more, 1) for more in _OVERSHOOTS]
    options += [(levels[-1] + gap * more, 1) for more in (0, 0.5) * is_signed]
    return _best(attempt, options), jnp.zeros_like(extreme)


def _fit_affine(scheme: Scheme, weights: Array) -> tuple[Array, Array]:
    is_negative, count = len(scheme.biases) == 2, weights.shape[1]
    low, high = weights.min(1, keepdims=True), weights.max(1, keepdims=True)
    low, total = jnp.minimum(low, 0) if is_negative else low, _sum(weights)

    def attempt(option: Array) -> tuple[Array, tuple[Array, Array]]:
        # Half of an overshoot goes to each end, or all of it to the top.
        scale = (high - low) / (scheme.levels[-1] + option[0])
        own = _nearest(scheme, weights, scale, low + scale * option[0] * option[1])[1]
        first, second, mixed = _sum(own), _sum(own * own), _sum(own * weights)
        slope = _divide(count * mixed - first * total, count * second - first * first)
        level = (total - slope * first) / count
        if is_negative:
            slope, level = jnp.where(level > 0, _divide(mixed, second), slope), level.clip(max=0)
        scale, bias = jnp.where(option[2] > 0, slope, scale), jnp.where(option[2] > 0, level, low)
        scale, bias = _round(scheme.scales, scale), _round(scheme.biases, bias)
        return _error(scheme, weights, scale, bias), (scale, bias)

    options = [
        (more, share, 1) for more in _OVERSHOOTS for share in (0, 0.5, 1)[: 1 + 2 * bool(more)]
    ]
    return _best(attempt, [(0, 0, 0), *options])


def _share(fields: Sequence[Field], values: Array) -> tuple[list[Array], Array]:
    """Returns the bits of the wider of two fields, and its value for each group."""
    if len(fields) < 2:
        return [], jnp.ones(())
    wide, narrow = fields
    size = min(wide.span // narrow.span, len(values))
    low, high = narrow.bounds or (0, 448)
    extreme = _extreme(values.reshape(-1, size, values.shape[-1]))
    bits = _to_bits(wide, extreme / (low or high))
    return [bits], jnp.repeat(_from_bits(wide, bits), size, 0)


def pack_columns(layout: Layout, matrix: Array) -> Array:
    """Returns the words of some columns of a float32 matrix, from the start of a panel on."""
    scheme, columns = layout.scheme, matrix.shape[1]
    padded = jnp.pad(matrix, [(0, -layout.depth % scheme.group), (0, 0)])
    weights = padded.reshape(-1, scheme.group, columns)
    scale, bias = (_fit_affine if scheme.biases else _fit_symmetric)(scheme, weights)
    sign = -1 if len(scheme.biases) == 2 else 1
    sides = [(scheme.scales, scale), (scheme.biases, sign * bias)][: 1 + bool(scheme.biases)]
    shared = [_share(*side) for side in sides]

    def finish(bits: list[Array]) -> tuple[Array, Any]:
        parts = zip(sides, shared, bits, strict=True)
        values = [factor * _from_bits(fields[-1], own) for (fields, _), (_, factor), own in parts]
        return values[0], sign * values[1] if scheme.biases else 0.0

    def attempt(nudges: Array) -> tuple[Array, list[Array]]:
        parts = zip(sides, shared, nudges, strict=True)
        bits = [_to_bits(f[-1], _divide(v, factor), n) for (f, v), (_, factor), n in parts]
        return _error(scheme, weights, *finish(bits)), bits

    nudges = (0, -1, 1) if scheme.scales[-1].bits <= 8 else (0,)
    bits = _best(attempt, list(itertools.product(nudges, repeat=len(sides))))
    codes = _nearest(scheme, weights, *finish(bits))[0].reshape(-1, columns)[: layout.depth]
    fields = [each for (wide, _), own in zip(shared, bits, strict=True) for each in (*wide, own)]
    return layout.assemble(jnp, codes.T, [field[:, 0].T for field in fields])
