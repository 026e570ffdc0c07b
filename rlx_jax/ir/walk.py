"""Visits the equations of a jaxpr, nested ones too, and finds the user's line for each."""

import dataclasses
import operator
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import cast

from jax.extend.core import Jaxpr, JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr, as_jaxpr
from rlx_jax.ir.equations import kind_of

_LIBRARIES = frozenset({"jax", "jaxlib", "flax", "optax", "rlx_jax"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

UNCACHED_TRACE = "traced_for_this_call"
"""The name of a function that is traced anew at each call, so that its callers are current."""


@dataclasses.dataclass(frozen=True)
class Node:
    """The place of an operation in a program, as error messages and reports give it."""

    primitive: str
    source: str | None = None
    """The user's `file:line`, when JAX recorded one."""
    within: tuple[str, ...] = ()
    """The primitives whose bodies enclose it, outermost first."""

    def __str__(self) -> str:
        nesting = f" in {' > '.join(self.within)}" if self.within else ""
        return self.primitive + nesting + (f" at {self.source}" if self.source else "")


@dataclasses.dataclass(frozen=True)
class Visit:
    """An equation, and the equations that enclose it, outermost first."""

    eqn: JaxprEqn
    parents: tuple[JaxprEqn, ...]

    @property
    def node(self) -> Node:
        """The equation's place in the program."""
        # A cached library function keeps no user frame of its own, so its caller's stands in.
        sources = map(user_line, (self.eqn, *reversed(self.parents)))
        within = tuple(parent.primitive.name for parent in self.parents)
        return Node(self.eqn.primitive.name, next(filter(None, sources), None), within)


def sub_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """Yields every jaxpr among an equation's parameters, whatever the parameter is called."""

    def search(value: object) -> Iterator[Jaxpr]:
        if (jaxpr := as_jaxpr(value)) is not None:
            yield jaxpr
        elif isinstance(value, tuple | list):
            for item in value:
                yield from search(item)

    return search(list(eqn.params.values()))


def with_bodies(eqn: JaxprEqn, change: Callable[[AnyJaxpr], AnyJaxpr]) -> JaxprEqn:
    """Applies `change` to each jaxpr among the parameters. Returns `eqn` itself if none changes."""

    def search(value: object) -> object:
        if as_jaxpr(value) is not None:
            return change(cast(AnyJaxpr, value))
        if type(value) is tuple or type(value) is list:
            items = list(map(search, value))
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        return value

    params = {name: search(value) for name, value in eqn.params.items()}
    is_same = all(map(operator.is_, params.values(), eqn.params.values()))
    return eqn if is_same else eqn.replace(params=params)


def walk(
    jaxpr: AnyJaxpr, *, enter_opaque: bool = False, parents: tuple[JaxprEqn, ...] = ()
) -> Iterator[Visit]:
    """Yields equations in program order, entering calls and nested bodies.

    Other jaxprs, such as a scatter's combiner, are part of their equation and are entered only
    with `enter_opaque`.
    """
    for eqn in jaxpr.eqns:
        yield Visit(eqn, parents)
        kind = kind_of(eqn)
        if enter_opaque or kind is None or kind.has_nested_body:
            for body in sub_jaxprs(eqn):
                yield from walk(body, enter_opaque=enter_opaque, parents=(*parents, eqn))


def user_line(eqn: JaxprEqn) -> str | None:
    """Returns the `file:line` of the user's code that made an equation, if JAX recorded one."""
    # Frames run from the innermost outwards. Each trace on the way may have come from JAX's cache,
    # unless it is of the one function that we know to be traced anew.
    traceback, is_fresh = eqn.source_info.traceback, False
    for frame in traceback.frames if traceback else ():
        if frame.function_name == UNCACHED_TRACE:
            is_fresh = True
        elif frame.function_name == "trace_to_jaxpr_dynamic":
            if not is_fresh:
                return None  # Frames beyond this one are those of the first call, not of this one.
            is_fresh = False
        elif not is_library(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}"
    return None


def is_library(path: str) -> bool:
    """Returns whether a file belongs to Python, JAX, Flax, optax or rlx-jax, and not the user."""
    if path.startswith(_STANDARD_LIBRARY) and "-packages" not in path:
        return True
    return path.startswith((*_library_folders(), "<frozen"))


def _library_folders() -> Iterator[str]:
    for name in _LIBRARIES & sys.modules.keys():
        yield os.path.join(sys.modules[name].__path__[0], "")
