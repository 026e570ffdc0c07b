"""Calls a function by way of its jaxpr, with a pass in between.

The function is traced at every call, so it sees its closures and globals as they are then.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import numbers
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from rlx_jax.ir.shapes import Atom
from rlx_jax.ir.walk import is_library
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.nesting import Pass
from rlx_jax.policy.config import report
from rlx_jax.primitives.quant.packed import is_packed

_INERT = (jax.Array, np.ndarray, np.generic, np.dtype, numbers.Number, str, bytes, enum.Enum, type)


T = TypeVar("T")
Structure = tuple[PyTreeDef, tuple["tuple[tuple[Hashable, ...], Structure] | None", ...]]
"""A pytree's outline down to its dicts, and for each dict its keys in order and what it holds."""


class Untraceable(Exception):
    """Raised when a call cannot be replayed from a jaxpr. Its cause is what tracing raised."""


def flatten(
    tree: object, is_leaf: Callable[[object], bool] = lambda node: False
) -> tuple[list[Any], Structure]:
    """Flattens as `jax.tree.flatten` does, but keeps each dict's order, which may matter."""
    items, outline = jax.tree.flatten(tree, lambda node: type(node) is dict or is_leaf(node))
    leaves, dicts = [], []
    for item in items:
        is_dict = type(item) is dict
        inner, structure = flatten(list(item.values()), is_leaf) if is_dict else ([item], None)
        leaves += inner
        dicts.append((tuple(item), structure) if is_dict else None)
    return leaves, (outline, tuple(dicts))


def unflatten(structure: Structure, leaves: Iterable[object]) -> Any:
    """Rebuilds the tree that `flatten` took apart."""
    (outline, dicts), leaves = structure, iter(leaves)
    return outline.unflatten(
        dict(zip(d[0], unflatten(d[1], leaves), strict=True)) if d else next(leaves) for d in dicts
    )


def check_unchanged(
    after: tuple[list[object], Structure], before: tuple[list[object], Structure]
) -> None:
    """Raises if a function changed its arguments. It was given copies, so that would be lost."""
    if after[1] != before[1] or not all(map(operator.is_, after[0], before[0])):
        raise Untraceable("it changes one of its arguments in place")


def stage_call(f: Callable[..., T], change: Pass, *args: object) -> T:
    """Returns `f(*args)`, with `change` applied to its jaxpr. Only JAX arrays are traced."""
    leaves, structure = flatten(args)
    # An array that is passed twice gets one tracer, so patterns can see that it is one value.
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
    traced: list[Any] = []

    def traced_for_this_call(*tracers: jax.Array) -> list[Tracer]:  # See `ir.walk.UNCACHED_TRACE`.
        stand_ins = dict(zip(arrays, tracers, strict=True))
        copies = unflatten(structure, (stand_ins.get(id(leaf), leaf) for leaf in leaves))
        before = flatten(copies)
        result = f(*copies)
        check_unchanged(flatten(copies), before)
        records = [leaf for leaf in flatten(result)[0] if _is_record(leaf)]
        outputs, outline = flatten((result, [vars(record) for record in records]))
        for leaf in outputs:
            if not isinstance(leaf, _INERT) and not any(leaf is record for record in records):
                raise Untraceable(f"it returns a {type(leaf).__name__}, which is not a pytree")
        traced.extend((outputs, outline, records))
        return [leaf for leaf in traced[0] if isinstance(leaf, Tracer)]

    try:
        closed = jax.make_jaxpr(traced_for_this_call)(*arrays.values())
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"tracing it raises {type(error).__name__}") from error
    with jax.numpy_dtype_promotion("standard"):
        changed = change(closed)
    results = map(_as_array, eval_jaxpr(changed.jaxpr, changed.consts, *arrays.values()))
    merged = _newly_shared(closed.jaxpr, changed.jaxpr)
    results = (
        jnp.copy(r) if is_merged else r for r, is_merged in zip(results, merged, strict=True)
    )
    outputs, outline, records = traced
    traced.clear()
    outputs = (next(results) if isinstance(o, Tracer) else o for o in outputs)
    result, attributes = unflatten(outline, outputs)
    for record, own in zip(records, attributes, strict=True):
        vars(record).update(own)
    return result


def _is_record(leaf: object) -> bool:
    """Returns whether a result is a plain object that keeps all that it holds in its attributes.

    diffusers returns its latent distributions so. Their traced arrays are replaced in place.
    """
    cls = type(leaf)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_plain = cls.__new__ is object.__new__ and hasattr(leaf, "__dict__") and not has_slots
    return is_plain and not isinstance(leaf, _INERT) and has_tracer(vars(leaf))


def _newly_shared(before: Jaxpr, after: Jaxpr) -> Iterator[bool]:
    """Yields, for each result, whether a pass merged it with an input or an earlier result.

    Such a result is copied, because the caller may donate one of the two and go on using the other.
    """
    inputs = zip(after.constvars + after.invars, before.constvars + before.invars, strict=True)
    meanings: dict[int, Atom] = {id(new): old for new, old in inputs}
    for old, new in zip(before.outvars, after.outvars, strict=True):
        yield meanings.setdefault(id(new), old) is not old


def _as_array(result: ArrayLike) -> jax.Array:
    """Returns a result as a JAX array. One that was folded comes back as a literal."""
    return result if isinstance(result, jax.Array) else jnp.asarray(result)


def check_sealed(tree: object, is_safe: Callable[[object], bool]) -> None:
    """Refuses arguments through which traced arrays could get out, or state get in."""
    for leaf in jax.tree.leaves(tree, is_safe):
        if not is_safe(leaf) and not _is_sealed(leaf):
            raise Untraceable(f"its {type(leaf).__name__} argument may hold state")


def _is_sealed(value: Any, depth: int = 4) -> bool:
    """Returns whether a value, and all that it holds, is immutable as far as can be told."""
    if getattr(getattr(value, "__dataclass_params__", None), "frozen", False):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType) and not is_library(value.__code__.co_filename):
        parts = list(inspect.getclosurevars(value).nonlocals.values())
    elif isinstance(value, tuple | frozenset):
        parts = list(value)
    else:
        is_jax = type(value).__module__.startswith("jax")
        return is_jax or isinstance(value, (*_INERT, types.FunctionType, types.NoneType, slice))
    return depth > 0 and all(_is_sealed(part, depth - 1) for part in parts)


def stage_if_possible(
    f: Callable[..., T], change: Pass, *args: object, stage: Callable[..., T] = stage_call
) -> T:
    """Returns `stage(f, change, *args)`, or else `f(*args)` with a mark that gives the reason."""
    try:
        return stage(f, change, *args)
    except Untraceable as error:
        reason = str(error)
    if _has_packed(args):  # `jax.lax` takes only real arrays.
        with contextlib.suppress(Untraceable):
            return stage(lambda *own: f(*_unpacked(own)), change, *args)
    mark = str(Mark("unfused", None, reason))
    report(f"a function runs unfused, as {reason}")
    try:
        with jax.named_scope(mark):
            return f(*args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        # `explain` then has no jaxpr to read, so the error carries the mark to it.
        error.add_note(mark)
        raise


def _has_packed(tree: object) -> bool:
    return any(map(is_packed, jax.tree.leaves(tree, is_packed)))


def _unpacked(tree: Any) -> Any:
    leaves, structure = flatten(tree, is_packed)
    return unflatten(structure, (leaf.unbox() if is_packed(leaf) else leaf for leaf in leaves))


def has_tracer(tree: object, is_leaf: Callable[[object], bool] | None = None) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree, is_leaf))
