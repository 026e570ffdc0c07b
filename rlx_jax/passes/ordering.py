"""Moves the bookkeeping on a norm's statistics to the end of a program.

A batch norm updates its running averages before it normalises. The kernel that takes its place
stands where the norm ends, and can hand its statistics only to readers that come after it.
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


def _is_bookkeeping(eqn: JaxprEqn) -> bool:
    is_small = all(_long_axes(atom) in (0, 1) for atom in (*eqn.invars, *eqn.outvars))
    return is_small and not isinstance(eqn.primitive, KernelPrimitive) and is_pure(eqn)


def _long_axes(atom: Atom) -> int | None:
    """Returns how many axes are longer than 1, or None for anything but a plain array."""
    aval = aval_of(atom)
    return sum(size > 1 for size in aval.shape) if has_elements(aval) else None
