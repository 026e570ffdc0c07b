"""Runs of ELEMENTWISE or of TRANSFORM kinds become one kernel, where XLA would not join them."""

from collections.abc import Iterator
from typing import Any

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive, caps_of
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.passes.fusing import chains
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matching.driver import rewritten
from rlx_jax.passes.matching.graph import Node
from rlx_jax.passes.matching.rewrites import Operand, Rewrite
from rlx_jax.passes.matching.terms import is_float
from rlx_jax.primitives.regions import elementwise_region, transform_region


def formed(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """A region needs a kernel in it. Plain steps are left to XLA, which fuses them at no cost."""
    flags = OpCaps.ELEMENTWISE | OpCaps.TRANSFORM
    eqns = (visit.eqn for visit in walk(jaxpr))
    if any(isinstance(eqn.primitive, KernelPrimitive) and caps_of(eqn) & flags for eqn in eqns):
        return rewritten(jaxpr, _elementwise, _transforms)
    return jaxpr


def _mark(kind: OpKind, members: list[Any]) -> Mark:
    names = (node.call.kernel.name if node.call else node.op for node in members)
    return Mark("fused", kind, f"fused from {', '.join(names)}")


def _elementwise(node: Node) -> Iterator[Rewrite]:
    if not chains.may_join(node, OpCaps.ELEMENTWISE) or not is_float(node.outputs[0]):
        return
    if node.outputs[0].known:
        return
    shape = node.outputs[0].aval.shape
    for rest in reversed(list(chains.runs(node.outputs[0]))):
        members = [node, *rest]
        kernels = [member for member in members if member.call]
        # One op with a native of its own gains too little to give that up.
        if len(kernels) < 2 and all(k.eqn.params["call"].kernel.natives for k in kernels):
            return
        chain, inputs = chains.chain_of(members)
        if shape and inputs and is_float(members[-1].outputs[0]):
            yield Rewrite(
                members[-1],
                elementwise_region,
                [Operand(item.term, shape, item.dtype) for item in inputs],
                {"chain": chain, "dims": f"{', '.join(['...'] * len(inputs))} -> ..."},
                _mark(OpKind.ELEMENTWISE_REGION, members),
                keeps_steps=True,
                data=len(inputs),
            )


def _transforms(node: Node) -> Iterator[Rewrite]:
    members: list[Any] = []
    step: Node | None = node
    while step and step.call and len(step.inputs) == 1 and chains.may_join(step, OpCaps.TRANSFORM):
        members.append(step)
        step = step.outputs[0].sole_user
    if len(members) < 2 or not all(is_float(v) for m in members for v in (*m.inputs, *m.outputs)):
        return
    steps = tuple(chains.step_of(member, (index,)) for index, member in enumerate(members))
    result = members[-1].outputs[0].aval
    dims = [dims for member in members for side in member.call.dims() for dims in side]
    if any(each != dims[0] for each in dims):
        ranks = {"input": node.inputs[0].aval.ndim, "output": result.ndim}
        dims = [[f"{name}{axis}" for axis in range(rank)] for name, rank in ranks.items()]
    options = {"chain": Chain(steps, result.dtype), "dims": " -> ".join(map(" ".join, dims[:2]))}
    mark = _mark(OpKind.TRANSFORM_REGION, members)
    yield Rewrite(members[-1], transform_region, node.inputs, options, mark, keeps_steps=True)
