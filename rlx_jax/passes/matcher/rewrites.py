"""What a pattern answers: a rewrite, or why the code that resembles it is not one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx_jax.core.call import Call
from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Shape, Unaligned
from rlx_jax.passes.matcher.terms import Term


@dataclasses.dataclass(frozen=True)
class Operand:
    """A term, as an array for a replacement."""

    term: Term
    shape: Shape
    dtype: np.dtype | None = None
    """By default the term's own, before any widening."""


Operands = Sequence[Operand | Value | None]
"""A bare value is passed as it is."""


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Replaces `root` by `build(*operands, **options)`, reshaped and cast to the root's type."""

    root: Node
    build: Callable[..., Any]
    operands: Operands
    options: dict[str, Any]
    """Static and hashable. Equal rewrites are traced once."""
    mark: Mark | None = None
    host: Node | None = None
    """The kernel that it grows from, whose policy, source line and marks it keeps."""
    source: Node | None = None
    """Without a host, the node whose source line it takes, if that is not the root."""
    also: Sequence[Value] = ()
    """Values that further results stand for, from here on."""
    shifts: Sequence[Value] = ()
    """Values that cancel out, so that a `stop_gradient` in them changes nothing."""
    keeps_steps: bool = False
    """Whether it runs the matched steps themselves, a `stop_gradient` among them."""
    data: int = 1
    """How many of the first operands set the precision. A coarser rounding is never dropped."""
    anchor: Node | None = None
    """Where to report a near miss if it has to be declined. None says nothing."""


class Miss(Exception):
    """Code that resembles a kernel, and why it is not that."""

    def __init__(self, kind: OpKind, anchor: Node, reason: str) -> None:
        self.anchor, self.mark = anchor, Mark("near_miss", kind, reason)


def attempt(match: Callable[..., Rewrite | None], *args: Any) -> Rewrite | Miss | None:
    """One candidate, from a function that raises its `Miss`."""
    try:
        return match(*args)
    except Miss as miss:
        return miss
    except Unaligned:
        return None


def is_pinned(call: Call) -> bool:
    """Whether the user forces this kernel by name, so that it must not become another kind."""
    config, kernel = call.scope.config, call.kernel
    return not (config.force_common | config.force_native).isdisjoint(
        (kernel.kind, *kernel.backward_kinds)
    )


def leaves(operands: Operands) -> list[Value]:
    return [o if isinstance(o, Value) else o.term.value for o in operands if o is not None]
