"""A norm takes in the ELEMENTWISE steps after it, which XLA cannot fuse into a native kernel."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jax import Array

from rlx_jax.ir.equations import caps_of
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.lowering.common.numerics import NORM_ACTIVATIONS
from rlx_jax.passes.fusing import activations, chains
from rlx_jax.passes.fusing.on_chip import with_needs
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matching import layouts
from rlx_jax.passes.matching.graph import Node, Value
from rlx_jax.passes.matching.rewrites import Operand, Rewrite
from rlx_jax.passes.matching.terms import is_cast, is_float, is_widening
from rlx_jax.primitives.call import Call
from rlx_jax.primitives.factory import apply
from rlx_jax.primitives.norms import GROUP_NORM, LAYER_NORM, RMS_NORM
from rlx_jax.primitives.regions import finished_norm


def match(node: Node) -> Iterator[Rewrite | None]:
    call = node.call
    if call and call.kernel in (RMS_NORM, LAYER_NORM, GROUP_NORM) and is_float(node.outputs[0]):
        y = node.outputs[0]
        while (user := y.sole_user) and user.op == "reshape" and not user.eqn.params["dimensions"]:
            y = user.outputs[0]
        if call.kernel is GROUP_NORM:
            yield _activation(node, call, y)
            return
        for members in reversed(list(chains.runs(y))):
            if is_float(members[-1].outputs[0]):
                yield _epilogue(node, call, y, members)


def _epilogue(norm: Node, call: Call, y: Value, members: list[Node]) -> Rewrite | None:
    shape = norm.outputs[0].aval.shape
    widest = max(4, y.aval.dtype.itemsize)
    if all(map(is_cast, members)) or is_widening(members[-1]):
        return None
    if any(
        v.aval.dtype.itemsize > widest for node in members for v in (*node.inputs, *node.outputs)
    ):
        return None
    chain, inputs = chains.chain_of(members, y)
    has_kernel = any(node.call for node in members)
    sides: list[Any] = [_side(item, shape, has_kernel) for item in inputs]
    if not all(sides) or (has_kernel and shape != y.aval.shape):
        return None
    chain = with_needs(chain, 1 + len(sides))
    names = dict.fromkeys(node.call.kernel.name if node.call else node.op for node in members)
    return Rewrite(
        members[-1],
        finished_norm,
        [*call.operands(norm.inputs), *sides],
        {"spec": call.attrs["spec"], "chain": chain},
        Mark("fused", call.kernel.kind, f"fused with an epilogue of {', '.join(names)}"),
        host=norm,
        keeps_steps=True,
    )


def _side(item: chains.Input, shape: tuple[int, ...], has_kernel: bool) -> Operand | None:
    """A further input, unless the kernel would need in memory what XLA would never store."""
    t = item.term
    if not is_float(t.value):
        return None
    if not t.varies((math.prod(shape[:-1]), shape[-1])):
        return Operand(t.along([(shape[-1], 1)]), shape[-1:], item.dtype)
    producer = t.value.node
    is_stored = not producer or OpCaps.ELEMENTWISE not in caps_of(producer.eqn)
    is_as_stored = t.layout == layouts.whole(t.size) and t.dtype == item.dtype
    return Operand(t, shape, item.dtype) if has_kernel or (is_stored and is_as_stored) else None


def _activation(norm: Node, call: Call, y: Value) -> Rewrite | None:
    """Group norm's kernels have these few, with their derivatives."""
    spec, found = call.attrs["spec"], activations.after(y, NORM_ACTIVATIONS)
    if not found or spec.activation:
        return None
    options = {"spec": dataclasses.replace(spec, activation=found[1])}
    mark = Mark("fused", call.kernel.kind, f"fused with {found[1]}")
    return Rewrite(found[0], _activated, call.operands(norm.inputs), options, mark, host=norm)


def _activated(*operands: Array | None, spec: Any) -> Array:
    return apply(GROUP_NORM, *operands, spec=spec)
