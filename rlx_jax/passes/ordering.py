"""Reorders a program, so that a kernel with several results can come before all their readers.

A kernel stands where the code that it replaces ends. But a batch norm updates its running averages
before it normalises, and a loss may be read before its z-loss is formed.
"""

from jax.extend.core import JaxprEqn, Var

from rlx_jax.ir.compat import AnyJaxpr, open_jaxpr, with_equations
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.shapes import Atom, aval_of, has_elements
from rlx_jax.passes.cleanup import is_pure


def postpone_bookkeeping(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns the jaxpr with the arithmetic on statistics that only its results need put last."""
    eqns = open_jaxpr(jaxpr).eqns
    # An equation can wait if it is pure arithmetic on vectors, and all its readers can wait too.
    needed: set[Var] = set()
    can_wait = []
    for eqn in reversed(eqns):
        can_wait.append(needed.isdisjoint(eqn.outvars) and _is_bookkeeping(eqn))
        if not can_wait[-1]:
            needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
    # Of those, only the readers of a vector that other work makes are moved, and their own readers.
    sources: set[Var] = set()
    first, last = [], []
    for eqn, may_wait in zip(eqns, reversed(can_wait), strict=True):
        if may_wait and any(isinstance(atom, Var) and atom in sources for atom in eqn.invars):
            last.append(eqn)
            sources.update(eqn.outvars)
        else:
            first.append(eqn)
            sources.update(var for var in eqn.outvars if not may_wait and _long_axes(var) == 1)
    is_same = all(new is old for new, old in zip(first, eqns, strict=False))
    return jaxpr if is_same else with_equations(jaxpr, first + last)


def bring_forward(jaxpr: AnyJaxpr, first: JaxprEqn, second: JaxprEqn) -> AnyJaxpr:
    """Returns the jaxpr with `first` after the operands of `second`, and before `second` itself.

    Neither's readers come between them. The jaxpr stays as it is if one of the two needs the other,
    or if an effect would have to move.
    """
    eqns = open_jaxpr(jaxpr).eqns
    places = [index for index, eqn in enumerate(eqns) if eqn is first or eqn is second]
    start, stop = places[0], places[-1] + 1
    needed = {atom for eqn in (first, second) for atom in eqn.invars if isinstance(atom, Var)}
    early, late = [], []
    for eqn in reversed(eqns[start:stop]):
        is_needed, is_one = not needed.isdisjoint(eqn.outvars), eqn is first or eqn is second
        if (is_needed and is_one) or ((is_needed or is_one) and not is_pure(eqn)):
            return jaxpr
        if is_needed:
            needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
        if not is_one:
            (early if is_needed else late).append(eqn)
    moved = [*early[::-1], first, second, *late[::-1]]
    return with_equations(jaxpr, [*eqns[:start], *moved, *eqns[stop:]])


def _is_bookkeeping(eqn: JaxprEqn) -> bool:
    is_small = all(_long_axes(atom) in (0, 1) for atom in (*eqn.invars, *eqn.outvars))
    return is_small and not isinstance(eqn.primitive, KernelPrimitive) and is_pure(eqn)


def _long_axes(atom: Atom) -> int | None:
    """Returns how many axes are longer than 1, or None for anything but a plain array."""
    aval = aval_of(atom)
    return sum(size > 1 for size in aval.shape) if has_elements(aval) else None
