"""Lets instances of the classes that `accelerate` makes be pickled.

Those classes have no importable name. A pickle therefore names the function that makes the class,
and the user's class to make it from.
"""

from collections.abc import Callable


def pickling_members(make: Callable[[type], type], original: type) -> dict[str, object]:
    """Returns the class members with which instances of `make(original)` can be pickled."""

    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        return _blank, (make, _picklable(original)), *object.__reduce_ex__(self, 2)[2:]

    return {
        "__reduce_ex__": reduce,
        "__module__": make.__module__,
        "_rlx_recipe": _Recipe(make, original),
    }


class _Recipe:
    """Unpickles as the class `make(original)`."""

    def __init__(self, make: Callable[[type], type], original: type) -> None:
        self.make, self.original = make, original

    def __reduce__(self) -> tuple[object, ...]:
        return self.make, (_picklable(self.original),)


def _picklable(cls: type) -> type | _Recipe:
    """Returns a class itself, or its recipe if it is one of those that we made."""
    return vars(cls).get("_rlx_recipe", cls)


def _blank(make: Callable[[type], type], original: type) -> object:
    """Returns an empty instance for pickle to fill. Released pickles name this function."""
    return object.__new__(make(original))
