"""The call that takes the place of plain attention."""

import dataclasses
import functools
import itertools
import operator
from typing import Any

import jax
from jax import Array

from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.patterns.attention.masks import Band
from rlx_jax.primitives.attention import attention_for


@dataclasses.dataclass(frozen=True)
class Form:
    """Everything that is static about one match of attention."""

    scale: float
    softcap: float | None
    signs: tuple[int, ...]
    """For each factor of the queries, whether it multiplies or divides."""
    weights: tuple[float, ...]
    """The multiplier of each bias."""
    keeps: tuple[bool, ...]
    """For each mask, the value under which a score counts."""
    band: Band | None
    source: PlainAttention
    precision: str | None
    layout: layouts.Layout
    """Where each element of the replaced result, of shape `shape`, lies in the kernel's."""
    shape: layouts.Shape


def attend(query: Array, key: Array, value: Array, *others: Array, form: Form) -> Array:
    """Calls the attention kernel. `others` are the factors, then the biases, then the masks."""
    rest, wide = iter(others), accumulator(query)
    factors, biases, masks = (
        list(zip(itertools.islice(rest, len(part)), part, strict=True))
        for part in (form.signs, form.weights, form.keeps)
    )
    if factors:  # A scaled query could overflow or lose bits where the scores did not.
        query, key, value = (array.astype(wide) for array in (query, key, value))
    for factor, sign in factors:
        query = query * factor.astype(wide) if sign == 1 else query / factor.astype(wide)
    # A lone bias keeps its dtype, so that no wide copy of it is stored.
    addends = [
        b if (weight, len(biases)) == (1, 1) else b.astype(wide) * weight for b, weight in biases
    ]
    bias = functools.reduce(operator.add, addends) if addends else None
    seen = [mask if keeps else ~mask for mask, keeps in masks]
    mask = functools.reduce(operator.and_, seen) if seen else None

    queries, keys = query.shape[1], key.shape[1]
    with jax.default_matmul_precision(form.precision):
        options = {
            "scale": form.scale,
            "logit_softcap": form.softcap,
            **_window(form.band, queries, keys),
        }
        output = attention_for(form.source, query, key, value, bias, mask, **options)
    return layouts.arrange(output, form.layout, form.shape)


def _window(band: Band | None, queries: int, keys: int) -> dict[str, Any]:
    """Returns the options of `attention_for` that hide the scores outside a band."""
    low, high = band or (-queries, keys)
    # Shifting the queries by `high` makes the band end at each query's own position.
    if low > 1 - queries:
        return {"query_offset": high, "local_window_size": (high - low, 0)}
    return {"query_offset": high, "is_causal": True} if high < keys - 1 else {}
