"""A kernel takes in the elementwise steps after it, which XLA cannot fuse into a native kernel.

That saves writing the kernel's result and reading it back. This one pattern serves every kernel
that absorbs ELEMENTWISE: matmuls, convolutions, norms and SwiGLU.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax import Array

from rlx_jax.core.chained_kernel import ChainedKernel, chained_variant
from rlx_jax.core.kernel import Attrs, Kernel
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.common.numerics import NORM_ACTIVATIONS
from rlx_jax.passes.fusions import activations, chains
from rlx_jax.passes.fusions.chain_steps import chain_of, prepend
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import storage
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Shape
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.table import Neighbours, chain_pattern
from rlx_jax.passes.matcher.terms import is_float, is_widening
from rlx_jax.primitives.norms import GROUP_NORM, LAYER_NORM, RMS_NORM


class Epilogue(NamedTuple):
    members: list[Node]
    chain: Chain
    sides: list[Operand]


def find(y: Value, shape: Shape, neighbours: Neighbours) -> Iterator[Epilogue]:
    """Yields the epilogues of a kernel whose result, of `shape`, is `y`, longest first."""
    y = _after_reshapes(y)
    for members in reversed(list(chains.runs_after(y, neighbours))):
        # A kernel that ended in a widening cast would write twice the bytes.
        if is_widening(members[-1]) or not chains.suits_kernel(members, y):
            continue
        # A custom op may depend on its operands' shapes, and a chain runs at the kernel's.
        if shape != y.aval.shape and any(node.call for node in members):
            continue
        chain, inputs = chain_of(members, y)
        if (sides := chains.side_operands(inputs, members, shape, neighbours)) is not None:
            yield Epilogue(members, chain, sides)


def _after_reshapes(y: Value) -> Value:
    while (user := y.sole_user) and user.op == "reshape" and not user.eqn.params["dimensions"]:
        y = user.outputs[0]
    return y


@chain_pattern(takes_in=OpCaps.ELEMENTWISE)
def match(node: Node, neighbours: Neighbours) -> Iterator[Rewrite]:
    call = node.call
    if not call or not neighbours.are_absorbed or isinstance(call.kernel, ChainedKernel):
        return
    (y, *others), operands = node.outputs, call.operands(node.inputs)
    if not is_float(y):
        return
    attrs, activation = _without_activation(call.attrs)
    found, layout = find(y, y.aval.shape, neighbours), ()
    if call.kernel in (GROUP_NORM, LAYER_NORM, RMS_NORM):
        # A channels-first norm ends in a transpose. Steps that read nothing else can go before it.
        moved, order = storage.after_transposes(y)
        if len(order) > 1:
            found = (each for each in find(moved, y.aval.shape, neighbours) if not each.sides)
            y, layout = moved, order
    named = None
    if call.kernel is GROUP_NORM:
        # Its backward inlines only a chain with no side inputs, so it prefers a shorter such chain.
        found = sorted(found, key=lambda epilogue: bool(epilogue.sides))
        if not activation:
            named = activations.find_after(_after_reshapes(y), NORM_ACTIVATIONS, neighbours)
    for members, chain, sides in found:
        root = members[-1]
        # The new call stands where the chain ends, which is too late for these readers.
        if any(user.position <= root.position for value in others for user in value.users):
            continue
        # One result without a derivative beside one with it is more than a call can say.
        if others and not chain.differentiable_inputs[0]:
            continue
        if activation and sides and call.kernel is GROUP_NORM:
            return
        if named and named[0] is root:
            options = {"spec": dataclasses.replace(attrs["spec"], activation=named[1])}
            mark = Mark("fused", call.kernel.kind, f"fused with {named[1]}")
            build, options = storage.transposing(GROUP_NORM, options, layout, y.aval.shape)
            yield Rewrite(root, build, operands, options, mark, host=node, also=others)
            continue
        chain = prepend(activations.as_step(activation), chain) if activation else chain
        options = {"kernel": call.kernel, **attrs, "epilogue": chain}
        build, options = storage.transposing(call_with_chains, options, layout, y.aval.shape)
        yield Rewrite(
            root,
            build,
            [*operands, *sides],
            options,
            Mark(
                "fused", call.kernel.kind, f"fused with an epilogue of {chains.describe(members)}"
            ),
            host=node,
            also=others,
            keeps_steps=True,
        )


def _without_activation(attrs: Attrs) -> tuple[Attrs, str | None]:
    """Takes a named activation out of a call, since natives run either that or a chain."""
    if name := attrs.get("activation"):
        return attrs | {"activation": None}, name
    if name := getattr(attrs.get("spec"), "activation", None):
        return attrs | {"spec": dataclasses.replace(attrs["spec"], activation=None)}, name
    return attrs, None


def call_with_chains(*operands: Array | None, kernel: Kernel, **attrs: Any) -> Array:
    """Calls the variant of `kernel` that carries the prologue and the epilogue among `attrs`."""
    return chained_variant(kernel, operands, attrs)(*operands, **attrs)
