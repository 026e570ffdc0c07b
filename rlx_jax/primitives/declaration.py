"""What a logical kernel declares about itself."""

import dataclasses
import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, cast

from rlx_jax.ir.equations import Role
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.lowering.contract import Native
from rlx_jax.primitives.signature import Signature, fit, parse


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
    natives: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For each backend, a module of `rlx_jax.lowering.<backend>`. It is imported on first use.

    `"module:NAME"` stands for an object in the module.
    """
    only_roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)
    """The natives that have one pass alone. The other is common, also under `force_native`."""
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
    decomposed: Callable[..., Any] | None = None
    """The outputs in the fewest and simplest kinds, for a backend that lacks this one, if `forward`
    is not that. A FUSED kind's may call other kernels."""
    composite: bool = False
    """Whether the body calls other kernels, which are dispatched and differentiated as usual."""
    dissolves: bool = False
    """Whether a call that a pass made is differentiated as its body. Checkpoint policies then see
    the products in it, and the gradient's program is the one that the plain code had. A call stays
    whole where a native with both passes takes it on the default device."""

    native_dtypes: ClassVar[tuple[str, ...] | None] = ("float32", "bfloat16", "float16")
    """None leaves it to each native."""

    @property
    def name(self) -> str:
        return self.alias or self.kind.value

    @property
    def label(self) -> str:
        """What reports call it."""
        return f"{self.kind} {self.alias}" if self.kind == OpKind.CUSTOM else self.kind.value

    @property
    def caps(self) -> OpCaps:
        return self.kind.caps

    # A custom op, which may lack much of the above, answers what follows in its own way.

    def dimensions(self, operands: Sequence[Any], attrs: dict[str, Any]) -> Signature:
        """The signature of a call on these arrays."""
        text = self.signature if isinstance(self.signature, str) else self.signature(**attrs)
        return fit(parse(text), [None if array is None else array.shape for array in operands])

    def result_types(self, operands: Sequence[Any], attrs: dict[str, Any]) -> list[Any] | None:
        """The types of the outputs and residuals, or None to find them by tracing `forward`."""
        return None

    def backends(self, role: Role) -> Collection[str]:
        """Those with a native for this role."""
        return [name for name in self.natives if self.only_roles.get(name, role) == role]

    def native(self, backend: str) -> Native:
        path, _, name = self.natives[backend].partition(":")
        module = importlib.import_module(f"rlx_jax.lowering.{backend}.{path}")
        return cast(Native, getattr(module, name) if name else module)

    def missing_common(self, role: Role) -> str | None:
        """If there is no common body for this role, how to supply a lowering."""
        return None

    def has_users_backward(self, attrs: dict[str, Any]) -> bool:
        """Such a backward need not be linear, as one that clips is not."""
        return "chain" in attrs and any(step.has_users_backward for step in attrs["chain"].steps)

    def check_differentiable(self) -> None:
        """Raises if the kernel has no derivative."""
