"""Calling a function by way of its jaxpr, with a pass in between.

The function is traced at every call, so it sees its closures and globals as they are then.
"""

import dataclasses
import enum
import functools
import inspect
import numbers
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr

from rlx_jax.ir.walk import is_library
from rlx_jax.passes.marks import Mark
from rlx_jax.passes.nesting import Pass
from rlx_jax.policy.config import report

_INERT = (jax.Array, np.ndarray, np.generic, np.dtype, numbers.Number, str, bytes, enum.Enum, type)


class Untraceable(Exception):
    """A call cannot be replayed from a jaxpr. Its cause, if any, is what tracing raised."""


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] = lambda node: False
) -> tuple[list[Any], Any]:
    """As `jax.tree.flatten`, but dicts keep their order, on which the function may depend."""
    items, outline = jax.tree.flatten(tree, lambda node: type(node) is dict or is_leaf(node))
    leaves, dicts = [], []
    for item in items:
        is_dict = type(item) is dict
        inner, structure = flatten(list(item.values()), is_leaf) if is_dict else ([item], None)
        leaves += inner
        dicts.append((tuple(item), structure) if is_dict else None)
    return leaves, (outline, tuple(dicts))


def unflatten(structure: Any, leaves: Any) -> Any:
    (outline, dicts), leaves = structure, iter(leaves)
    return outline.unflatten(
        dict(zip(d[0], unflatten(d[1], leaves), strict=True)) if d else next(leaves) for d in dicts
    )


def check_unchanged(after: tuple[list[Any], Any], before: tuple[list[Any], Any]) -> None:
    """The function was given copies of its arguments, so a change to one would be lost."""
    if after[1] != before[1] or not all(map(operator.is_, after[0], before[0])):
        raise Untraceable("it changes one of its arguments in place")


def staged(f: Callable[..., Any], change: Pass, *args: Any) -> Any:
    """`f(*args)`, with `change` applied to its jaxpr. JAX arrays are traced, and nothing else."""
    leaves, structure = flatten(args)
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
    traced: list[Any] = []

    def traced_for_this_call(*tracers: Any) -> list[Any]:  # See `ir.walk.UNCACHED_TRACE`.
        stand_ins = dict(zip(arrays, tracers, strict=True))
        copies = unflatten(structure, (stand_ins.get(id(leaf), leaf) for leaf in leaves))
        before = flatten(copies)
        traced.extend(flatten(f(*copies)))
        check_unchanged(flatten(copies), before)
        for leaf in traced[0]:
            if not isinstance(leaf, _INERT):
                raise Untraceable(f"it returns a {type(leaf).__name__}, which is not a pytree")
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
    outputs, outline = traced
    traced.clear()
    return unflatten(outline, (next(results) if isinstance(o, Tracer) else o for o in outputs))


def _newly_shared(before: Any, after: Any) -> Iterator[bool]:
    """For each result, whether a pass has made it one array with an input or an earlier result.
    The caller may donate one of them, and go on using the other."""
    inputs = zip(after.constvars + after.invars, before.constvars + before.invars, strict=True)
    meanings = {id(new): old for new, old in inputs}
    for old, new in zip(before.outvars, after.outvars, strict=True):
        yield meanings.setdefault(id(new), old) is not old


def _as_array(result: Any) -> jax.Array:
    """A result that was folded is a literal."""
    return result if isinstance(result, jax.Array) else jnp.asarray(result)


def check_sealed(tree: Any, is_safe: Callable[[Any], bool]) -> None:
    """Refuses arguments through which traced arrays could get out, or state get in."""
    for leaf in jax.tree.leaves(tree, is_safe):
        if not is_safe(leaf) and not _is_sealed(leaf):
            raise Untraceable(f"its {type(leaf).__name__} argument may hold state")


def _is_sealed(value: Any, depth: int = 4) -> bool:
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


def staged_if_possible(
    f: Callable[..., Any], change: Pass, *args: Any, stage: Callable[..., Any] = staged
) -> Any:
    """`stage(f, change, *args)`, or else `f(*args)`, marked so that `explain` gives the reason."""
    try:
        return stage(f, change, *args)
    except Untraceable as error:
        reason = str(error)
    mark = str(Mark("unfused", None, reason))
    report(f"a function runs unfused, as {reason}")
    try:
        with jax.named_scope(mark):
            return f(*args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(mark)
        raise


def has_tracer(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree, is_leaf))
