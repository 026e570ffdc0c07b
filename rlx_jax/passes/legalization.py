"""Refusing programs that a backend cannot run."""

from collections.abc import Callable
from typing import Any

from rlx_jax.ir.equations import kind_of
from rlx_jax.ir.kinds import KindNames, as_kinds
from rlx_jax.ir.walk import walk
from rlx_jax.passes.tracing import trace
from rlx_jax.policy.errors import LegalizeError


def legalize(
    f: Callable[..., Any], /, *args: Any, supported: KindNames = (), backend: str = "unnamed"
) -> None:
    """Checks that `f(*args)` holds only kinds that a backend claims. Nothing is run.

    Args:
        f: The function, or an NNX module.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        supported: The kinds that the backend claims. An empty claim accepts everything. Leaves
            need no claim.
        backend: The backend's name, for the message.

    Raises:
        LegalizeError: Listing every offender, in nested bodies too, with the user's source line.
    """
    claim = as_kinds(supported)
    visits = walk(trace(f, args, {})[0])
    offenders = [
        (visit.node, kind)
        for visit in visits
        if claim and (kind := kind_of(visit.eqn)) and not kind.is_leaf and kind not in claim
    ]
    if offenders:
        lines = [
            f"Backend {backend!r} cannot run {len(offenders)} operation(s):",
            *(f"  {kind}: {node}" for node, kind in offenders),
            "Add these kinds to `supported`, or write the function without them.",
        ]
        raise LegalizeError("\n".join(lines), offenders)
