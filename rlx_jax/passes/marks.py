"""Notes that layers and passes leave on equations, for `explain` to read.

A mark is a name scope. It lives in the jaxpr, so it survives jit's cache and every transform, and
profiles show it.
"""

import re
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from rlx_jax.ir.kinds import OpKind

Sort = Literal["left_to_flax", "near_miss", "unfused", "raised", "fused"]

_MARK = re.compile(r"rlx_(left_to_flax|near_miss|unfused|raised|fused)<(\w*): ([^>]*)>")


class Mark(NamedTuple):
    sort: Sort
    kind: OpKind | None
    reason: str

    def __str__(self) -> str:
        return f"rlx_{self.sort}<{self.kind or ''}: {self.reason.replace('>', '')}>"

    @property
    def is_fusion(self) -> bool:
        return self.sort in ("raised", "fused")


def handed_over(kind: OpKind, reason: str) -> AbstractContextManager[Any]:
    """Marks what is traced inside as a call of `kind` that no kernel covers."""
    return jax.named_scope(str(Mark("left_to_flax", kind, reason)))


def marks_in(text: str) -> list[Mark]:
    return [
        Mark(sort, OpKind(kind) if kind else None, why) for sort, kind, why in _MARK.findall(text)
    ]


def marks_of(eqn: JaxprEqn) -> list[Mark]:
    """An equation's marks, outermost first."""
    return marks_in(str(eqn.source_info.name_stack))


def with_mark(source_info: Any, mark: Mark) -> Any:
    return source_info.replace(name_stack=source_info.name_stack.extend(str(mark)))


def add_mark(eqn: JaxprEqn, mark: Mark) -> JaxprEqn:
    return eqn.replace(source_info=with_mark(eqn.source_info, mark))


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Whether autodiff made the equation. JAX notes that among the name scopes."""
    return any(
        type(item).__name__ == "Transform" and item.name in ("jvp", "transpose")
        for item in eqn.source_info.name_stack.stack
    )
