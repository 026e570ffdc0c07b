"""Reads what is done to the weights between the softmax and the matmul with the values.

These steps match, in any order: a constant factor, a factor that is the same for all of a query's
keys (such as a mask of heads), and dropout, as a product or as `where(kept, weights, 0)`. A product
may be an `einsum` that sums over nothing.
"""

import dataclasses
from collections.abc import Iterator

from rlx_jax.passes.matcher import matmuls
from rlx_jax.passes.matcher.terms import Factor, Term, split_constant
from rlx_jax.passes.patterns.attention.sinks import any_softmax


@dataclasses.dataclass(frozen=True)
class Weights:
    """The weights, as `where(kept, scale · softmax · factors, 0)`."""

    softmax: Term
    """What is still to be peeled. In a finished reading it is the softmax."""
    scale: float = 1.0
    factors: tuple[Factor, ...] = ()
    kept: tuple[tuple[Term, bool], ...] = ()
    """Boolean terms, each with the value under which a weight stays."""


def readings(weights: Weights, depth: int = 4) -> Iterator[Weights]:
    """Yields each way to peel `weights.softmax`, from the outside in, until it is a softmax."""
    factor, t = split_constant(weights.softmax)
    weights = dataclasses.replace(weights, softmax=t, scale=weights.scale * factor)
    if any_softmax(t):
        yield weights
    elif depth:
        for changes in _peel(weights):
            yield from readings(dataclasses.replace(weights, **changes), depth - 1)


def _peel(weights: Weights) -> Iterator[dict[str, object]]:
    """Yields the changes to `weights` for each way to take off its outermost step."""
    t = weights.softmax
    for keeps in (True, False) if t.op == "select_n" and t.args[0].dtype == bool else ():
        if t.args[2 - keeps].number == 0:
            yield {"softmax": t.args[1 + keeps], "kept": (*weights.kept, (t.args[0], keeps))}
    pairs = t.either_way("mul") or ([t.args] if t.op == "div" else [])
    if t.op == "dot_general" and not matmuls.roles(t.node, 0)[1]:
        first, second = (vectors.term for vectors in matmuls.operands(t))
        pairs = [(first, second), (second, first)]
    for inner, other in pairs:
        if other.number and t.op != "div":
            yield {"softmax": inner, "scale": weights.scale * other.number}
        else:
            factor = other, -1 if t.op == "div" else 1
            yield {"softmax": inner, "factors": (*weights.factors, factor)}
