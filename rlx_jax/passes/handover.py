"""Marks on code that a drop-in layer left to its original, so that `explain` can say why.

The mark is a name scope. It lives in the jaxpr, so it survives jit's cache, and profiles show it.
"""

import re
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from rlx_jax.ir.kinds import OpKind

_MARK = re.compile(r"rlx_left_to_flax<(\w+): ([^>]*)>")


def handed_over(kind: OpKind, reason: str) -> AbstractContextManager[Any]:
    """Marks what is traced inside as a call of `kind` that no kernel covers."""
    return jax.named_scope(f"rlx_left_to_flax<{kind}: {reason}>")


def handover_of(eqn: JaxprEqn) -> tuple[OpKind, str] | None:
    """The kind and reason with which an equation is marked, if it is."""
    mark = _MARK.search(str(eqn.source_info.name_stack))
    return (OpKind(mark[1]), mark[2]) if mark else None
