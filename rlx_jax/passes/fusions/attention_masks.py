"""An attention call takes the structure out of its mask, so that it can skip the empty tiles.

This is for calls that were not raised: your own, and those of Flax's layers under `accelerate`.
A causal or window part of the mask becomes that option. In a layer, so does one in an added bias.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax import Array

from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.passes.marks import Mark, marks_of
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, is_float, term
from rlx_jax.passes.patterns.attention import masks
from rlx_jax.passes.patterns.attention.conditions import Test, conditions, conjunction
from rlx_jax.passes.patterns.attention.replacement import sum_biases
from rlx_jax.primitives.attention import ATTENTION, WITH_SINKS, call_kernel

_FUSED = Mark("fused", ATTENTION.kind, "fused with the causal or window part of its mask")


@pattern()
def match(node: Node) -> Iterator[Rewrite]:
    call = node.call
    if not call or call.kernel not in (ATTENTION, WITH_SINKS):
        return
    if any(mark.is_fusion for mark in marks_of(node.eqn)):
        return
    operands, count = call.operands(node.inputs), len(Operands._fields)
    given, options = Operands(*operands[:count]), call.attrs["options"]
    source: Any = call.source
    is_added = bool(source) and not given.is_masked(options)
    dense: Value | None = given.bias if is_added else given.mask
    # With an offset, the window's positions are not the mask's.
    if not dense or given.offset or not all(map(is_float, given[:3])):
        return
    queries, keys = given.query.aval.shape[1], given.key.aval.shape[1]
    if dense.aval.shape[3:] != (queries, keys) or not all(
        isinstance(n, int) for n in dense.aval.shape
    ):
        return
    *others, down, across = axes = layouts.axes_of(dense.aval.shape)
    plane, biases = masks.Plane(down, across, others), []
    before, after = options.before, options.after
    window = 1 - queries if before is None else -before, keys - 1 if after is None else after
    if not is_added:
        split = masks.split(conditions(term(dense), True), plane, window)
    elif added := masks.find_added([(term(dense), 1.0)], plane):
        split, biases, given = added.split, added.others, given._replace(bias=None)
        source = dataclasses.replace(source, fill=added.fill, how="adds")
    else:
        return
    if split.band in (None, window):
        return

    def compact(t: Term) -> Operand:
        kept = [axis if t.varies(axis) else (1, 0) for axis in axes]
        return Operand(t.along(kept), tuple(size for size, _ in kept))

    low, high = split.band
    before, after = -low if low > 1 - queries else None, high if high < keys - 1 else None
    yield Rewrite(
        node,
        _attend,
        [
            *given._replace(mask=None),
            *(compact(t) for t, *_ in biases + split.rest),
            *operands[count:],
        ],
        {
            "options": dataclasses.replace(options, before=before, after=after),
            "source": source,
            "weights": tuple(weight for _, weight in biases),
            "tests": tuple(condition.test for condition in split.rest),
        },
        _FUSED,
        host=node,
        borrowed=[dense],
        data=3,
    )


def _attend(
    *operands: Any,
    options: Options,
    source: PlainAttention | None,
    weights: tuple[float, ...],
    tests: tuple[Test, ...],
) -> Array:
    """Calls the kernel. After `Operands` come the biases, the mask's parts and any sinks."""
    count = len(Operands._fields)
    call, parts = Operands(*operands[:count]), operands[count:]
    if weights:
        call = call._replace(
            bias=sum_biases(parts[: len(weights)], weights, accumulator(call.query))
        )
    end = len(weights) + len(tests)
    call = call._replace(mask=conjunction(parts[len(weights) : end], tests))
    return call_kernel(source, *call, *parts[end:], options=options)
