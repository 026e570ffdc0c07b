"""Refuses programs that a backend cannot run."""

from collections.abc import Callable

from jax.extend.core import JaxprEqn

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive, kind_of
from rlx_jax.ir.kinds import KindNames, OpKind, as_kinds
from rlx_jax.ir.walk import walk
from rlx_jax.passes.tracing import trace
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.errors import LegalizeError
from rlx_jax.policy.targets import NAMED_TARGETS

_CLAIM_THEM = "Add these kinds to `supported`, or write the function without them."


def legalize(
    f: Callable[..., object], /, *args: object, supported: KindNames = (), backend: str = "unnamed"
) -> None:
    """Checks that `f(*args)` uses only the kinds of operation that a backend claims to run.

    The function is traced, and nothing is run. `rewrite_for_backend` can often make it fit.

    Args:
        f: The function, or an NNX module.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        supported: The kinds that the backend claims. An empty claim accepts everything. Leaves
            need no claim.
        backend: The backend's name, for the message. If it is one of ours, a platform or a device,
            each custom op must also have a lowering for it.

    Raises:
        LegalizeError: If it uses any other. The error lists every offender, in nested bodies too,
            with the user's source line.
    """
    check(trace(f, args, {})[0], as_kinds(supported), backend)


def check(jaxpr: AnyJaxpr, claim: frozenset[OpKind], backend: str) -> None:
    """Does what `legalize` does, for a program that is already traced."""
    offenders, lines, fixes = [], [], []
    for visit in walk(jaxpr):
        kind = kind_of(visit.eqn)
        if kind is None or kind.is_leaf:
            continue
        is_unclaimed = bool(claim) and kind not in claim
        missing = _missing_common(visit.eqn)
        if is_unclaimed or (missing and _lacks_native(visit.eqn, backend)):
            offenders.append((visit.node, kind))
            is_kernel = isinstance(visit.eqn.primitive, KernelPrimitive)
            label = visit.eqn.params["call"].kernel.label if is_kernel else kind
            lines.append(f"  {label}: {visit.node}")
            fixes.append(missing or _CLAIM_THEM)
    if offenders:
        heading = f"Backend {backend!r} cannot run {len(offenders)} operation(s):"
        raise LegalizeError("\n".join([heading, *lines, *dict.fromkeys(fixes)]), offenders)


def _missing_common(eqn: JaxprEqn) -> str | None:
    if not isinstance(eqn.primitive, KernelPrimitive):
        return None
    return eqn.params["call"].kernel.missing_common(eqn.primitive.role)


def _lacks_native(eqn: JaxprEqn, backend: str) -> bool:
    """Returns whether a call has no native for the backend, platform or device of this name.

    A name that we do not know is given the benefit of the doubt, if the op has any native at all.
    """
    call, name = eqn.params["call"], backend.lower()
    natives, target = call.kernel.backends(call.role), NAMED_TARGETS.get(name)
    platform = target.platform if target else {"gpu": "cuda"}.get(name, name)
    meant = [each for each in BACKENDS.values() if name == each.name or platform == each.platform]
    runs = (
        each.name in natives and not (target and each.unsupported_reason(target)) for each in meant
    )
    return not natives or (bool(meant) and not any(runs))
