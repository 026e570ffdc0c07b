"""Makes a copy of an NNX model behave as the original does.

Flax's copies sort the entries of every container. They also share every static attribute with the
original, so one that points back at the model, such as a bound method, still uses the old weights.
"""

import collections
import copy
import functools
import gc
import inspect
import sys
import types
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import jax
from flax import nnx

_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_UNDERSTOOD = (
    *_CONTAINERS,
    *(types.CellType, types.FunctionType, types.MethodType, types.SimpleNamespace),
    *(functools.partial, weakref.ref, *weakref.ProxyTypes),
)
_DEEPEST = 6
"""How many nested objects that cannot be called are searched. Some lead to the whole process."""
_TEXT_AND_NUMBERS = (str, bytes, int, float, types.NoneType)


class Uncopyable(ValueError):
    """Raised when an attribute points back at the model, and cannot point at its copy."""


def make_faithful(original: object, clone: object) -> None:
    """Gives `clone` the order of `original`, and redirects what still points into `original`."""
    pairs = list(_pairs(original, clone))
    copies = {id(old): new for _, old, new in pairs}
    attributes = []
    for path, old, new in pairs:
        if isinstance(old, nnx.Variable):
            given, setter = old.get_metadata(), new.set_metadata
        elif isinstance(old, tuple):
            continue
        else:
            given, entries = _entries(old), vars(new) if isinstance(new, nnx.Pytree) else new
            setter = entries.__setitem__
            # Reinserting each key in turn restores the original's order.
            for key in given if isinstance(entries, dict) else ():
                if key in entries:
                    entries[key] = entries.pop(key)
        own = new.get_metadata() if isinstance(new, nnx.Variable) else _entries(new)
        # What Flax has copied is a pair of its own, but for the tuples that it cannot change.
        shared = (
            (key, own[key])
            for key, value in given.items()
            if key in own and (own[key] is value or isinstance(value, tuple))
        )
        attributes += [(f"{path}.{key}"[1:], setter, key, value) for key, value in shared]

    rebinder = _Rebinder(copies)
    for name, setter, key, value in attributes:
        if not isinstance(value, _TEXT_AND_NUMBERS) and rebinder.leads_back(value):
            setter(key, rebinder.rebind(name, value))


def _entries(node: Any) -> dict[Any, Any]:
    """Returns the attributes of a module, or the items of a container, by name or index."""
    if isinstance(node, nnx.Pytree):
        return vars(node)
    return node if isinstance(node, dict) else dict(enumerate(node))


def _pairs(original: object, clone: object) -> Iterator[tuple[str, Any, Any]]:
    """Yields the path, original and copy of each module, Variable and container in the clone."""
    pending, seen = [("", original, clone)], set()
    while pending:
        path, old, new = pending.pop()
        if old is new or id(new) in seen:
            continue
        if isinstance(old, nnx.Variable):
            children = []
        elif isinstance(old, nnx.Pytree | dict | list | tuple):
            own = _entries(new)
            children = [
                (key, value, own[key]) for key, value in _entries(old).items() if key in own
            ]
        else:
            if jax.tree_util.is_tree_node(type(old)):
                parts = (jax.tree_util.flatten_one_level(node)[0] for node in (old, new))
                pending += [(path, *pair) for pair in zip(*parts, strict=True)]
            continue
        seen.add(id(new))
        yield path, old, new
        pending += [(f"{path}.{key}", *pair) for key, *pair in children]


def _parts(value: Any) -> tuple[list[object], int]:
    """Returns what a value holds, and 1 if it counts as an object towards `_DEEPEST`."""
    if type(value) in weakref.ProxyTypes:
        # A proxy does not expose its target, but a method that is looked up through it does.
        return [value.__repr__.__self__], 0
    if isinstance(value, (*_TEXT_AND_NUMBERS, type, types.ModuleType, jax.Array)):
        return [], 0
    if isinstance(value, _CONTAINERS):
        return [*value, *(value.values() if isinstance(value, dict) else ())], 0
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents], 0
    if isinstance(value, types.FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)], 0
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)], 0
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords], 0
    if isinstance(value, weakref.ref):
        return [value()], 0
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard and isinstance(value, Collection):  # Such as a view of a dict.
        return gc.get_referents(value), 0
    if is_standard and not (callable(value) or isinstance(value, types.SimpleNamespace)):
        return [], 0
    slots = (
        getattr(value, name, None)
        for cls in inspect.getmro(type(value))
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    return [*getattr(value, "__dict__", {}).values(), *slots], int(not callable(value))


def _check_transparent(values: list[object]) -> None:
    """Raises for an object written in C, like a jitted function, which may hide what it holds."""
    for value in values:
        if type(value).__new__ is not object.__new__ and not isinstance(value, _UNDERSTOOD):
            raise TypeError(f"it holds a {type(value).__name__}")


class _Rebinder:
    """Copies static values as far as they lead back into the model, and shares the rest."""

    def __init__(self, copies: dict[int, object]) -> None:
        self.originals, self.copies = set(copies), set(map(id, copies.values()))
        self.memo: dict[int, Any] = dict(copies)
        self.harmless: dict[int, object] = {}

    def leads_back(self, value: object) -> bool:
        """Returns whether a value holds any part of the original model, however indirectly."""
        if id(value) in self.harmless:
            return False
        found, leading = self._reach(value)
        if not leading:
            self.harmless |= found
        return bool(leading)

    def rebind(self, name: str, value: object) -> object:
        """Returns a copy of the attribute `name` that points into the clone, or raises."""
        found, leading = self._reach(value)
        # `deepcopy` takes whatever is in its memo as already copied, so these stay shared.
        self.memo |= {key: each for key, each in found.items() if key not in leading}
        needed = [found[key] for key in leading if key not in self.memo]
        try:
            _check_transparent(needed)
            result = self._deep_copy(value, needed)
            reason = "is shared with the original" if self._reach(result)[1] else None
        except (TypeError, ValueError, AttributeError, copy.Error) as error:
            result, reason = None, f"cannot be copied ({error})"
        if reason:
            raise Uncopyable(
                f"its attribute {name}, a {type(value).__name__}, points back at the model and "
                f"{reason}, so the copy would run on the original's weights. Make it a method of "
                "the class, or delete it first and set it on the copy."
            )
        return result

    def _deep_copy(self, value: object, needed: list[Any]) -> object:
        """Copies a value, with the functions and weak references that `deepcopy` would share."""
        memo = self.memo
        cells = [each for each in needed if type(each) is types.CellType]
        functions = [each for each in needed if type(each) is types.FunctionType]
        # Cells are made empty and filled later, since a closure may hold its own function.
        memo |= {id(cell): types.CellType() for cell in cells}
        for f in functions:
            closure = tuple(memo[id(cell)] for cell in f.__closure__ or ())
            memo[id(f)] = types.FunctionType(f.__code__, f.__globals__, f.__name__, None, closure)
        for each in needed:
            if type(each) is weakref.ref or type(each) in weakref.ProxyTypes:
                make = weakref.ref if type(each) is weakref.ref else weakref.proxy
                memo[id(each)] = make(copy.deepcopy(_parts(each)[0][0], memo))
        for cell in cells:
            memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
        for f in functions:
            for name in ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__doc__"):
                setattr(memo[id(f)], name, copy.deepcopy(getattr(f, name), memo))
        return copy.deepcopy(value, memo)

    def _reach(self, start: object) -> tuple[dict[int, object], set[int]]:
        """Returns all that `start` holds by id, and the ids of what leads to an original."""
        found, holders, pending = {id(start): start}, {}, [(start, 0)]
        for value, depth in pending:  # It grows as it is read, so that near things come first.
            if id(value) in self.originals or id(value) in self.copies:
                continue
            parts, cost = _parts(value)
            for part in parts:
                holders.setdefault(id(part), []).append(id(value))
                if id(part) not in found:
                    found[id(part)] = part
                    pending += [(part, depth + cost)] * (depth + cost <= _DEEPEST)
        leading, front = set(), self.originals & found.keys()
        while front:
            leading |= front
            front = {holder for key in front for holder in holders.get(key, ())} - leading
        return found, leading
