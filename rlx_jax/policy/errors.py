"""The error for operations that a backend cannot run."""

from collections.abc import Iterable

from rlx_jax.ir.kinds import OpKind
from rlx_jax.ir.walk import Node


class LegalizeError(Exception):
    """Raised when a program holds operations that its backend cannot run.

    Attributes:
        offenders: A `(node, kind)` pair for each such operation. A node has `primitive`, `source`
            (the user's `file:line`) and `within` (the enclosing bodies).
    """

    def __init__(self, message: str, offenders: Iterable[tuple[Node, OpKind]] = ()) -> None:
        super().__init__(message)
        self.offenders = list(offenders)
