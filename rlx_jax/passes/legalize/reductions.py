"""Rewrites reductions for a backend that can reduce only over the last axis.

`fuse` never does this, because on XLA it could be 50 times slower.
"""

from jax import Array
from jax.extend.core import Primitive

from rlx_jax.core.call import Call
from rlx_jax.core.programs import common_program
from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import kind_of
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.numerics import accumulator
from rlx_jax.lowering.common.reduction import by_rows
from rlx_jax.passes.matcher.driver import apply_rewrites
from rlx_jax.passes.matcher.graph import Graph, Node
from rlx_jax.passes.matcher.rewrites import Rewrite
from rlx_jax.passes.matcher.terms import is_float
from rlx_jax.passes.nesting import in_bodies
from rlx_jax.primitives.reductions import reduce


def lower_reductions(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Makes every reduction one over the last axis. Returns `jaxpr` itself if all of them are."""
    graph = Graph(in_bodies(jaxpr, lower_reductions))
    return apply_rewrites(graph, filter(None, map(_rewrite, graph.nodes)))


def _rewrite(node: Node) -> Rewrite | None:
    if kind_of(node.eqn) != OpKind.REDUCE:
        return None
    call, params = node.eqn.params.get("call"), node.eqn.params
    # A kernel's axes are counted inside its `vmap`s, each of which adds a leading one.
    params, mapped = (call.attrs, len(call.vmaps)) if call else (params, 0)
    axes = tuple(mapped + int(axis) for axis in params["axes"])
    if axes == ((mapped + params["rank"] if call else node.inputs[0].aval.ndim) - 1,):
        return None
    if call and call.derivatives:
        return Rewrite(node, _common, node.inputs, {"call": call}, host=node)
    if call:
        options = {"op": params["op"], "axes": axes, "widen": is_float(node.inputs[0])}
        return Rewrite(node, _kernel_by_rows, node.inputs, options, host=node)
    others = tuple((name, None) for name in params.keys() & {"out_sharding"})
    options = {"primitive": node.eqn.primitive, "axes": axes, "others": others}
    return Rewrite(node, _plain_by_rows, node.inputs, options)


def _common(*inputs: Array, call: Call) -> list[Array]:
    """Turns a derivative into plain code, whose reductions the next round lowers."""
    return common_program(call)(*inputs)


def _plain_by_rows(
    x: Array, *, primitive: Primitive, axes: tuple[int, ...], others: tuple[tuple[str, None], ...]
) -> Array:
    def reduce_rows(rows: Array) -> Array:
        return primitive.bind(rows, axes=(rows.ndim - 1,), **dict(others))

    return by_rows(reduce_rows, x, axes, at_once=primitive.name in ("reduce_max", "reduce_min"))


def _kernel_by_rows(x: Array, *, op: str, axes: tuple[int, ...], widen: bool) -> Array:
    # Axes are reduced one after another, and the result must still be rounded only once.
    x = x.astype(accumulator(x)) if widen and len(axes) > 1 else x
    return by_rows(lambda rows: reduce(rows, op, -1), x, axes, at_once=op in ("max", "min"))
