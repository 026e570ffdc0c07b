"""Passes that change nothing, and leave `explain` the reason why nothing could be fused."""

from collections.abc import Callable

from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr, open_jaxpr, with_equations
from rlx_jax.ir.shapes import is_static
from rlx_jax.passes.marks import Mark, add_mark, is_differentiated, marks_of


def note_derivatives(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Marks a program that is already differentiated, in which no pattern can match."""
    reason = "the code is already differentiated; fuse first, as in jax.grad(rlx.fuse(f))"
    return _note_once(jaxpr, is_differentiated, reason)


def note_symbolic_shapes(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Marks a program with symbolic shapes, for which layouts cannot be worked out."""
    inner = open_jaxpr(jaxpr)
    if all(is_static(var.aval) for var in (*inner.constvars, *inner.invars)):
        return jaxpr
    reason = "code with symbolic shapes is not raised"
    return _note_once(jaxpr, lambda eqn: not all(is_static(a.aval) for a in eqn.invars), reason)


def _note_once(jaxpr: AnyJaxpr, is_affected: Callable[[JaxprEqn], bool], reason: str) -> AnyJaxpr:
    """Marks the first affected equation, unless an earlier `fuse` has dealt with any of them."""
    inner = open_jaxpr(jaxpr)
    eqns = list(filter(is_affected, inner.eqns))
    if not eqns or any(m.is_fusion or m.sort == "unfused" for e in eqns for m in marks_of(e)):
        return jaxpr
    note = add_mark(eqns[0], Mark("unfused", None, reason))
    return with_equations(jaxpr, (note if eqn is eqns[0] else eqn for eqn in inner.eqns))
