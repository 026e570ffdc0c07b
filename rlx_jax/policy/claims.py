"""Decides which kernels use their common body, given the kinds that a backend claims to run."""

from rlx_jax.ir.compat import AnyJaxpr
from rlx_jax.ir.equations import KernelPrimitive
from rlx_jax.ir.kinds import KindNames, OpKind, as_kind, as_kinds
from rlx_jax.ir.walk import walk
from rlx_jax.policy.config import DispatchConfig, policy_for

_with_common_body: set[OpKind] = set()


def register_logical_kernel(kind: OpKind) -> None:
    """Records that `kind` has a common body."""
    _with_common_body.add(kind)


def registered_logical_kernels() -> tuple[OpKind, ...]:
    """Returns the kinds that the library implements as kernels, each with a common body.

    A common body is the portable `jax.numpy` code that runs wherever no native kernel does.

    Returns:
        The kinds, in the table's order.
    """
    return tuple(kind for kind in OpKind if kind in _with_common_body)


def should_lower_to_common(
    kind: OpKind | str, supported: KindNames, config: DispatchConfig
) -> bool:
    """Returns whether a kind uses its portable body on a backend with the given claim.

    Args:
        kind: An `OpKind`, or its name.
        supported: The kinds that the backend claims to run. Under `prefer_native`, an empty claim
            accepts every kind.
        config: The dispatch policy.

    Returns:
        True if the policy for the kind is `force_common`, or is `prefer_native` and the claim
            leaves the kind out. It is always False for a kind that has no common body.

    Raises:
        ValueError: If a name is not that of a kind.
    """
    kind, claim = as_kind(kind), as_kinds(supported)
    return kind in _with_common_body and prefers_common(kind, claim, config)


def prefers_common(kind: OpKind, claim: frozenset[OpKind], config: DispatchConfig) -> bool:
    """Answers `should_lower_to_common` for a call that is known to have a common body."""
    policy = policy_for(config, kind)
    if policy == "prefer_native":
        return bool(claim) and kind not in claim
    return policy == "force_common"


def logical_kinds_in_graph(
    jaxpr: AnyJaxpr, supported: KindNames, config: DispatchConfig
) -> list[OpKind]:
    """Returns the kinds of the kernel calls in a jaxpr that would use their portable body.

    Args:
        jaxpr: The program, as `jax.make_jaxpr` gives it. Nested bodies are searched too.
        supported: The kinds that the backend claims to run.
        config: The dispatch policy.

    Returns:
        Each kind for which `should_lower_to_common` is true, once, in order of first use.
    """
    claim = as_kinds(supported)
    primitives = (visit.eqn.primitive for visit in walk(jaxpr, enter_opaque=True))
    kinds = dict.fromkeys(p.kind for p in primitives if isinstance(p, KernelPrimitive))
    return [kind for kind in kinds if should_lower_to_common(kind, claim, config)]
