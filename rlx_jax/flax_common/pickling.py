"""Pickling instances of the classes that `accelerate` makes."""

from collections.abc import Callable
from typing import Any


def pickled_through(make: Callable[[Any], type], original: type) -> dict[str, Any]:
    """Members that let instances of `make(original)`, a class with no importable name, pickle."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (make, _picklable(original)), *object.__reduce_ex__(self, 2)[2:]

    return {
        "__reduce_ex__": reduce,
        "__module__": make.__module__,
        "_rlx_recipe": _Recipe(make, original),
    }


class _Recipe:
    """Unpickles as the class `make(original)`."""

    def __init__(self, make: Callable[[Any], type], original: type) -> None:
        self.make, self.original = make, original

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make, (_picklable(self.original),)


def _picklable(cls: type) -> Any:
    return vars(cls).get("_rlx_recipe", cls)


def _blank(make: Callable[[Any], type], original: type) -> Any:
    return object.__new__(make(original))
