"""Matches SwiGLU, `silu(a) * b` (Shazeer, 2020).

`silu(a)` may be `jax.nn.silu(a)`, `a * sigmoid(a)` or `a / (1 + exp(-a))`, and the three factors
may come in any order. Gates with other activations are for `fusions.gates`.
"""

from collections.abc import Iterator

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher import layouts
from rlx_jax.passes.matcher.graph import Node
from rlx_jax.passes.matcher.rewrites import Operand, Rewrite
from rlx_jax.passes.matcher.table import pattern
from rlx_jax.passes.matcher.terms import Term, among, factors, is_float, term
from rlx_jax.primitives.gating import swiglu

_RAISED = Mark("raised", OpKind.FUSED_SWIGLU, "raised from silu(a) * b")


@pattern(starts_from=OpCaps.ELEMENTWISE, takes_in=OpCaps.ELEMENTWISE)
def match(node: Node) -> Iterator[Rewrite]:
    if node.op not in ("mul", "div") or not is_float(node.outputs[0]):
        return
    aval = node.outputs[0].aval
    # The sigmoid is at most two products deep, as in `(a * sigmoid(a)) * b`.
    for factor, sign, others in factors(term(node.outputs[0]), depth=2):
        if (gate := _logistic_of(factor, sign)) is None:
            continue
        for found, own, rest in among(others):
            # The sigmoid's own argument must multiply it, and so must exactly one other factor.
            if (found, own) != (gate, 1) or len(rest) != 1 or rest[0][1] != 1:
                continue
            parts = gate, rest[0][0]
            # The kernel reads two whole arrays, so a broadcast operand would have to be stored.
            if aval.ndim and not any(layouts.repeats(part.layout) for part in parts):
                operands = [Operand(part, aval.shape, aval.dtype) for part in parts]
                yield Rewrite(node, swiglu, operands, {}, _RAISED, data=2, anchor=factor.node)


def _logistic_of(factor: Term, sign: int) -> Term | None:
    """Returns `a` if the factor multiplies by `sigmoid(a)` or divides by `1 + exp(-a)`."""
    if sign == 1:
        return factor.args[0] if factor.op == "logistic" else None
    for one, exponential in factor.either_way("add"):
        if one.number == 1 and exponential.op == "exp" and exponential.args[0].op == "neg":
            return exponential.args[0].args[0]
    return None
