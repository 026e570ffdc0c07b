"""The text of an LLVM module, as it is being written.

Text is several times as quick to write as `llvmlite.ir`'s objects, and LLVM's parser checks it.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator

from rlx_jax.lowering.llvm.machine import Machine


class Builder:
    """A module, and the function in it that is open."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.definitions: dict[str, None] = {}
        """The module's top-level entries, once each and in order."""
        self.entry: list[str] = []
        """The open function's first instructions, which may be added to at any time."""
        self.body: list[str] = []
        self._numbers = itertools.count()

    def fresh(self) -> str:
        """Returns a name that no value or block has yet."""
        return f"n{next(self._numbers)}"

    def emit(self, instruction: str) -> None:
        """Appends an instruction to the open function."""
        self.body.append(instruction)

    def define(self, entry: str) -> None:
        """Adds a top-level entry to the module, unless it is there already."""
        self.definitions[entry] = None

    @contextlib.contextmanager
    def function(self, header: str) -> Iterator[None]:
        """Collects the instructions that are emitted meanwhile into one function."""
        self.entry, self.body = [], []
        token = _open.set(self)
        try:
            yield
        finally:
            _open.reset(token)
        # Without the width, LLVM splits 512-bit vectors in two on Intel's CPUs.
        attributes = f'nounwind "min-legal-vector-width"="{32 * self.machine.lanes}"'
        self.define("\n".join([f"define {header} {attributes} {{", *self.entry, *self.body, "}"]))

    def text(self) -> str:
        return "\n".join(self.definitions)


_open: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


def builder() -> Builder:
    """Returns the builder with which this thread is writing a function."""
    return _open.get()


def machine() -> Machine:
    """Returns the machine that the open function is for."""
    return builder().machine
