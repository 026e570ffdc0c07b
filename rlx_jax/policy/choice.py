"""Chooses a lowering for one kernel call, and records the reason."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, Protocol

from rlx_jax.policy.backends import BACKENDS, Backend
from rlx_jax.policy.config import Policy, Scope
from rlx_jax.policy.configs import DEFAULT_CONFIG, Config
from rlx_jax.policy.targets import Target

COMMON = "common"


@dataclasses.dataclass(frozen=True)
class Choice:
    """The backend that runs a call, the device it is sized for, and why."""

    backend: str
    reason: str
    target: Target
    interpreted: bool = False
    config: Config = DEFAULT_CONFIG

    @property
    def path(self) -> Literal["native", "common"]:
        return "common" if self.backend == COMMON else "native"


@dataclasses.dataclass(frozen=True)
class Unsupported:
    """The answer for a call that no lowering can run."""

    reason: str
    fix: str | None = None
    """What the user should do, or None if the cause is `force_native`."""


class Request(Protocol):
    """A kernel call that answers questions about its natives, without tracing any of them."""

    @property
    def backends(self) -> Sequence[str]:
        """The backends for which the kernel has a lowering, in order of preference."""
        ...

    def unsupported_reason(self, backend: Backend, target: Target) -> str | None:
        """Returns why that lowering cannot run the call, if it cannot."""
        ...

    def slower_reason(self, backend: Backend, target: Target) -> str | None:
        """Returns why that lowering would be no faster than XLA, if that is known."""
        ...


def choose(request: Request, policy: Policy, target: Target, scope: Scope) -> Choice | Unsupported:
    """Returns the first native that can and should take the call, or else the common body."""
    if policy == "force_common":
        return Choice(COMMON, "force_common is set", target)

    interpret = scope.interpret
    interpreted = interpret is not None and target.platform == "cpu"
    place = f"in the {interpret} interpreter" if interpreted else f"on {target.device_kind}"
    reasons = []
    for backend in map(BACKENDS.__getitem__, request.backends):
        wanted = backend.name == interpret if interpreted else backend.platform == target.platform
        if not wanted:
            continue
        if scope.only not in (None, backend.name):
            reasons.append(f"{backend.name}: the call's implementation argument rules it out")
            continue
        sized_for = (interpreted and backend.interpreted_as) or target
        objection = backend.unsupported_reason(sized_for) or request.unsupported_reason(
            backend, sized_for
        )
        # Nobody interprets a kernel for speed.
        if not objection and policy == "prefer_native" and not interpreted:
            objection = request.slower_reason(backend, sized_for)
        if not objection:
            reason = f"{policy}, and {backend.name} takes this call {place}"
            reason += f" (before it, {'; '.join(reasons)})" if reasons else ""
            return Choice(backend.name, reason, sized_for, interpreted)
        reasons.append(f"{backend.name}: {objection}")

    reason = "; ".join(reasons) or f"no native kernel runs {place}"
    return Unsupported(reason) if policy == "force_native" else Choice(COMMON, reason, target)
