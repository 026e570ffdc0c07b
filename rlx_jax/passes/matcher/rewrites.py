"""What a pattern answers: a `Rewrite`, or a `Miss` that says why similar code does not match."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVarTuple

import numpy as np

from rlx_jax.core.call import Call
from rlx_jax.ir.kinds import OpKind
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.matcher.graph import Node, Value
from rlx_jax.passes.matcher.layouts import Shape, Unaligned
from rlx_jax.passes.matcher.terms import Term

Args = TypeVarTuple("Args")


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array for a replacement to read: a term, laid out in `shape`."""

    term: Term
    shape: Shape
    dtype: np.dtype | None = None
    """The dtype to cast it to. The default is the term's own, from before any widening cast."""


Operands = Sequence[Operand | Value | None]
"""A replacement's arguments. A bare `Value` is passed as it is, and so is None."""


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Replaces `root` by `build(*operands, **options)`, reshaped and cast to the root's type."""

    root: Node
    build: Callable[..., object]
    operands: Operands
    options: Mapping[str, object]
    """The keyword arguments of `build`. They must be hashable, so equal rewrites are traced
    once.
    """
    mark: Mark | None = None
    """What `explain` says of the new kernel call."""
    host: Node | None = None
    """The kernel that it grows from, whose policy, source line and marks it keeps."""
    source: Node | None = None
    """Without a host, the node whose source line it takes, if that is not the root."""
    also: Sequence[Value] = ()
    """The values that further results of `build` replace, for the nodes after the root."""
    shifts: Sequence[Value] = ()
    """Values that cancel out, so that a `stop_gradient` in them changes nothing."""
    borrowed: Sequence[Value] = ()
    """Values that the new code does without, such as a mask of which it reads the parts. Other
    code may go on reading them, so the steps that make them are no part of the match."""
    keeps_steps: bool = False
    """Whether it runs the matched steps themselves, and so keeps a `stop_gradient` among them."""
    data: int = 1
    """How many of the first operands are data, and not weights or masks. The driver refuses a match
    that rounds more coarsely on the way than those operands and the result do.
    """
    too_costly: str | None = None
    """Why it is not worth making, if it is not. That is said only if nothing else forbids it."""
    anchor: Node | None = None
    """The node at which to report a near miss if the driver refuses it. With None, it is silent."""


class Miss(Exception):
    """Code that resembles a kernel, and the reason why it is not one, for `explain` to show.

    A pattern may yield one, or raise it from a function that it calls through `attempt`.
    """

    def __init__(self, kind: OpKind, anchor: Node, reason: str) -> None:
        self.anchor, self.mark = anchor, Mark("near_miss", kind, reason)


def attempt(match: Callable[[*Args], Rewrite | None], *args: *Args) -> Rewrite | Miss | None:
    """Returns `match(*args)`, or the `Miss` that it raises, or None if its views do not align."""
    try:
        return match(*args)
    except Miss as miss:
        return miss
    except Unaligned:
        return None


def is_pinned(call: Call) -> bool:
    """Returns whether the user forces this kernel by name, so that it must keep its kind."""
    config, kernel = call.scope.config, call.kernel
    return not (config.force_common | config.force_native).isdisjoint(
        (kernel.kind, *kernel.backward_kinds)
    )


def leaves(operands: Operands) -> list[Value]:
    """Returns the values of the graph that the operands read, in order."""
    return [o if isinstance(o, Value) else o.term.value for o in operands if o is not None]
