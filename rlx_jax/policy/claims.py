"""Which logical kernels go common, given the kinds that a backend claims to run."""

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
    """The kinds that have a common body, in the table's order."""
    return tuple(kind for kind in OpKind if kind in _with_common_body)


def should_lower_to_common(
    kind: OpKind | str, supported: KindNames, config: DispatchConfig
) -> bool:
    """Whether `kind` uses its common body on a backend that claims the kinds in `supported`.

    A kind with no common body never does. Under `prefer_native`, an empty claim is no claim.
    """
    kind, claim = as_kind(kind), as_kinds(supported)
    return kind in _with_common_body and prefers_common(kind, claim, config)


def prefers_common(kind: OpKind, claim: frozenset[OpKind], config: DispatchConfig) -> bool:
    """The same, for a call that is known to have a common body."""
    policy = policy_for(config, kind)
    if policy == "prefer_native":
        return bool(claim) and kind not in claim
    return policy == "force_common"


def logical_kinds_in_graph(
    jaxpr: AnyJaxpr, supported: KindNames, config: DispatchConfig
) -> list[OpKind]:
    """The kinds in `jaxpr`, nested bodies included, that would go common: once each, in order."""
    claim = as_kinds(supported)
    primitives = (visit.eqn.primitive for visit in walk(jaxpr, enter_opaque=True))
    kinds = dict.fromkeys(p.kind for p in primitives if isinstance(p, KernelPrimitive))
    return [kind for kind in kinds if should_lower_to_common(kind, claim, config)]
