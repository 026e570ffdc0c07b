"""The call that takes the place of plain attention."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.patterns.attention.conditions import Test, conjunction
from rlx_jax.passes.patterns.attention.masks import Band
from rlx_jax.primitives.attention import Dropout, attention_for


@dataclasses.dataclass(frozen=True)
class Form:
    """Everything that is static about one match of attention."""

    scale: float
    softcap: float | None
    signs: tuple[int, ...]
    """For each factor of the queries, whether it multiplies or divides."""
    output_signs: tuple[int, ...]
    """The same for each factor of the output."""
    weights: tuple[float, ...]
    """The multiplier of each bias."""
    mask: tuple[Test, ...]
    """The tests that a score must pass to count."""
    kept: tuple[Test, ...]
    """The tests that a weight must pass to survive dropout."""
    output_scale: float
    sink: float | None
    """The sink of every query, if it is a constant. Other sinks are the last operand."""
    band: Band | None
    source: PlainAttention
    precision: str | None
    layout: layouts.Layout
    """Where each element of the replaced result, of shape `shape`, lies in the kernel's."""
    shape: layouts.Shape


def attend(query: Array, key: Array, value: Array, *others: Array, form: Form) -> Array:
    """Calls the attention kernel. `others` go with the tuples of `form`, in their order."""
    rest, wide = iter(others), accumulator(query)
    factors, output_factors, biases, masks, kept = (
        list(itertools.islice(rest, len(part)))
        for part in (form.signs, form.output_signs, form.weights, form.mask, form.kept)
    )
    if factors:  # A scaled query could overflow or lose bits where the scores did not.
        query, key, value = (array.astype(wide) for array in (query, key, value))
    sinks = next(rest, None if form.sink is None else jnp.full((1, 1, 1), form.sink, wide))
    survivors = conjunction(kept, form.kept)
    with jax.default_matmul_precision(form.precision):
        output = attention_for(
            form.source,
            _multiply(query, factors, form.signs),
            key,
            value,
            sum_biases(biases, form.weights, wide),
            conjunction(masks, form.mask),
            scale=form.scale,
            logit_softcap=form.softcap,
            dropout=None if survivors is None else Dropout(survivors, form.output_scale),
            sinks=sinks,
            **_window(form.band, query.shape[1], key.shape[1]),
        )
    if survivors is None and form.output_scale != 1:
        output = output.astype(wide) * form.output_scale
    output = _multiply(output, output_factors, form.output_signs)
    return layouts.arrange(output, form.layout, form.shape)


def _multiply(array: Array, factors: Sequence[Array], signs: Sequence[int]) -> Array:
    for factor, sign in zip(factors, signs, strict=True):
        array, factor = (each.astype(accumulator(array)) for each in (array, factor))
        array = array * factor if sign == 1 else array / factor
    return array


def sum_biases(biases: Sequence[Array], weights: Sequence[float], wide: np.dtype) -> Array | None:
    """Returns the weighted sum of the biases, or None if there are none."""
    if tuple(weights) == (1,):  # A lone bias keeps its dtype, so that no wide copy is stored.
        return biases[0]
    addends = [bias.astype(wide) * weight for bias, weight in zip(biases, weights, strict=True)]
    return functools.reduce(operator.add, addends) if addends else None


def _window(band: Band | None, queries: int, keys: int) -> dict[str, Any]:
    """Returns the options of `attention_for` that hide the scores outside a band."""
    low, high = band or (-queries, keys)
    # Shifting the queries by `high` makes the band end at each query's own position.
    if low > 1 - queries:
        return {"query_offset": high, "local_window_size": (high - low, 0)}
    return {"query_offset": high, "is_causal": True} if high < keys - 1 else {}
