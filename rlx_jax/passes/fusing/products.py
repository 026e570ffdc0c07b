"""A convolution or a matrix product takes in its bias and activation, or its residual."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.kinds import OpKind
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common import affine
from rlx_jax.lowering.common.numerics import ACTIVATIONS
from rlx_jax.passes.fusing import activations, matmuls
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matching import layouts, products
from rlx_jax.passes.matching.driver import substituted
from rlx_jax.passes.matching.graph import Graph, Node, Value
from rlx_jax.passes.matching.rewrites import Miss, Operand, Rewrite
from rlx_jax.passes.matching.terms import is_float, scalar, term
from rlx_jax.passes.nesting import in_bodies
from rlx_jax.primitives.call import Call
from rlx_jax.primitives.convolutions import fused_conv_bias_act
from rlx_jax.primitives.products import MATMULS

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
    x, kernel, (bias, residual) = *inputs[:2], call.operands(inputs)[2:]
    with jax.default_matmul_precision(call.precision):
        y = call.attrs["product"](x, kernel.astype(x.dtype))
    y = sum((addend for addend in (bias, residual) if addend is not None), y)
    return activations.spelt(name)(y) if (name := call.attrs["activation"]) else y


def match(node: Node) -> Iterator[Rewrite | Miss]:
    if node.op not in ("dot_general", "conv_general_dilated"):
        return
    params = node.eqn.params
    precision = params["precision"]
    is_named = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    if is_named and params.get("out_sharding") is None:
        yield from _matmul(node) if node.op == "dot_general" else _convolution(node)


def _added(value: Value, shape: tuple[int, ...]) -> tuple[Node, Operand] | None:
    """The sum that alone reads `value`, and its other operand: a vector, or an array of `shape`."""
    user = value.sole_user
    if not user or user.op != "add" or user.outputs[0].aval.shape != value.aval.shape:
        return None
    other = user.inputs[user.inputs[0] is value]
    if other is value or scalar(other) is not None:
        return None
    t = term(other, layouts.broadcast(other.aval.shape, value.aval.shape))
    if not t.varies((value.aval.size // shape[-1], shape[-1])):
        return user, Operand(t.along([(shape[-1], 1)]), shape[-1:], value.aval.dtype)
    return None if layouts.repeats(t.layout) else (user, Operand(t, shape, value.aval.dtype))


def _tail(node: Node, shape: tuple[int, ...]) -> tuple[Node, Operand | None, str | None]:
    """The last node of a product's bias and activation, and those two."""
    root, bias = node, None
    if (added := _added(node.outputs[0], shape)) and len(added[1].shape) == 1:
        root, bias = added
    root, activation = activations.after(root.outputs[0], ACTIVATIONS) or (root, None)
    return root, bias, activation


def _matmul(node: Node) -> Iterator[Rewrite]:
    found = matmuls.factors(node)
    if found is None:
        return

    def rewrite(root: Node, mark: Mark, *addends: Any, activation: str | None = None) -> Rewrite:
        options = {
            "kind": mark.kind,
            "product": affine.TransposedMatmul() if found.is_transposed else affine.Matmul(),
            "activation": activation,
            "is_swapped": found.is_swapped,
            "precision": products.matmul_precision(node),
        }
        return Rewrite(
            root, _multiply, [found.x, found.kernel, *addends], options, mark, source=node
        )

    if not found.is_swapped:
        root, bias, activation = _tail(node, found.shape)
        if root is not node:
            parts = " and ".join(filter(None, (bias and "its bias", activation)))
            mark = Mark("fused", OpKind.FUSED_MATMUL_BIAS_ACT, f"a product fused with {parts}")
            yield rewrite(root, mark, bias, None, activation=activation)
        elif added := _added(node.outputs[0], found.shape):
            mark = Mark("fused", OpKind.FUSED_MATMUL_RESIDUAL, "a product fused with a sum")
            yield rewrite(added[0], mark, None, added[1])
    if found.pays_alone:
        yield rewrite(node, Mark("raised", OpKind.MATMUL, "raised from a product"), None, None)


def _multiply(
    *operands: Any, kind: OpKind, is_swapped: bool, precision: str | None, **attrs: Any
) -> Array:
    with jax.default_matmul_precision(precision):
        y = MATMULS[kind](*operands, **attrs)
    return jnp.moveaxis(y, -1, 0) if is_swapped else y


def _convolution(node: Node) -> Iterator[Rewrite | Miss]:
    """It is raised even with nothing after it, for the sake of its weight gradient."""
    params, values = node.eqn.params, (*node.inputs, *node.outputs)
    if not all(is_float(v) and v.aval.dtype == values[0].aval.dtype for v in values):
        return
    is_plain = set(params["lhs_dilation"]) == {1} and params["batch_group_count"] == 1
    if tuple(params["dimension_numbers"]) != _CHANNELS_LAST or not is_plain:
        why = "it is not a plain convolution of images with channels last"
        yield Miss(OpKind.FUSED_CONV_BIAS_ACT, node, why)
        return
    root, bias, activation = _tail(node, node.outputs[0].aval.shape)
    parts = " and ".join(filter(None, (bias and "its bias", activation)))
    reason = "raised from a convolution" + f" with {parts}" * bool(parts)
    options = {
        "activation": activation,
        "strides": params["window_strides"],
        "padding": params["padding"],
        "kernel_dilation": params["rhs_dilation"],
        "feature_group_count": params["feature_group_count"],
        "precision": products.matmul_precision(node),
    }
    mark = Mark("fused", OpKind.FUSED_CONV_BIAS_ACT, reason)
    yield Rewrite(root, _convolve, [*node.inputs, bias], options, mark, source=node)


def _convolve(*operands: Any, precision: str | None, **options: Any) -> Array:
    with jax.default_matmul_precision(precision):
        return fused_conv_bias_act(*operands, **options)
