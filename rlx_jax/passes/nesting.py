"""Applies a pass to the bodies inside a program."""

import weakref
from collections.abc import Callable, Hashable

import jax
from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr, open_jaxpr, with_equations
from rlx_jax.ir.equations import kind_of
from rlx_jax.ir.walk import with_bodies
from rlx_jax.passes.costs import is_saving_memory
from rlx_jax.policy.config import current_scope
from rlx_jax.policy.targets import expected_target

Pass = Callable[[AnyJaxpr], AnyJaxpr]
"""Takes a jaxpr and returns a new one, or the same object if it changes nothing."""

# JAX reuses a jitted function's body, and compiles a body once, so each is rewritten once.
_results: weakref.WeakKeyDictionary[AnyJaxpr, dict[Hashable, AnyJaxpr | None]] = (
    weakref.WeakKeyDictionary()
)


def in_bodies(jaxpr: AnyJaxpr, change: Pass) -> AnyJaxpr:
    """Applies `change`, which is hashable, to the body of each call and each NESTED_BODY.

    A custom derivative's rule is not a body, and stays as its author wrote it.
    """

    def once(body: AnyJaxpr) -> AnyJaxpr:
        results = _results.setdefault(body, {})
        key = change, current_scope(), expected_target(), is_saving_memory()
        if key not in results:
            result = change(body)
            results[key] = None if result is body else result  # An entry must not hold its key.
        return body if (result := results[key]) is None else result

    def visit(eqn: JaxprEqn) -> JaxprEqn:
        kind = kind_of(eqn)
        if eqn.primitive.name == "shard_map":
            return _as_if_inside(eqn, lambda: with_bodies(eqn, once))
        return with_bodies(eqn, once) if kind is None or kind.has_nested_body else eqn

    inner = open_jaxpr(jaxpr)
    eqns = list(map(visit, inner.eqns))
    is_same = all(new is old for new, old in zip(eqns, inner.eqns, strict=True))
    return jaxpr if is_same else with_equations(jaxpr, eqns)


def _as_if_inside(eqn: JaxprEqn, work: Callable[[], JaxprEqn]) -> JaxprEqn:
    """Does `work` with a `shard_map`'s axes bound, as they must be to trace code for its body."""
    results, params = [], eqn.params
    entered = jax.shard_map(
        lambda: results.append(work()),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    with eqn.ctx.manager:
        jax.make_jaxpr(entered)()
    return results[0]
