"""A matmul or a convolution takes in its bias and activation, or its residual.

This matches `x @ w + b`, `activation(x @ w + b)` for the activations that the public ops name, and
`x @ w + residual`. Any other elementwise steps are added by `epilogues`, in the next sweep.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from rlx_jax.core.autodiff import AsPlainCode
from rlx_jax.core.call import Call
from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.chained import Parts
from rlx_jax.lowering.common.numerics import ACTIVATIONS
from rlx_jax.passes.fusions import activations, convolution_operands, epilogues, matmul_operands
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts, matmuls
from rlx_jax.passes.matcher.driver import apply_rewrites
from rlx_jax.passes.matcher.graph import Graph, Node, Value
from rlx_jax.passes.matcher.rewrites import Miss, Operand, Rewrite
from rlx_jax.passes.matcher.table import Neighbours, chain_pattern
from rlx_jax.passes.matcher.terms import is_float, scalar, term
from rlx_jax.passes.nesting import in_bodies
from rlx_jax.primitives.convolutions import fused_conv_bias_act
from rlx_jax.primitives.matmuls import MATMULS


def dissolve_matmuls(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Turns the matmuls that an earlier `fuse` formed back into plain code.

    A larger pattern, such as the linear loss, can then take them when an outer function is fused.
    """
    if not any(_was_formed(visit.eqn) for visit in walk(jaxpr)):
        return jaxpr
    graph = Graph(in_bodies(jaxpr, dissolve_matmuls))
    rewrites = (
        Rewrite(node, _plain, node.inputs, {"call": node.call})
        for node in graph.nodes
        if node.call and _was_formed(node.eqn)
    )
    # The plain code was well typed on its mesh, and under Auto axes it would lose its natives.
    return apply_rewrites(graph, rewrites, any_sharding=False)


def _was_formed(eqn: JaxprEqn) -> bool:
    """Returns whether an equation is a matmul kernel that a pass made, and not the user."""
    call = eqn.params["call"] if isinstance(eqn.primitive, KernelPrimitive) else None
    return bool(call and isinstance(call.kernel.autodiff, AsPlainCode) and call.scope.implicit)


def _plain(*inputs: Array, call: Call) -> Array:
    """Rebuilds the unfused matmul in the form that `match` recognises."""
    parts = Parts.of(call.operands(inputs), call.attrs)
    x, kernel, bias, residual = parts.operands
    with jax.default_matmul_precision(call.precision):
        y = call.attrs["linear_map"](x, kernel.astype(x.dtype))
    for addend in (bias, residual):
        y = y if addend is None else y + addend
    if epilogue := parts.chains.get("epilogue"):
        return epilogue(y, *parts.sides["epilogue"])
    return activations.jax_function(name)(y) if (name := call.attrs["activation"]) else y


@chain_pattern(starts_from=OpCaps.BLAS, takes_in=OpCaps.ELEMENTWISE)
def match(node: Node, neighbours: Neighbours) -> Iterator[Rewrite | Miss]:
    # The table says whether a BLAS op may fuse. These are the two whose operands we can read.
    read = {"dot_general": _matmul, "conv_general_dilated": _convolution}.get(node.op)
    if read is None:
        return
    params = node.eqn.params
    precision = params["precision"]
    # A kernel takes one precision by name, so it cannot keep an algorithm or a mixed pair.
    is_named = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    if is_named and params.get("out_sharding") is None:
        yield from read(node, neighbours)


def _find_addend(
    value: Value, shape: tuple[int, ...], neighbours: Neighbours
) -> tuple[Node, Operand] | None:
    """Returns the sum that alone reads `value`, and its other operand.

    That operand is a bias, which is the same for every row, or else a whole array of `shape`.
    """
    user = value.sole_user
    if not user or user.op != "add" or user.outputs[0].aval.shape != value.aval.shape:
        return None
    other = user.inputs[user.inputs[0] is value]
    # `y + y` and `y + 1` have no array to add. They are steps for an epilogue.
    if other is value or scalar(other) is not None or not neighbours.may_take_in(user):
        return None
    t = term(other, layouts.broadcast(other.aval.shape, value.aval.shape))
    if not t.varies((value.aval.size // shape[-1], shape[-1])):
        return user, Operand(t.along([(shape[-1], 1)]), shape[-1:], value.aval.dtype)
    return None if layouts.repeats(t.layout) else (user, Operand(t, shape, value.aval.dtype))


def find_tail(
    node: Node, shape: tuple[int, ...], neighbours: Neighbours
) -> tuple[Node, Operand | None, str | None]:
    """Returns the last node of a matmul's bias and activation, then the bias and the activation."""
    root, bias = node, None
    if (added := _find_addend(node.outputs[0], shape, neighbours)) and len(added[1].shape) == 1:
        root, bias = added
    found = activations.find_after(root.outputs[0], ACTIVATIONS, neighbours)
    root, activation = found or (root, None)
    return root, bias, activation


def _matmul(node: Node, neighbours: Neighbours) -> Iterator[Rewrite]:
    """Yields the rewrites of a `dot_general`, with the one that takes in most first."""
    found = matmul_operands.factors(node)
    if found is None:
        return

    def rewrite(
        root: Node, mark: Mark, *addends: Operand | None, activation: str | None = None
    ) -> Rewrite:
        options = {
            "kind": mark.kind,
            "linear_map": affine.TransposedMatmul() if found.is_transposed else affine.Matmul(),
            "activation": activation,
            "is_swapped": found.is_swapped,
            "precision": matmuls.matmul_precision(node),
        }
        return Rewrite(
            root, _multiply, [found.x, found.kernel, *addends], options, mark, source=node
        )

    # A swapped kernel's result is transposed afterwards, so what follows is not its epilogue.
    if not found.is_swapped:
        root, bias, activation = find_tail(node, found.shape, neighbours)
        if root is not node:
            parts = " and ".join(filter(None, (bias and "its bias", activation)))
            mark = Mark("fused", OpKind.FUSED_MATMUL_BIAS_ACT, f"a matmul fused with {parts}")
            yield rewrite(root, mark, bias, None, activation=activation)
        elif added := _find_addend(node.outputs[0], found.shape, neighbours):
            mark = Mark("fused", OpKind.FUSED_MATMUL_RESIDUAL, "a matmul fused with a sum")
            yield rewrite(added[0], mark, None, added[1])
        elif any(epilogues.find(node.outputs[0], found.shape, neighbours)):
            # The next sweep gives it that chain, as it does to any kernel.
            mark = Mark("raised", OpKind.FUSED_MATMUL_BIAS_ACT, "raised from a matmul")
            yield rewrite(node, mark, None, None)
    if found.pays_alone:
        yield rewrite(node, Mark("raised", OpKind.MATMUL, "raised from a matmul"), None, None)


def _multiply(
    *operands: Array | None, kind: OpKind, is_swapped: bool, precision: str | None, **attrs: object
) -> Array:
    with jax.default_matmul_precision(precision):
        y = MATMULS[kind](*operands, **attrs)
    return jnp.moveaxis(y, -1, 0) if is_swapped else y


def _convolution(node: Node, neighbours: Neighbours) -> Iterator[Rewrite | Miss]:
    """Yields a convolution's rewrite, even with no epilogue, since a CPU's kernel pays alone."""
    values = *node.inputs, *node.outputs
    if not all(is_float(v) and v.aval.dtype == values[0].aval.dtype for v in values):
        return
    if reason := convolution_operands.why_not(node):
        yield Miss(OpKind.FUSED_CONV_BIAS_ACT, node, reason)
        return
    found = convolution_operands.read(node)
    root, bias, activation = node, None, None
    # A result with its channels elsewhere is transposed, so what follows is not its epilogue.
    if found.order is None:
        root, bias, activation = find_tail(node, node.outputs[0].aval.shape, neighbours)
    parts = " and ".join(filter(None, (bias and "its bias", activation)))
    reason = "raised from a convolution" + f" with {parts}" * bool(parts)
    options = {
        **found.options,
        "activation": activation,
        "order": found.order,
        "precision": matmuls.matmul_precision(node),
    }
    mark = Mark("fused", OpKind.FUSED_CONV_BIAS_ACT, reason)
    yield Rewrite(root, _convolve, [found.x, found.kernel, bias], options, mark, source=node)


def _convolve(
    x: Array,
    kernel: Array,
    bias: Array | None,
    *,
    order: tuple[int, ...] | None,
    precision: str | None,
    **options: Any,
) -> Array:
    with jax.default_matmul_precision(precision):
        y = fused_conv_bias_act(x, kernel, bias, **options)
    return y if order is None else y.transpose(order)
