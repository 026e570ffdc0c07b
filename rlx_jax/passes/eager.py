"""Decides whether to fuse a function that is called outside every transform.

Tracing and the passes are paid for at each call, and take several times what running small arrays
takes. So such a call is fused only if its arrays are large enough to repay that.
"""

import collections
import math
from collections.abc import Callable, Hashable

import jax
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.shapes import is_static
from rlx_jax.ir.walk import walk
from rlx_jax.passes.nesting import Pass
from rlx_jax.passes.staging import has_tracer
from rlx_jax.policy.config import DispatchConfig, current_scope, report

_MEAN_ELEMENTS = 2**20  # A call is fused if its equations' results average more than this.
_MOST_ELEMENTS = 2**25  # So is one with any result this large, which fusion may avoid storing.

_too_small: collections.OrderedDict[Hashable, None] = collections.OrderedDict()
"""The most recent calls that were not worth fusing. Forgetting or confusing two costs only time."""


def is_eager(arguments: object) -> bool:
    """Returns whether nothing is being traced, and the policy asks for no particular kernel."""
    scope = current_scope()
    is_free = scope.config == DispatchConfig() and not scope.interpret
    with eval_context():
        outside = get_opaque_trace_state()
    return is_free and get_opaque_trace_state() == outside and not has_tracer(arguments)


def pass_for(f: Callable[..., object], arguments: object, change: Pass) -> Pass | None:
    """Returns the pass for an eager call's jaxpr, or None if it need not even be traced."""
    leaves = jax.tree.leaves(arguments)
    sizes = (leaf if isinstance(leaf, int) else getattr(leaf, "shape", None) for leaf in leaves)
    key = getattr(f, "__code__", type(f)), *map(str, sizes)
    if key in _too_small:
        return None

    def if_worth_it(jaxpr: AnyJaxpr) -> AnyJaxpr:
        avals = [var.aval for visit in walk(jaxpr) for var in visit.eqn.outvars]
        counts = [math.prod(getattr(aval, "shape", ())) for aval in avals if is_static(aval)]
        if sum(counts) > _MEAN_ELEMENTS * len(counts) or max(counts, default=0) >= _MOST_ELEMENTS:
            return change(jaxpr)
        report("an eager call on small arrays runs unfused; put it under jax.jit to fuse it")
        _too_small[key] = None
        if len(_too_small) > 1024:
            _too_small.popitem(last=False)
        return jaxpr

    return if_worth_it
