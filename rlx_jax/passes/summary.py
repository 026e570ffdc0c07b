"""Counts how many of a program's attentions, norms and the like run as kernels."""

import collections
import dataclasses
from collections.abc import Iterable

from jax.extend.core import JaxprEqn

from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.kinds import OpKind
from rlx_jax.ir.walk import Visit
from rlx_jax.passes.marks import Mark, is_transposed, marks_of

_KINDS = {
    "attention": (OpKind.ATTENTION,),
    "norms": (
        OpKind.RMS_NORM,
        OpKind.LAYER_NORM,
        OpKind.GROUP_NORM,
        OpKind.FUSED_RESIDUAL_RMS_NORM,
        OpKind.FUSED_RESIDUAL_LN,
        OpKind.ADA_LAYER_NORM,
    ),
    "rotary": (OpKind.ROPE,),
    "convolutions": (OpKind.FUSED_CONV_BIAS_ACT, OpKind.CAUSAL_CONV_1D),
    "losses": (
        OpKind.SOFTMAX_CROSS_ENTROPY,
        OpKind.SOFTMAX_CROSS_ENTROPY_WITH_LOGITS,
        OpKind.LINEAR_CROSS_ENTROPY,
    ),
}
_FAMILIES: dict[OpKind | None, str] = {k: name for name, kinds in _KINDS.items() for k in kinds}


@dataclasses.dataclass
class _Place:
    """A run of adjacent equations that carry one near miss.

    It is a whole layer that was left to Flax, or all that a derivative made of one equation.
    """

    family: str
    has_kernel: bool = False
    """Whether `fuse` found the kernel there after all, so that it is counted already."""


def summarize(visits: Iterable[Visit]) -> dict[str, tuple[int, int]]:
    """Returns, for each family that occurs, its kernel calls, and those plus its near misses."""
    kernels: collections.Counter[str] = collections.Counter()
    places: list[_Place] = []
    # For each depth of nesting, the places to which the last equation there belonged.
    current: list[dict[tuple[Mark, str | None], _Place]] = []
    for visit in visits:
        if any(map(_is_in_backward, (*visit.parents, visit.eqn))):
            continue
        depth, marks = len(visit.parents), marks_of(visit.eqn)
        before, here = current[depth] if depth < len(current) else {}, {}
        for mark in filter(_is_missed_call, marks):
            # A layer's mark has no number, so its line tells it from the layer before.
            key = mark, visit.node.source if mark.place is None else None
            if key not in before:
                before[key] = _Place(_FAMILIES[mark.kind])
                places.append(before[key])
            here[key] = before[key]
        current[depth:] = [here]
        if family := _kernel_family(visit.eqn, marks):
            kernels[family] += 1
            for place in here.values():
                place.has_kernel |= place.family == family
    totals = kernels + collections.Counter(p.family for p in places if not p.has_kernel)
    return {name: (kernels[name], totals[name]) for name in _KINDS if totals[name]}


def _is_in_backward(eqn: JaxprEqn) -> bool:
    """Returns whether an equation is part of a backward pass, or of a forward that it repeats."""
    return is_transposed(eqn) or eqn.params.get("differentiated") is True


def _is_missed_call(mark: Mark) -> bool:
    """Returns whether a mark stands for code that runs with no kernel of its family."""
    # A loss that could not take in its matmul is still a kernel, and counts as that.
    if mark.kind not in _FAMILIES or mark.kind == OpKind.LINEAR_CROSS_ENTROPY:
        return False
    return mark.sort == "left_to_flax" or mark.place is not None


def _kernel_family(eqn: JaxprEqn, marks: list[Mark]) -> str | None:
    """Returns the family of a forward kernel call."""
    if isinstance(eqn.primitive, KernelPrimitive):
        return _FAMILIES.get(eqn.primitive.kind) if eqn.primitive.role == "forward" else None
    # A raised convolution may be differentiated as the plain code, which then keeps its mark.
    is_raised = any(m.is_fusion and m.kind == OpKind.FUSED_CONV_BIAS_ACT for m in marks)
    return "convolutions" if is_raised and eqn.primitive.name == "conv_general_dilated" else None
