"""Derives a class from a user's, without running that class's hooks."""

import abc
from typing import Any

_PYTHONS_OWN = {
    "__module__",
    "__doc__",
    "__dict__",
    "__weakref__",
    "__abstractmethods__",
    "_abc_impl",
}


def quiet_subclass(
    cls: type, mixin: type, members: dict[str, object], hooks_of: type = object, **options: object
) -> type:
    """Returns a subclass of `cls` and `mixin`, with the name of `cls`.

    A user's `__init_subclass__` or metaclass may register each subclass, need arguments, or wrap
    methods a second time. So none of them runs, but for the hook of the Flax class `hooks_of`,
    which gets the `options`.
    """

    class Blinkered(type(cls)):
        """Python finds the hooks through the method resolution order, so this gives a false one."""

        def mro(self) -> list[type]:
            return [self, *hooks_of.__mro__]  # pyright: ignore[reportReturnType]

    plain: Any = abc.ABCMeta if isinstance(cls, abc.ABCMeta) else type
    subclass = plain.__new__(Blinkered, cls.__name__, (cls, mixin), {}, **options)
    # What Flax's hook has stored describes an empty module, and would hide what is inherited.
    for name in vars(subclass).keys() - _PYTHONS_OWN:
        type.__delattr__(subclass, name)
    del Blinkered.mro  # Setting the bases then makes Python work out the true order.
    for name, value in (members | {"__doc__": cls.__doc__, "__bases__": (cls, mixin)}).items():
        type.__setattr__(subclass, name, value)
    return subclass


def original_of(cls: type, mixin: type) -> type:
    """Returns the class that `cls` is a `quiet_subclass` of with this mixin, or else `cls`."""
    return cls.__bases__[0] if mixin in cls.__bases__ else cls


def public_methods(cls: type, ignoring: tuple[str, ...]) -> dict[str, Any]:
    """Returns `__call__` and the public instance methods of a class, by name.

    A method other than `__call__` is left out if its module's name starts with one of `ignoring`.
    """
    methods = {}
    # Going from the base down, each name ends with the member that Python would find.
    for base in reversed(cls.__mro__):
        is_users = not base.__module__.startswith((*ignoring, "builtins"))
        for name, member in vars(base).items():
            is_method = callable(member) and hasattr(type(member), "__get__")
            is_wanted = name == "__call__" or (is_users and not name.startswith("_"))
            methods[name] = member if is_method and is_wanted else None
    return {
        name: method
        for name, method in methods.items()
        if method is not None and not isinstance(method, staticmethod)
    }
