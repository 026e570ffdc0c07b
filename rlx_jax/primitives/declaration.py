"""What a logical kernel declares about itself."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from rlx_jax.ir.kinds import OpKind


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """A logical kernel. `rlx_jax.lowering.contract` says how its functions are called."""

    kind: OpKind
    signature: str | Callable[..., str]
    """A dimension signature, or a function from the call's attributes to one."""
    forward: Callable[..., Any]
    """The common body, which is the kernel's meaning."""
    backward: Callable[..., Any] | None = None
    """A common backward that uses the residuals. Without one, JAX differentiates the body."""
    natives: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each backend, a module of `rlx_jax.lowering.<backend>`. It is imported on first use.

    `"module:NAME"` stands for an object in the module.
    """
    differentiable: Callable[..., Any] | None = None
    """The body in a form that JAX can differentiate in reverse, if `forward` is not one."""
    backward_has_tangents: bool = False
    """Whether forward mode through `forward` and `backward` together is exact. If so, it takes the
    place of `differentiable` in Hessian-vector products."""
    maps_in_a_loop: bool = False
    """For a body whose trip counts depend on the data, which `vmap` would turn into selects."""
    backward_kinds: tuple[OpKind, ...] = ()
    """Kinds of the table that, when forced, force this kernel's backward alone."""
    linear: bool = False
    """A linear kernel has one operand, saves nothing for its backward, and must declare one."""
    alias: str | None = None
    """The public function's name, where that is not the kind's."""

    @property
    def name(self) -> str:
        return self.alias or self.kind.value
