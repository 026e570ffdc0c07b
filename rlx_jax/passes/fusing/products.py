"""A convolution or a matrix product takes in its bias and activation, or its residual."""

from collections.abc import Iterator
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.kinds import OpKind
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common.numerics import ACTIVATIONS
from rlx_jax.passes.fusing import activations
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matching import layouts, products
from rlx_jax.passes.matching.driver import substituted
from rlx_jax.passes.matching.graph import Graph, Node, Value
from rlx_jax.passes.matching.rewrites import Miss, Operand, Rewrite
from rlx_jax.passes.matching.terms import is_float, scalar, term
from rlx_jax.passes.nesting import in_bodies
from rlx_jax.primitives.call import Call
from rlx_jax.primitives.convolutions import fused_conv_bias_act
from rlx_jax.primitives.products import fused_matmul_bias_act, fused_matmul_residual

_CHANNELS_LAST = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)


def dissolved(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """With the products that an earlier `fuse` formed as plain code, which a loss may then take."""
    if not any(_was_formed(visit.eqn) for visit in walk(jaxpr)):
        return jaxpr
    graph = Graph(in_bodies(jaxpr, dissolved))
    rewrites = (
        Rewrite(node, _plain, node.inputs, {"call": node.call})
        for node in graph.nodes
        if node.call and _was_formed(node.eqn)
    )
    return substituted(graph, rewrites)


def _was_formed(eqn: JaxprEqn) -> bool:
    call = eqn.params["call"] if isinstance(eqn.primitive, KernelPrimitive) else None
    return bool(call and call.kernel.dissolves and call.scope.implicit)


def _plain(*inputs: Array, call: Call) -> Array:
    """Spelt so that it is formed again."""
    x, kernel, bias, residual = call.operands(inputs)
    with jax.default_matmul_precision(call.precision):
        y = call.attrs["product"](x, kernel)
    y = sum((addend for addend in (bias, residual) if addend is not None), y)
    return activations.spelt(name)(y) if (name := call.attrs["activation"]) else y


def match(node: Node) -> Iterator[Rewrite | Miss]:
    if node.op not in ("dot_general", "conv_general_dilated"):
        return
    values, params = (*node.inputs, *node.outputs), node.eqn.params
    if not all(is_float(v) and v.aval.dtype == values[0].aval.dtype for v in values):
        return
    precision = params["precision"]
    is_named = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    if is_named and params.get("out_sharding") is None:
        yield from _matmul(node) if node.op == "dot_general" else _convolution(node)


def _added(value: Value) -> tuple[Node, Operand] | None:
    """The sum that alone reads `value`, and its other operand: a vector, or an array like it."""
    user, shape = value.sole_user, value.aval.shape
    if not user or user.op != "add" or user.outputs[0].aval.shape != shape:
        return None
    other = user.inputs[user.inputs[0] is value]
    if other is value or scalar(other) is not None:
        return None
    t = term(other, layouts.broadcast(other.aval.shape, shape))
    if not t.varies((value.aval.size // shape[-1], shape[-1])):
        return user, Operand(t.along([(shape[-1], 1)]), shape[-1:], value.aval.dtype)
    return None if layouts.repeats(t.layout) else (user, Operand(t, shape, value.aval.dtype))


def _tail(node: Node) -> tuple[Node, Operand | None, str | None]:
    """The last node of a product's bias and activation, and those two."""
    root, bias = node, None
    if (added := _added(node.outputs[0])) and len(added[1].shape) == 1:
        root, bias = added
    root, activation = activations.after(root.outputs[0], ACTIVATIONS) or (root, None)
    return root, bias, activation


def _rewrite(node: Node, root: Node, op: Any, last: Any, reason: str, **options: Any) -> Rewrite:
    options |= {"op": op, "precision": products.matmul_precision(node)}
    mark = Mark("fused", OpKind(op.__name__), reason)
    return Rewrite(root, _build, [*node.inputs, last], options, mark, source=node)


def _matmul(node: Node) -> Iterator[Rewrite]:
    x, kernel = (value.aval for value in node.inputs)
    if kernel.ndim != 2 or products.roles(node, 0)[:2] != ([], [x.ndim - 1]):
        return
    if products.roles(node, 1)[1] != [0] or any(kernel.sharding.spec.partitions):
        return
    root, bias, activation = _tail(node)
    if root is not node:
        parts = " and ".join(filter(None, (bias and "its bias", activation)))
        reason = f"a product fused with {parts}"
        yield _rewrite(node, root, fused_matmul_bias_act, bias, reason, activation=activation)
    elif added := _added(node.outputs[0]):
        yield _rewrite(
            node, added[0], fused_matmul_residual, added[1], "a product fused with a sum"
        )


def _convolution(node: Node) -> Iterator[Rewrite | Miss]:
    """It is raised even with nothing after it, for the sake of its weight gradient."""
    params = node.eqn.params
    is_plain = set(params["lhs_dilation"]) == {1} and params["batch_group_count"] == 1
    if tuple(params["dimension_numbers"]) != _CHANNELS_LAST or not is_plain:
        why = "it is not a plain convolution of images with channels last"
        yield Miss(OpKind.FUSED_CONV_BIAS_ACT, node, why)
        return
    root, bias, activation = _tail(node)
    parts = " and ".join(filter(None, (bias and "its bias", activation)))
    yield _rewrite(
        node,
        root,
        fused_conv_bias_act,
        bias,
        "raised from a convolution" + f" with {parts}" * bool(parts),
        activation=activation,
        strides=params["window_strides"],
        padding=params["padding"],
        kernel_dilation=params["rhs_dilation"],
        feature_group_count=params["feature_group_count"],
    )


def _build(*operands: Any, op: Any, precision: str | None, **options: Any) -> Array:
    with jax.default_matmul_precision(precision):
        return op(*operands, **options)
