"""What is done to the products of queries and keys before the softmax."""

import dataclasses
from collections.abc import Iterator

from rlx_jax.passes.matcher.terms import Term, is_float, scaled

HIDDEN = -9984.0
"""-10,000 in bfloat16. A score this low has a weight of exactly 0 beside any ordinary one."""


@dataclasses.dataclass(frozen=True)
class Mask:
    term: Term
    keeps: bool
    """The truth value under which a score counts."""
    fill: float
    later_biases: int
    """How many are added after it."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """`where(masks, cap(scale · product · factors) + Σ biases, fill)`."""

    product: Term
    scale: float = 1.0
    factors: tuple[tuple[Term, int], ...] = ()
    softcap: float | None = None
    biases: tuple[tuple[Term, float], ...] = ()
    masks: tuple[Mask, ...] = ()
    flaw: str | None = None
    """Why the kernel cannot compute them, if it cannot."""


def readings(scores: Scores, depth: int = 8) -> Iterator[Scores]:
    """Each way to peel `scores.product`, from the outside in, until it is a `dot_general`."""
    factor, t = scaled(scores.product)
    scores = dataclasses.replace(scores, product=t, scale=scores.scale * factor)
    if t.op == "dot_general" and all(map(is_float, t.node.inputs)):
        yield scores
    elif depth:
        for changes in _peeled(scores):
            yield from readings(dataclasses.replace(scores, **changes), depth - 1)


def _peeled(scores: Scores) -> Iterator[dict[str, object]]:
    t, scale, flaw = scores.product, scores.scale, scores.flaw
    if scores.softcap or scores.factors:
        flaw = "a mask or a bias comes before a cap or a variable scale"
    for keeps in (True, False) if t.op == "select_n" and t.args[0].dtype == bool else ():
        inner, fill = t.args[1 + keeps], t.args[2 - keeps].number
        if fill is not None and fill * scale <= HIDDEN:
            mask = Mask(t.args[0], keeps, fill * scale, len(scores.biases))
            yield {"product": inner, "masks": (*scores.masks, mask), "flaw": flaw}
        else:
            yield {"product": inner, "flaw": "its mask fills with no constant of -10,000 or less"}
    for inner, bias in t.either_way("add") or ([t.args] if t.op == "sub" else []):
        weight = -scale if t.op == "sub" else scale
        yield {"product": inner, "biases": (*scores.biases, (bias, weight)), "flaw": flaw}
    for inner, other in t.either_way("mul") or ([t.args] if t.op == "div" else []):
        yield {"product": inner, "factors": (*scores.factors, (other, -1 if t.op == "div" else 1))}
    if t.op == "tanh" and scale > 0 and not scores.softcap and not scores.factors:
        yield {"product": t.args[0], "softcap": scale}
