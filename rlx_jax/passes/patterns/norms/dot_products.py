"""Reports a norm whose sum of squares is the dot product of an array with itself."""

from collections.abc import Iterator

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Miss
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, factors, is_float, power, term
from rlx_jax.passes.patterns.norms.sums import is_centred

_WHY = "its sum of squares is a dot product, at the precision of a matmul; write it as a mean"


@pattern(starts_from=OpCaps.BLAS)
def match(node: Node) -> Iterator[Miss]:
    if node.op not in ("mul", "div") or not is_float(node.outputs[0]):
        return
    for factor, sign, _ in factors(term(node.outputs[0])):
        root = power(factor)
        if root and root[1] * sign == -0.5 and (squared := _dotted_with_itself(root[0])):
            kind = OpKind.LAYER_NORM if is_centred(squared) else OpKind.RMS_NORM
            yield Miss(kind, factor.node, _WHY)


def _dotted_with_itself(t: Term, depth: int = 3) -> Term | None:
    """Returns `x` if the term is made from `x · x` by a scale and an epsilon."""
    if t.op == "dot_general":
        left, right = map(term, t.node.inputs)
        contracted, batch = t.node.eqn.params["dimension_numbers"]
        is_rowwise = len(contracted[0]) + len(batch[0]) == len(t.node.inputs[0].aval.shape)
        return left if left == right and is_rowwise else None
    found = (_dotted_with_itself(arg, depth - 1) for arg in t.args_if("add", "mul", "div") if depth)
    return next(filter(None, found), None)
