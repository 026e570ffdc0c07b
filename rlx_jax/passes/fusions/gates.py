"""`activation(a) * b` for any activation, as in GeGLU and ReGLU (Shazeer, 2020).

A matmul that makes `a` or `b` has taken the gate as its epilogue by now. This pattern is for the
others, such as the two halves of one matmul's result.
"""

from collections.abc import Iterator

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.passes.fusions import chains
from rlx_jax.passes.fusions.chain_steps import chain_of
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.table import Neighbours, chain_pattern
from rlx_jax.passes.matcher.terms import is_float, is_widening
from rlx_jax.primitives.regions import GATE


@chain_pattern(starts_from=OpCaps.ELEMENTWISE, takes_in=OpCaps.ELEMENTWISE)
def match(node: Node, neighbours: Neighbours) -> Iterator[Rewrite]:
    y = node.outputs[0] if node.op == "mul" else None
    if not y or not is_float(y) or y.known or not chains.may_join(node, neighbours):
        return
    # A single row is most likely arithmetic on weights, such as BatchNorm's `rsqrt(var) * scale`.
    # With channels first, that row lies along another axis.
    if y.aval.size == max(y.aval.shape, default=1):
        return
    before = {n for value in node.inputs for n in chains.run_before(node, value, neighbours)}
    gate = [*sorted(before, key=lambda member: member.position), node]
    if not before or not _is_gate(chain_of(gate)[0]):
        return
    for after in [*reversed(list(chains.runs_after(y, neighbours))), []]:
        members = gate + after
        chain, inputs = chain_of(members)
        if is_widening(members[-1]) or not chains.suits_kernel(members, y):
            continue
        terms = [item.term for item in inputs]
        if all(is_float(t.value) and not layouts.repeats(t.layout) for t in terms):
            reason = f"raised from a gate of {chains.describe(members)}"
            yield Rewrite(
                members[-1],
                GATE,
                [Operand(item.term, y.aval.shape, item.dtype) for item in inputs],
                {"chain": chain},
                Mark("raised", OpKind.ELEMENTWISE_REGION, reason),
                keeps_steps=True,
                data=len(inputs),
            )


def _is_gate(chain: Chain) -> bool:
    """Returns whether two inputs meet only in products, and one has been through an activation."""
    if len(chain.input_dtypes) != 2:
        return False
    sources, has_activation = [{0}, {1}], False
    for step in chain.steps:
        variables = [operand for operand in step.operands if isinstance(operand, int)]
        sources.append(set().union(*(sources[index] for index in variables)))
        if len(sources[-1]) == 2:
            if step.label != "mul":
                return False
        elif not _is_affine(step.label, step.operands[-1] in variables, len(variables)):
            has_activation = True
    return has_activation


def _is_affine(label: str, ends_in_variable: bool, variables: int) -> bool:
    if label in ("mul", "div"):
        return variables == 1 and not (label == "div" and ends_in_variable)
    return label.partition("[")[0] in ("add", "sub", "neg", "convert_element_type", "stop_gradient")
