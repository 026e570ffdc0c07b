"""Pickling instances of the classes that `accelerate` makes."""

from collections.abc import Callable
from typing import Any


def pickled_through(make: Callable[[Any], type], original: type) -> dict[str, Any]:
    """Members that let instances of `make(original)`, a class with no importable name, pickle."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (make, original), *object.__reduce_ex__(self, 2)[2:]

    return {"__reduce_ex__": reduce, "__module__": make.__module__}


def _blank(make: Callable[[Any], type], original: type) -> Any:
    return object.__new__(make(original))
