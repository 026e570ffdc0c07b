"""The passes of `fuse`, in order. Each takes a jaxpr and returns one with the same results."""

from typing import Any

from rlx_jax.ir.compat import AnyJaxpr, as_jaxpr, with_equations
from rlx_jax.passes.cleanup import drop_dead_code, merge_duplicates
from rlx_jax.passes.folding import fold_constants
from rlx_jax.passes.fusing import epilogues, products, projection, regions, residuals, weights
from rlx_jax.passes.marks import Mark, is_differentiated, marked, marks_of
from rlx_jax.passes.matching.driver import rewritten
from rlx_jax.passes.matching.graph import workspace
from rlx_jax.passes.nesting import Pass, in_bodies
from rlx_jax.passes.raising import attention, gating, losses, norms, resize


def descend(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return in_bodies(jaxpr, fuse_body)


def note_derivatives(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Says why nothing will be found in code that was differentiated before it was fused."""
    inner: Any = as_jaxpr(jaxpr)
    late = [eqn for eqn in inner.eqns if is_differentiated(eqn)]
    if not late or any(
        mark.is_fusion or mark.sort == "unfused" for e in late for mark in marks_of(e)
    ):
        return jaxpr
    reason = "the code is already differentiated; fuse first, as in jax.grad(rlx.fuse(f))"
    note = marked(late[0], Mark("unfused", None, reason))
    return with_equations(jaxpr, (note if eqn is late[0] else eqn for eqn in inner.eqns))


def raise_resizes(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """First, because other patterns would take a resize for a mere view."""
    return rewritten(jaxpr, resize.match)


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


PROGRAM: tuple[Pass, ...] = (products.dissolved, fuse_body, fuse_products, fold_tables)
"""The last two wait for every body. A product would be hidden from a pattern that spans a call, and
a folded mask could no longer be seen to be causal."""


def fuse_program(jaxpr: AnyJaxpr) -> AnyJaxpr:
    with workspace():
        for run in PROGRAM:
            jaxpr = run(jaxpr)
        return jaxpr
