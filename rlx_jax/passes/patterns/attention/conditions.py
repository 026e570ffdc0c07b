"""Finds the booleans behind a mask, however it is spelt.

Masks are cast to floats, multiplied, compared with 0, and turned into what is added to the scores.
All of `m.astype(float32) > 0`, `(1 - m) * -1e9` and `where(m, 0, -inf)` take one of two values, by
the boolean `m`. Here they are read as a `Switch` on `m`, and `m` as a conjunction of `Condition`s.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.passes.matcher.terms import Term

_DEEPEST = 12
_STEPS = {
    "convert_element_type": lambda a: a,
    "neg": np.negative,
    "not": np.logical_not,
    "log": np.log,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": lambda which, *cases: np.choose(which.astype(np.intp), cases),
}


class Condition(NamedTuple):
    """A test that a score must pass in order to count."""

    term: Term
    keeps: bool
    """The outcome under which it counts."""
    is_signed: bool = False
    """Whether the test is `term > 0`, and not `term != 0`."""

    @property
    def test(self) -> "Test":
        return self.keeps, self.is_signed


Test = tuple[bool, bool]
"""The static part of a `Condition`."""


def conjunction(arrays: Iterable[Array], tests: Iterable[Test]) -> Array | None:
    """Returns the boolean mask that some conditions make together, or None if there are none."""
    parts = []
    for array, (keeps, is_signed) in zip(arrays, tests, strict=True):
        outcome = array > 0 if is_signed else array.astype(bool)
        parts.append(outcome if keeps else ~outcome)
    return functools.reduce(operator.and_, parts) if parts else None


class Switch(NamedTuple):
    """A term that is `on` where `term` is 1 or true, and `off` where it is 0 or false."""

    term: Term
    off: float
    on: float


def as_switch(t: Term, depth: int = _DEEPEST) -> Switch | None:
    """Returns the furthest boolean, or array of zeros and ones, that alone decides a term."""
    if depth and (found := _through_step(t, depth - 1)):
        return found
    is_junction = depth and t.op in ("mul", "min", "max")
    if t.dtype == bool or (is_junction and all(_is_binary(arg, depth - 1) for arg in t.args)):
        return Switch(t, 0.0, 1.0)
    table = t.value.known and t.value.known.table
    if table and ((table.values == 0) | (table.values == 1)).all():
        return Switch(t, 0.0, 1.0)
    return None


def _through_step(t: Term, depth: int) -> Switch | None:
    """Reads a term whose last step has one operand that is not a constant."""
    variables = [arg for arg in t.args_if(*_STEPS) if arg.number is None]
    # Integers divide and invert by other rules than those above.
    is_integer = jnp.issubdtype(t.dtype, jnp.integer)
    if len(variables) != 1 or (is_integer and t.op in ("div", "not")):
        return None
    if (inner := as_switch(variables[0], depth)) is None:
        return None
    both = np.array([inner.off, inner.on])
    operands = (both if arg.number is None else np.float64(arg.number) for arg in t.args)
    with np.errstate(all="ignore"):
        off, on = _STEPS[t.op or ""](*operands).astype(t.inner.dtype).astype(t.dtype)
    return Switch(inner.term, float(off), float(on))


def _is_binary(t: Term, depth: int = _DEEPEST) -> bool:
    """Returns whether a term is known to hold only zeros and ones."""
    return bool((found := as_switch(t, depth)) and {found.off, found.on} <= {0.0, 1.0})


def conditions(t: Term, keeps: bool) -> Iterator[Condition]:
    """Yields the parts of a conjunction, so that `causal & padding` can still give a band."""
    pending, seen = [Condition(t, keeps)], set()
    while pending:
        condition = pending.pop()
        if condition not in seen:
            seen.add(condition)
            if (parts := _parts(condition)) is None:
                yield condition
            else:
                pending += reversed(parts)


def _parts(condition: Condition) -> list[Condition] | None:
    """Returns simpler conditions that together say the same, or None if there are none."""
    t, keeps, is_signed = condition

    def passes(number: float) -> bool:
        return (number > 0 if is_signed else number != 0) == keeps

    if t.number is not None:
        return [] if passes(t.number) else None
    if found := as_switch(t):
        if passes(found.off) == passes(found.on):
            return [] if passes(found.on) else None
        if (simpler := Condition(found.term, passes(found.on))) != condition:
            return [simpler]
        # By De Morgan's law, an `or` that hides scores is a conjunction too.
        junctions = ("and", "mul", "min") if keeps else ("or", "max")
        if t.op in junctions:
            return [Condition(arg, keeps) for arg in t.args]
        # This looks for a product of a tokenizer's mask, whose values are unknown, and a triangle.
        if t.op in ("gt", "ne", "eq") and t.args[1].number == 0 and t.args[0].op == "mul":
            return _parts(Condition(t.args[0], keeps != (t.op == "eq"), t.op == "gt"))
        return None
    # A float might be NaN, which times 0 would still differ from 0.
    is_exact = is_signed or jnp.issubdtype(t.dtype, jnp.integer)
    for data, binary in t.either_way("mul") if keeps and is_exact else ():
        if _is_binary(binary):
            return [Condition(data, True, is_signed), Condition(binary, True)]
    return None
