"""The passes of `fuse`, in order. Each takes a jaxpr and returns one with the same results."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr, as_jaxpr, with_equations
from rlx_jax.ir.shapes import is_static
from rlx_jax.passes.cleanup import drop_dead_code, merge_duplicates
from rlx_jax.passes.folding import fold_constants
from rlx_jax.passes.fusing import epilogues, products, projection, regions, residuals, weights
from rlx_jax.passes.marks import Mark, is_differentiated, marked, marks_of
from rlx_jax.passes.matching.driver import rewritten
from rlx_jax.passes.matching.graph import workspace
from rlx_jax.passes.nesting import Pass, in_bodies
from rlx_jax.passes.raising import attention, gating, losses, norms, resize, scans


def descend(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return in_bodies(jaxpr, fuse_body)


def _noting(jaxpr: AnyJaxpr, is_affected: Callable[[JaxprEqn], bool], reason: str) -> AnyJaxpr:
    """Says why nothing will be found in some equations."""
    inner: Any = as_jaxpr(jaxpr)
    eqns = list(filter(is_affected, inner.eqns))
    if not eqns or any(m.is_fusion or m.sort == "unfused" for e in eqns for m in marks_of(e)):
        return jaxpr
    note = marked(eqns[0], Mark("unfused", None, reason))
    return with_equations(jaxpr, (note if eqn is eqns[0] else eqn for eqn in inner.eqns))


def note_derivatives(jaxpr: AnyJaxpr) -> AnyJaxpr:
    reason = "the code is already differentiated; fuse first, as in jax.grad(rlx.fuse(f))"
    return _noting(jaxpr, is_differentiated, reason)


def note_symbolic_shapes(jaxpr: AnyJaxpr) -> AnyJaxpr:
    inner: Any = as_jaxpr(jaxpr)
    if all(is_static(var.aval) for var in (*inner.constvars, *inner.invars)):
        return jaxpr
    reason = "code with symbolic shapes is not raised"
    return _noting(jaxpr, lambda eqn: not all(is_static(a.aval) for a in eqn.invars), reason)


def raise_resizes(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """First, because other patterns would take a resize for a mere view."""
    return rewritten(jaxpr, resize.match)


def raise_scans(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Before the other kernels, because SwiGLU would take `dt * silu(x)` for its own."""
    return rewritten(jaxpr, scans.match)


def raise_kernels(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return rewritten(jaxpr, norms.match, attention.match, losses.match, gating.match)


def absorb_operands(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Norms take their weights, modulation and casts, and losses their projection."""
    return rewritten(jaxpr, weights.match, projection.match)


def fuse_residuals(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return rewritten(jaxpr, residuals.match)


def fuse_epilogues(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return rewritten(jaxpr, epilogues.match)


PIPELINE: tuple[Pass, ...] = (
    descend,
    drop_dead_code,
    raise_resizes,
    raise_scans,
    raise_kernels,
    absorb_operands,
    fuse_residuals,
    fuse_epilogues,
    regions.formed,
    merge_duplicates,
    fold_constants,
    note_derivatives,
)


def fuse_body(jaxpr: AnyJaxpr) -> AnyJaxpr:
    for run in PIPELINE:
        jaxpr = run(jaxpr)
    return jaxpr


def fuse_products(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return rewritten(in_bodies(jaxpr, fuse_products), products.match)


def fold_tables(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return fold_constants(jaxpr, tables=True)


PROGRAM: tuple[Pass, ...] = (
    products.dissolved,
    fuse_body,
    fuse_products,
    fold_tables,
    note_symbolic_shapes,
)
"""Products and tables wait for every body. A product would be hidden from a pattern that spans a
call, and a folded mask could no longer be seen to be causal."""


def fuse_program(jaxpr: AnyJaxpr) -> AnyJaxpr:
    with workspace():
        for run in PROGRAM:
            jaxpr = run(jaxpr)
        return jaxpr
