"""A norm takes in the scales, biases, modulation and rounding that follow it.

This matches any run of `* w`, `+ w`, casts, reshapes and transposes after a norm kernel. A `w` with
one entry for each feature joins the norm's scale or bias. One that also differs between samples,
as in `norm(x) * (1 + scale[:, None]) + shift[:, None]`, makes the call an `ada_layer_norm`.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.passes.marks import Mark, marks_of
from rlx_jax.passes.matcher import layouts, storage
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Layout, Shape
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite, is_pinned
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import as_view, is_cast, is_float, is_widening, scalar, term
from rlx_jax.primitives.norm_variants import modulated_norm
from rlx_jax.primitives.norms import GROUP_NORM, LAYER_NORM, RMS_NORM

_LONGEST = 32  # This bounds the steps after a norm, each of which makes a longer candidate.
_MODULATED = Mark("fused", OpKind.ADA_LAYER_NORM, "fused with its modulation")


@pattern(takes_in=OpCaps.ELEMENTWISE)
def match(node: Node) -> Iterator[Rewrite]:
    call = node.call
    if not call or call.kernel not in (RMS_NORM, LAYER_NORM, GROUP_NORM):
        return
    spec, (value, *moments) = call.attrs["spec"], node.outputs
    # The scale and the bias come before an activation, so nothing after one can join them.
    if not is_float(value) or getattr(spec, "activation", None):
        return
    may_modulate = call.kernel is not GROUP_NORM and not is_pinned(call)
    is_raised = any(mark.sort == "raised" for mark in marks_of(node.eqn))
    # Weights are part of any plain norm, so a raised one gets no second line in `explain`.
    plain = None if is_raised else Mark("fused", call.kernel.kind, "fused with its weights or cast")
    shape, steps, candidates = value.aval.shape, [], []
    layout = layouts.whole(value.aval.size)  # This is how `value` reads the kernel's result.
    for _ in range(_LONGEST):
        if not ((user := value.sole_user) and user.outputs and is_float(user.outputs[0])):
            break
        if user.outputs[0].aval.size != value.aval.size:
            break
        # The new call would stand where the steps end, which is too late for these readers.
        if any(reader.position <= user.position for each in moments for reader in each.users):
            break
        if view := as_view(user):
            if view[0] is not value:
                break
            try:
                layout = layouts.compose(view[1], layout)
            except layouts.Unaligned:
                break
        elif not is_cast(user):
            weight = _weight(user, value, shape, layout)
            if weight is None or (len(weight.shape) > 1 and not may_modulate):
                break
            steps.append((user.op, weight))
        value = user.outputs[0]
        per_sample = [op for op, weight in steps if len(weight.shape) > 1]
        # A candidate never ends in a widening cast, which would make the kernel write more bytes.
        # And the adaptive kernel needs a scale for each sample, so a shift cannot be its first such
        # step.
        if not view and not is_widening(user) and per_sample[:1] != ["add"]:
            options = {
                "kernel": call.kernel,
                "spec": dataclasses.replace(spec, dtype=value.aval.dtype),
                "ops": tuple(op for op, _ in steps),
            }
            operands = [*call.operands(node.inputs), *(weight for _, weight in steps)]
            mark = _MODULATED if per_sample else plain
            build, options = storage.transposing(_build, options, layout, value.aval.shape)
            candidates.append(Rewrite(user, build, operands, options, mark, node, also=moments))
    # The longest comes first, and the driver takes the first that it can.
    yield from reversed(candidates)


def _weight(user: Node, value: Value, shape: Shape, layout: Layout) -> Operand | None:
    """Returns the other operand of a product or sum, if it is the same for many rows."""
    if user.op not in ("mul", "add"):
        return None
    other = user.inputs[user.inputs[0] is value]
    if other is value or scalar(other) is not None:
        return None
    t = term(other, layouts.broadcast(other.aval.shape, user.outputs[0].aval.shape))
    axes = layouts.axes_of(shape)
    try:
        t = t.along(layouts.inverse(layout))
        # Samples end at the last leading axis on which it varies. The axes after that are rows.
        samples = max((a + 1 for a, axis in enumerate(axes[:-1]) if t.varies(axis)), default=0)
        rows = len(shape) - 1 - samples
        # With one row for each sample it is as large as the data, and so is no weight.
        if samples and math.prod(shape[samples:-1]) == 1:
            return None
        own = (*shape[:samples], *[1] * rows, shape[-1]) if samples else shape[-1:]
        return Operand(t.along([*axes[:samples], axes[-1]]), own)
    except layouts.Unaligned:
        return None


def _build(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *weights: Array,
    kernel: Kernel,
    spec: Any,
    ops: tuple[str, ...],
) -> Array | tuple[Array, ...]:
    """Calls the norm with the steps applied to its small scale and bias, and not to its result."""
    wide = accumulator(x, *weights)
    if getattr(spec, "scale_offset", 0) and "mul" in ops:
        assert scale is not None, "an offset comes only with a scale"
        scale = scale.astype(wide) + spec.scale_offset
        spec = dataclasses.replace(spec, scale_offset=0.0)
    for op, weight in zip(ops, weights, strict=True):
        if op == "mul":
            scale = weight if scale is None else scale.astype(wide) * weight.astype(wide)
            bias = None if bias is None else bias.astype(wide) * weight.astype(wide)
        else:
            bias = weight if bias is None else bias.astype(wide) + weight.astype(wide)
    if all(weight.ndim == 1 for weight in weights):
        return kernel(x, scale, bias, spec=spec)
    assert scale is not None, "the first step for each sample is a product"
    return modulated_norm(x, scale, jnp.zeros_like(scale) if bias is None else bias, spec=spec)
