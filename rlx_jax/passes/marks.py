"""Notes that layers and passes leave on equations, for `explain` to read.

A mark is a name scope. It lives in the jaxpr, so it survives jit's cache and every transform, and
profiles show it.
"""

import re
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from rlx_jax.ir.kinds import OpKind

Sort = Literal["left_to_flax", "near_miss", "unfused", "raised", "fused"]
"""What a mark says: that a layer left a call to Flax, that a pattern nearly matched, that a whole
function is not fused, that plain code became a kernel, or that a kernel took in its neighbours.
"""

_MARK = re.compile(r"rlx_(left_to_flax|near_miss|unfused|raised|fused)<(\w*): ([^>]*)>(\d*)")


class Mark(NamedTuple):
    """A note for `explain`. Its text is the name of the scope that carries it."""

    sort: Sort
    kind: OpKind | None
    reason: str
    place: int | None = None
    """For code that missed being a kernel, a number that tells it from its neighbours."""

    def __str__(self) -> str:
        place = "" if self.place is None else self.place
        return f"rlx_{self.sort}<{self.kind or ''}: {self.reason.replace('>', '')}>{place}"

    @property
    def is_fusion(self) -> bool:
        return self.sort in ("raised", "fused")


def leave_to_flax(kind: OpKind, reason: str) -> AbstractContextManager[object]:
    """Marks what is traced inside as a call of `kind` that no kernel covers."""
    return jax.named_scope(str(Mark("left_to_flax", kind, reason)))


def marks_in(text: str) -> list[Mark]:
    """Returns the marks that a text holds, in order."""
    return [
        Mark(sort, OpKind(kind) if kind else None, why, int(place) if place else None)
        for sort, kind, why, place in _MARK.findall(text)
    ]


def marks_of(eqn: JaxprEqn) -> list[Mark]:
    """Returns an equation's marks, outermost first."""
    return marks_in(str(eqn.source_info.name_stack))


def with_mark(source_info: SourceInfo, mark: Mark) -> SourceInfo:
    return source_info.replace(name_stack=source_info.name_stack.extend(str(mark)))


def add_mark(eqn: JaxprEqn, mark: Mark) -> JaxprEqn:
    return eqn.replace(source_info=with_mark(eqn.source_info, mark))


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Returns whether autodiff made the equation. JAX notes that among the name scopes."""
    return _is_under(eqn, "jvp", "transpose")


def is_transposed(eqn: JaxprEqn) -> bool:
    """Returns whether the equation is part of a backward pass."""
    return _is_under(eqn, "transpose")


def _is_under(eqn: JaxprEqn, *transforms: str) -> bool:
    return any(
        type(item).__name__ == "Transform" and item.name in transforms
        for item in eqn.source_info.name_stack.stack
    )
