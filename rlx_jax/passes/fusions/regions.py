"""Runs of ELEMENTWISE or of TRANSFORM kinds become one kernel, where XLA would not join them.

A region needs a kernel in it, such as a custom op. Plain steps alone are left to XLA, which fuses
them at no cost.
"""

from collections.abc import Iterator, Sequence

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.passes.fusions import chains
from rlx_jax.passes.fusions.chain_steps import chain_of, step_of
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.table import Neighbours, chain_pattern
from rlx_jax.passes.matcher.terms import is_float
from rlx_jax.primitives.regions import ELEMENTWISE_REGION, GATE, TRANSFORM_REGION


def _mark(kind: OpKind, members: Sequence[Node]) -> Mark:
    return Mark("fused", kind, f"fused from {', '.join(node.name for node in members)}")


@chain_pattern(starts_from=OpCaps.ELEMENTWISE, takes_in=OpCaps.ELEMENTWISE)
def match_elementwise(node: Node, neighbours: Neighbours) -> Iterator[Rewrite]:
    if not neighbours.include_kernels or not chains.may_join(node, neighbours):
        return
    if not is_float(node.outputs[0]) or node.outputs[0].known:
        return
    shape = node.outputs[0].aval.shape
    for rest in reversed(list(chains.runs_after(node.outputs[0], neighbours))):
        members = [node, *rest]
        kernels = [call.kernel for member in members if (call := member.call)]
        if GATE in kernels:  # It has taken in all that suits it.
            continue
        # One op with a native of its own gains too little to give that up.
        if len(kernels) < 2 and all(kernel.natives for kernel in kernels):
            return
        chain, inputs = chain_of(members)
        if shape and inputs and is_float(members[-1].outputs[0]):
            yield Rewrite(
                members[-1],
                ELEMENTWISE_REGION,
                [Operand(item.term, shape, item.dtype) for item in inputs],
                {"chain": chain, "dims": f"{', '.join(['...'] * len(inputs))} -> ..."},
                _mark(OpKind.ELEMENTWISE_REGION, members),
                keeps_steps=True,
                data=len(inputs),
            )


@chain_pattern(starts_from=OpCaps.TRANSFORM, takes_in=OpCaps.TRANSFORM)
def match_transforms(node: Node, neighbours: Neighbours) -> Iterator[Rewrite]:
    members: list[Node] = []
    step: Node | None = node
    while step and step.call and len(step.inputs) == 1 and chains.may_join(step, neighbours):
        members.append(step)
        step = step.outputs[0].sole_user
    if len(members) < 2 or not all(is_float(v) for m in members for v in (*m.inputs, *m.outputs)):
        return
    steps = tuple(step_of(member, (index,)) for index, member in enumerate(members))
    source, result = node.inputs[0].aval, members[-1].outputs[0].aval
    dims = [dims for m in members for side in m.eqn.params["call"].dims() for dims in side]
    # Only if every step names its axes alike can the region be sharded as they would have been.
    if any(each != dims[0] for each in dims):
        ranks = {"input": source.ndim, "output": result.ndim}
        dims = [[f"{name}{axis}" for axis in range(rank)] for name, rank in ranks.items()]
    chain = Chain(steps, (source.dtype,), result.dtype)
    options = {"chain": chain, "dims": " -> ".join(map(" ".join, dims[:2]))}
    mark = _mark(OpKind.TRANSFORM_REGION, members)
    yield Rewrite(members[-1], TRANSFORM_REGION, node.inputs, options, mark, keeps_steps=True)
