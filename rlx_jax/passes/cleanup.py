"""Merges duplicate equations, and drops dead code."""

from collections.abc import Hashable

import numpy as np
from jax.extend.core import DropVar, JaxprEqn, Literal, Var

from rlx_jax.ir.compat import AnyJaxpr, open_jaxpr, with_equations
from rlx_jax.ir.equations import KernelPrimitive, caps_of, kind_of
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.ir.shapes import Atom
from rlx_jax.ir.walk import sub_jaxprs
from rlx_jax.passes.matcher.graph import is_plain_call


def is_pure(eqn: JaxprEqn) -> bool:
    """Returns whether the table vouches that an equation depends only on its operands."""
    # `vmap` leaves a `psum` over its own axis as one over positional axes, which is a plain sum.
    if eqn.primitive.name == "psum" and all(type(axis) is int for axis in eqn.params["axes"]):
        return True
    # Nothing is known of a primitive that is neither in the table nor a registered custom op.
    is_unknown = kind_of(eqn) == OpKind.CUSTOM and not isinstance(eqn.primitive, KernelPrimitive)
    if eqn.effects or is_unknown or OpCaps.NONDETERMINISTIC in caps_of(eqn):
        return False
    return all(is_pure(inner) for body in sub_jaxprs(eqn) for inner in body.eqns)


def _has_users_backward(eqn: JaxprEqn) -> bool:
    """Returns whether a user wrote the backward of an equation, or of one in its bodies.

    Such a backward need not be linear, so two calls with a cotangent each may differ from one call
    with their sum.
    """
    if isinstance(eqn.primitive, KernelPrimitive):
        call = eqn.params["call"]
        return call.kernel.has_users_backward(call.attrs)
    inner = (inner for body in sub_jaxprs(eqn) for inner in body.eqns)
    return eqn.primitive.name == "custom_vjp_call" or any(map(_has_users_backward, inner))


def _may_merge(eqn: JaxprEqn) -> bool:
    """Returns whether a duplicate may go. Annotations and `remat` matter where they stand."""
    is_computation = kind_of(eqn) is not None or is_plain_call(eqn)
    return is_computation and is_pure(eqn) and not _has_users_backward(eqn)


def drop_dead_code(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns the jaxpr without the pure equations whose results nothing reads."""
    inner = open_jaxpr(jaxpr)
    read = {atom for atom in inner.outvars if not isinstance(atom, Literal)}
    kept = []
    for eqn in reversed(inner.eqns):
        if not read.isdisjoint(eqn.outvars) or not is_pure(eqn):
            kept.append(eqn)
            read.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
    return jaxpr if len(kept) == len(inner.eqns) else with_equations(jaxpr, reversed(kept))


def merge_duplicates(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns the jaxpr with each pure computation done once."""
    inner = open_jaxpr(jaxpr)
    first: dict[Hashable, JaxprEqn] = {}
    names: dict[Var, Var] = {}

    def rename(atom: Atom) -> Atom:
        return atom if isinstance(atom, Literal) else names.get(atom, atom)

    kept = []
    for eqn in inner.eqns:
        inputs = list(map(rename, eqn.invars))
        if any(a is not b for a, b in zip(inputs, eqn.invars, strict=True)):
            eqn = eqn.replace(invars=inputs)
        key = _key(eqn)
        twin = eqn if key is None else first.setdefault(key, eqn)
        is_mergeable = twin is not eqn and _may_merge(eqn)
        # A dropped result has no variable that the duplicate's readers could use.
        if is_mergeable and not any(isinstance(var, DropVar) for var in twin.outvars):
            names.update(zip(eqn.outvars, twin.outvars, strict=True))
        else:
            kept.append(eqn)
    return with_equations(jaxpr, kept, map(rename, inner.outvars)) if names else jaxpr


def _key(eqn: JaxprEqn) -> Hashable | None:
    """Returns what two duplicates must share, or None if a parameter is unhashable."""
    # Literals are compared by their bytes, which tells 0.0 from -0.0 and lets NaN equal NaN.
    operands = (
        (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom
        for atom in eqn.invars
    )
    try:
        return eqn.primitive, eqn.ctx, frozenset(eqn.params.items()), *operands
    except TypeError:
        return None
