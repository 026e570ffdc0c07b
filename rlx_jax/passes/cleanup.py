"""Merging duplicates and dropping dead code."""

from typing import Any

import numpy as np
from jax.extend.core import DropVar, JaxprEqn, Literal

from rlx_jax.ir.compat import AnyJaxpr, open_jaxpr, with_equations
from rlx_jax.ir.equations import KernelPrimitive, caps_of, kind_of
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.ir.walk import sub_jaxprs
from rlx_jax.passes.matcher.graph import is_plain_call


def is_pure(eqn: JaxprEqn) -> bool:
    """Whether the table vouches that an equation, bodies and all, is a function of its operands."""
    is_unknown = kind_of(eqn) == OpKind.CUSTOM and not isinstance(eqn.primitive, KernelPrimitive)
    if eqn.effects or is_unknown or OpCaps.NONDETERMINISTIC in caps_of(eqn):
        return False
    return all(is_pure(inner) for body in sub_jaxprs(eqn) for inner in body.eqns)


def _has_users_backward(eqn: JaxprEqn) -> bool:
    """Two of those, each with its own cotangent, may differ from one with their sum."""
    if isinstance(eqn.primitive, KernelPrimitive):
        call = eqn.params["call"]
        return call.kernel.has_users_backward(call.attrs)
    inner = (inner for body in sub_jaxprs(eqn) for inner in body.eqns)
    return eqn.primitive.name == "custom_vjp_call" or any(map(_has_users_backward, inner))


def _may_merge(eqn: JaxprEqn) -> bool:
    is_computation = kind_of(eqn) is not None or is_plain_call(eqn)
    return is_computation and is_pure(eqn) and not _has_users_backward(eqn)


def drop_dead_code(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Without the pure equations whose results nothing reads."""
    inner = open_jaxpr(jaxpr)
    read = {atom for atom in inner.outvars if not isinstance(atom, Literal)}
    kept = []
    for eqn in reversed(inner.eqns):
        if not read.isdisjoint(eqn.outvars) or not is_pure(eqn):
            kept.append(eqn)
            read.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
    return jaxpr if len(kept) == len(inner.eqns) else with_equations(jaxpr, reversed(kept))


def merge_duplicates(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """With each pure equation once. Annotations and `remat` mean something where they stand."""
    inner = open_jaxpr(jaxpr)
    first: dict[Any, JaxprEqn] = {}
    names: dict[Any, Any] = {}

    def renamed(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else names.get(atom, atom)

    kept = []
    for eqn in inner.eqns:
        inputs = list(map(renamed, eqn.invars))
        if any(a is not b for a, b in zip(inputs, eqn.invars, strict=True)):
            eqn = eqn.replace(invars=inputs)
        key = _key(eqn)
        twin = eqn if key is None else first.setdefault(key, eqn)
        is_mergeable = twin is not eqn and _may_merge(eqn)
        if is_mergeable and not any(isinstance(var, DropVar) for var in twin.outvars):
            names.update(zip(eqn.outvars, twin.outvars, strict=True))
        else:
            kept.append(eqn)
    return with_equations(jaxpr, kept, map(renamed, inner.outvars)) if names else jaxpr


def _key(eqn: JaxprEqn) -> Any:
    """What two equations must share to be duplicates, or None if a parameter is unhashable."""
    operands = (
        (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom
        for atom in eqn.invars
    )
    try:
        return eqn.primitive, eqn.ctx, frozenset(eqn.params.items()), *operands
    except TypeError:
        return None
