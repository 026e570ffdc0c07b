"""The dispatch policy, and the scope in which it holds."""

import contextlib
import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Literal, Self, get_args

import jax

from rlx_jax.ir.kinds import KindNames, OpKind, as_kinds
from rlx_jax.policy.options import flag

Policy = Literal["prefer_native", "force_common", "force_native"]
Interpreter = Literal["triton", "mosaic_gpu", "mosaic_tpu"]

_VARIABLES = ("KERNEL_DISPATCH", "RLX_KERNEL_DISPATCH")
_SPELLINGS: dict[str, Policy] = {
    **dict.fromkeys(("common", "force_common", "ForceCommon"), "force_common"),
    **dict.fromkeys(("native", "force_native", "ForceNative"), "force_native"),
    **dict.fromkeys(("prefer_native", "PreferNative"), "prefer_native"),
}


@dataclasses.dataclass(frozen=True, init=False)
class DispatchConfig:
    """A dispatch policy, and the kinds that are exceptions to it.

    A kind in `force_native` is native; else a kind in `force_common` is common; else the policy
    decides. Pass a config to `dispatch` to put it in force.

    Args:
        policy: `"prefer_native"` takes a native kernel where one can run and is not known to be
            slower. `"force_common"` always takes the portable body. `"force_native"` takes a native
            kernel or raises `LegalizeError`.
        force_common: The kinds that use the portable body, as `OpKind`s or by name.
        force_native: The kinds that must use a native kernel, as `OpKind`s or by name.

    Raises:
        ValueError: If the policy or a kind is unknown.
    """

    policy: Policy
    force_common: frozenset[OpKind]
    force_native: frozenset[OpKind]

    def __init__(
        self,
        policy: Policy = "prefer_native",
        force_common: KindNames = (),
        force_native: KindNames = (),
    ) -> None:
        if policy not in get_args(Policy):
            raise ValueError(f"The policy must be one of {get_args(Policy)}, but got {policy!r}.")
        object.__setattr__(self, "policy", policy)
        object.__setattr__(self, "force_common", as_kinds(force_common))
        object.__setattr__(self, "force_native", as_kinds(force_native))

    @classmethod
    def from_env(cls) -> Self:
        """Returns the policy that `KERNEL_DISPATCH`, or else `RLX_KERNEL_DISPATCH`, names now."""
        for variable in _VARIABLES:
            if value := os.environ.get(variable):
                if value not in _SPELLINGS:
                    warnings.warn(
                        f"{variable}={value!r} names no policy, so prefer_native applies. "
                        f"Use one of: {', '.join(_SPELLINGS)}.",
                        stacklevel=2,
                    )
                return cls(_SPELLINGS.get(value, "prefer_native"))
        return cls()


def policy_for(config: DispatchConfig, *kinds: OpKind) -> Policy:
    """Returns the override of the first of `kinds` that has one, or else the general policy."""
    for kind in kinds:
        if kind in config.force_native:
            return "force_native"
        if kind in config.force_common:
            return "force_common"
    return config.policy


@dataclasses.dataclass(frozen=True)
class Scope:
    """The settings of a `dispatch` block, which each kernel call records when it is made."""

    config: DispatchConfig
    interpret: Interpreter | None = None
    only: str | None = None
    """The one native backend that may be chosen."""
    implicit: bool = False
    """Whether a pass made the call out of plain code. The general `force_native` does not refuse
    such a call, since the code would have run."""
    exportable: bool = False
    """Whether kernels are chosen as under `jax.export`."""


# A user context is thread-local and part of jit's cache key, so jitted functions follow it.
_scope = jax.make_user_context(Scope(DispatchConfig.from_env()))


def report(line: str) -> None:
    """Prints a decision, if the environment asks for them."""
    if os.environ.get("RLX_DISPATCH_REPORT", "0") not in ("", "0"):
        print(f"rlx: {line}", file=sys.stderr)


def current_scope() -> Scope:
    """Returns the innermost `dispatch` block of this thread, or the environment's default."""
    return _scope.value


def in_scope(scope: Scope) -> contextlib.AbstractContextManager[object]:
    """Returns a context manager that makes `scope` the current one."""
    return _scope(scope)


@contextlib.contextmanager
def dispatch(
    policy: Policy | DispatchConfig | None = None,
    force_common: KindNames = (),
    force_native: KindNames = (),
    interpret: Interpreter | None = None,
    *,
    exportable: bool = False,
) -> Iterator[DispatchConfig]:
    """Sets how this thread chooses kernels inside a `with` block, even in jitted functions.

    Args:
        policy: `"prefer_native"`, `"force_common"`, `"force_native"` or a `DispatchConfig`.
            None keeps the enclosing policy. Nothing else is inherited from an enclosing block.
        force_common: Kinds that use the portable body, whatever the policy.
        force_native: Kinds that use a native kernel or raise `LegalizeError`.
        interpret: A backend whose kernels a CPU runs in the Pallas interpreter, for testing.
        exportable: Whether to choose as under `jax.export`, which takes no code that exists only
            in this process. `explain` then says what an export gets.

    Yields:
        The `DispatchConfig` that is in force inside the block.

    Raises:
        ValueError: If the policy, a kind or the interpreter is unknown.
    """
    exportable = flag("dispatch", "exportable", exportable)
    if interpret is not None and interpret not in get_args(Interpreter):
        raise ValueError(
            f"interpret must be None or one of {get_args(Interpreter)}, but got {interpret!r}."
        )
    if policy is None:
        policy = current_scope().config.policy
    base = policy if isinstance(policy, DispatchConfig) else DispatchConfig(policy)
    config = DispatchConfig(
        base.policy,
        base.force_common | as_kinds(force_common),
        base.force_native | as_kinds(force_native),
    )
    with _scope(Scope(config, interpret, exportable=exportable)):
        yield config


@contextlib.contextmanager
def only_backend(name: str, required_for: OpKind | None = None) -> Iterator[None]:
    """Rules out every native but `name`. The kind `required_for` gets no fallback either."""
    scope = current_scope()
    config = scope.config
    if required_for and policy_for(config, required_for) == "prefer_native":
        forced = config.force_native | {required_for}
        config = DispatchConfig(config.policy, config.force_common, forced)
    with _scope(dataclasses.replace(scope, config=config, only=name)):
        yield
