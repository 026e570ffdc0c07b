"""Reads what is done to the matmul of queries and keys before the softmax.

These steps match, in any order that the kernel can reproduce: a constant or variable scale, a soft
cap `c * tanh(s / c)`, added or subtracted biases, and `where(mask, s, fill)` either way round.

They are peeled off from the softmax inwards. For `where(m, (q @ kᵀ) / 8 + b, -inf)`, that finds the
mask, then the bias, then the scale, and stops at the matmul. Either operand of a sum or a product
may be the one that leads there, so both are tried.
"""

import dataclasses
from collections.abc import Iterator

from rlx_jax.passes.matcher.terms import Term, is_float, split_constant

HIDDEN = -9984.0
"""-10,000 in bfloat16. A score this low has a weight of exactly 0 beside any ordinary one."""


Bias = tuple[Term, float]
"""An addend of the scores, with the constant that multiplies it."""


@dataclasses.dataclass(frozen=True)
class Mask:
    """One `where` that replaces some scores by `fill`."""

    term: Term
    keeps: bool
    """The truth value under which a score counts."""
    fill: float
    """What the softmax sees for a hidden score, after any later scaling."""
    later_biases: int
    """How many biases are added after it."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """The scores, as `where(masks, cap(scale · matmul · factors) + Σ biases, fill)`."""

    matmul: Term
    """What is still to be peeled. In a finished reading it is the `dot_general`."""
    scale: float = 1.0
    factors: tuple[tuple[Term, int], ...] = ()
    """The variable scales, each with 1 if it multiplies or -1 if it divides."""
    softcap: float | None = None
    biases: tuple[Bias, ...] = ()
    masks: tuple[Mask, ...] = ()
    flaw: str | None = None
    """Why the kernel cannot compute them, if it cannot. Peeling goes on regardless, so that a near
    miss is reported only for code that really is attention.
    """


def readings(scores: Scores, depth: int = 8) -> Iterator[Scores]:
    """Yields each way to peel `scores.matmul`, from the outside in, until it is a `dot_general`."""
    factor, t = split_constant(scores.matmul)
    scores = dataclasses.replace(scores, matmul=t, scale=scores.scale * factor)
    if t.op == "dot_general" and all(map(is_float, t.node.inputs)):
        yield scores
    elif depth:
        for changes in _peel(scores):
            yield from readings(dataclasses.replace(scores, **changes), depth - 1)


def _peel(scores: Scores) -> Iterator[dict[str, object]]:
    """Yields the changes to `scores` for each way to take off its outermost step."""
    t, scale, flaw = scores.matmul, scores.scale, scores.flaw
    # The kernel masks and adds last, so those steps cannot lie inside a cap or a factor.
    if scores.softcap or scores.factors:
        flaw = "a mask or a bias comes before a cap or a variable scale"
    # `select_n` has the condition, then the false case, then the true one.
    for keeps in (True, False) if t.op == "select_n" and t.args[0].dtype == bool else ():
        inner, fill = t.args[1 + keeps], t.args[2 - keeps].number
        if fill is not None and fill * scale <= HIDDEN:
            mask = Mask(t.args[0], keeps, fill * scale, len(scores.biases))
            yield {"matmul": inner, "masks": (*scores.masks, mask), "flaw": flaw}
        else:
            yield {"matmul": inner, "flaw": "its mask fills with no constant of -10,000 or less"}
    for inner, bias in t.either_way("add") or ([t.args] if t.op == "sub" else []):
        weight = -scale if t.op == "sub" else scale
        yield {"matmul": inner, "biases": (*scores.biases, (bias, weight)), "flaw": flaw}
    for inner, other in t.either_way("mul") or ([t.args] if t.op == "div" else []):
        yield {"matmul": inner, "factors": (*scores.factors, (other, -1 if t.op == "div" else 1))}
    # The scale so far is the cap `c`. It stays in `scale`, where the `1 / c` inside cancels it.
    if t.op == "tanh" and scale > 0 and not scores.softcap and not scores.factors:
        yield {"matmul": t.args[0], "softcap": scale}
