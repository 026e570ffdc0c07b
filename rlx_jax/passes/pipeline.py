"""The passes of `fuse`, in order. Each takes a jaxpr, and returns one with the same results."""

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.passes.cleanup import drop_dead_code, merge_duplicates
from rlx_jax.passes.costs import saving_memory
from rlx_jax.passes.folding import fold_constants
from rlx_jax.passes.fusions import (
    attention_masks,
    causal_convs,
    epilogues,
    gates,
    logsumexps,
    matmuls,
    projection,
    prologues,
    regions,
    residuals,
    weights,
)
from rlx_jax.passes.matcher.driver import apply_patterns
from rlx_jax.passes.matcher.graph import workspace
from rlx_jax.passes.matcher.table import Pattern
from rlx_jax.passes.nesting import Pass, in_bodies
from rlx_jax.passes.notes import note_derivatives, note_symbolic_shapes
from rlx_jax.passes.ordering import postpone_bookkeeping
from rlx_jax.passes.patterns import (
    attention,
    gating,
    losses,
    norms,
    packed,
    ragged,
    resize,
    rotary,
    scans,
)

Sweep = tuple[Pattern, ...]
"""Patterns that share one walk over the graph. A node goes to the first match that holds it."""

RAISING: tuple[Sweep, ...] = (
    # Any other pattern that took such a matmul would keep its weights dense.
    (packed.match, ragged.match),
    # Other patterns would take a resize for a mere view.
    (resize.match,),
    # SwiGLU would take a scan's `dt * silu(x)` for its own.
    (scans.match, causal_convs.match_products),
    (
        norms.match,
        norms.match_dot_product,
        rotary.match,
        attention.match,
        losses.match,
        gating.match,
    ),
    (logsumexps.match,),
    # Norms take their weights, modulation and casts, losses their matmul, and attention
    # the structure of its mask.
    (weights.match, projection.match, attention_masks.match),
    (residuals.match,),
)
"""These find fixed formulas. They run on each body, innermost first."""

ABSORBING: tuple[Sweep, ...] = (
    (causal_convs.match_convolution, matmuls.match),
    # A chain between two kernels goes to the first, which then writes only the chain's result.
    (epilogues.match,),
    (prologues.match,),
    (gates.match,),
    (regions.match_elementwise, regions.match_transforms, packed.report_dense),
)
"""These take in whatever is left. They wait until every body is raised, because a matmul or a chain
inside a kernel would be hidden from a formula that spans a call."""


def _raise(jaxpr: AnyJaxpr) -> AnyJaxpr:
    jaxpr = packed.index_before_unpacking(drop_dead_code(in_bodies(jaxpr, _raise)))
    for sweep in RAISING:
        reorder = (
            logsumexps.put_before_losses if logsumexps.match in sweep else postpone_bookkeeping
        )
        jaxpr = apply_patterns(reorder(jaxpr), sweep)
    return note_derivatives(fold_constants(merge_duplicates(jaxpr)))


def _absorb(jaxpr: AnyJaxpr) -> AnyJaxpr:
    jaxpr = in_bodies(jaxpr, _absorb)
    for sweep in ABSORBING:
        jaxpr = apply_patterns(jaxpr, sweep)
    return jaxpr


def fuse_program(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns the jaxpr that `fuse` runs in the place of `jaxpr`."""
    with workspace():
        jaxpr = _absorb(_raise(matmuls.dissolve_matmuls(jaxpr)))
        # Arrays are folded last, because a folded mask could no longer be seen to be causal.
        return note_symbolic_shapes(fold_constants(jaxpr, tables=True))


def _fuse_to_save_memory(jaxpr: AnyJaxpr) -> AnyJaxpr:
    with saving_memory():
        return fuse_program(jaxpr)


def fusion_pass(save_memory: bool) -> Pass:
    """Returns the pass of `fuse`. With `save_memory`, it takes every trade of time for memory."""
    return _fuse_to_save_memory if save_memory else fuse_program
