"""Deriving a class from a user's, without that one noticing."""

from typing import Any


def quiet_subclass(
    name: str, bases: tuple[type, ...], members: dict[str, Any], root: type, **options: Any
) -> type:
    """A class with these bases and members, for which only the hooks of Flax's `root` have run.

    A user's `__init_subclass__` or metaclass may register each subclass, need arguments, or wrap
    methods a second time. So the class is made as a child of `root`, and given its bases
    afterwards.
    """
    flax_metaclass: Any = type(root)
    blank = flax_metaclass.__new__(type(bases[0]), name, (root,), {}, **options)
    # What Flax has put in it describes a module with nothing in it, and would hide what it
    # inherits.
    for key in set(vars(blank)) - {"__module__", "__doc__", "__abstractmethods__", "_abc_impl"}:
        type.__delattr__(blank, key)
    for key, member in (*members.items(), ("__bases__", bases)):
        type.__setattr__(blank, key, member)
    return blank
