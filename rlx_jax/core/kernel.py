"""`Kernel`: everything that a logical kernel declares about itself."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct

from rlx_jax.core import primitives
from rlx_jax.core.autodiff import Autodiff, FromBody, FromParts, Linear, WithResiduals
from rlx_jax.core.call import Mask
from rlx_jax.core.signature import Signature, fit, parse
from rlx_jax.ir.equations import KernelPrimitive, Role
from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.ir.shapes import Shaped
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.contract import Body, LazyLowering, Lowering, Source
from rlx_jax.policy.claims import register_logical_kernel

Attrs = dict[str, Any]
"""A call's static attributes, whose types only the kernel knows."""

KERNELS: dict[str, "Kernel"] = {}
"""The library's ops, by the name of their public function."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """A logical kernel. Making one registers its JAX primitives, and calling it binds them.

    `rlx_jax.lowering.contract` says how its functions are called.
    """

    kind: OpKind
    signature: str | Callable[..., str]
    """A dimension signature, or a function from the call's attributes to one."""
    _: dataclasses.KW_ONLY
    forward: Body
    """The common body, which is the kernel's meaning."""
    autodiff: Autodiff = dataclasses.field(default_factory=FromBody)
    natives: Sequence[LazyLowering] = ()
    """Its native lowerings, at most one for each backend, in order of preference."""
    absorbs: OpCaps = OpCaps.NONE
    """The neighbours that `fuse` may take into it. With ELEMENTWISE it can carry chains."""
    recompute: Body | None = None
    """For a kernel that carries chains, `recompute(*operands, residuals, **attrs)` cheaply forms
    its first output again. Without it, the forward saves that output for the chain's backward.
    """
    public_options: Callable[..., Mapping[str, object]] = dict
    """Turns a call's attributes into the options of the public function, for the tuning key."""
    added_operands: int = 0
    """How many of the last operands came after the first release. A tuning key lists those only
    up to the last that is given, so that older keys stay as they were."""
    alias: str | None = None
    """The public function's name, where that is not the kind's."""
    is_public: bool = True
    """Whether it is listed in `KERNELS`. A kernel that only a pass or a user makes is not."""
    backward_kinds: tuple[OpKind, ...] = ()
    """The kinds of the table that, when a user forces them, force this kernel's backward alone."""
    decomposed: Body | None = None
    """Computes the outputs in the fewest and simplest kinds, for a backend that lacks this one, if
    `forward` does not. A FUSED kind's may call other kernels."""
    maps_in_a_loop: bool = False
    """Set this if the body's trip counts depend on the data, which `vmap` would make selects."""
    primitives: Mapping[Role, KernelPrimitive] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        if self.is_public:
            KERNELS[self.name] = self
            register_logical_kernel(self.kind)
        object.__setattr__(self, "primitives", primitives.create(self))

    def __call__(self, /, *operands: Array | None, **attrs: object) -> Any:
        """Returns the output, or a tuple of them. Attributes must be static and hashable."""
        return primitives.apply(self, operands, attrs)

    def in_place_of(self, source: Source | None) -> Body:
        """Returns the kernel as a function that keeps the behaviour of some plain code."""
        return lambda *operands, **attrs: primitives.apply(self, operands, attrs, source)

    def __repr__(self) -> str:
        return f"Kernel({self.label})"

    @property
    def name(self) -> str:
        """The name of the public function, or of the custom op."""
        return self.alias or self.kind.value

    @property
    def label(self) -> str:
        """The name that reports use, which for a custom op includes the user's."""
        return f"{self.kind} {self.alias}" if self.kind == OpKind.CUSTOM else self.kind.value

    @property
    def is_linear(self) -> bool:
        return isinstance(self.autodiff, Linear)

    @property
    def is_composite(self) -> bool:
        return isinstance(self.autodiff, FromParts)

    @property
    def backward(self) -> Body | None:
        """The common backward, or None if JAX is to differentiate the body."""
        if isinstance(self.autodiff, Linear):
            return self.autodiff.transpose
        return self.autodiff.backward if isinstance(self.autodiff, WithResiduals) else None

    def backends(self, role: Role | None = None) -> list[str]:
        """Returns the backends that have a native for `role`, or for any, best first."""
        return [native.backend for native in self.natives if role is None or role in native.roles]

    def lowering(self, backend: str) -> Lowering:
        """Imports and returns a backend's native."""
        return next(native for native in self.natives if native.backend == backend).load()

    # Custom ops, and kernels that carry chains, override what follows.

    @property
    def caps(self) -> OpCaps:
        """The kernel's row of the capability table."""
        return self.kind.caps

    def dimensions(self, operands: Sequence[Shaped | None], attrs: Attrs) -> Signature:
        """Returns the signature of a call on these arrays."""
        text = self.signature if isinstance(self.signature, str) else self.signature(**attrs)
        return fit(parse(text), [None if array is None else array.shape for array in operands])

    def result_types(
        self, operands: Sequence[ShapeDtypeStruct], attrs: Attrs
    ) -> list[ShapeDtypeStruct] | None:
        """Returns the types of the outputs and residuals, or None to find them by tracing."""
        return None

    def missing_common(self, role: Role) -> str | None:
        """Returns how to supply a lowering if this role has no common body, and else None."""
        return None

    def has_users_backward(self, attrs: Attrs) -> bool:
        """Returns whether a user wrote part of the backward, which may then not be linear."""
        return any(getattr(value, "has_users_backward", False) for value in attrs.values())

    def differentiable_operands(self, given: Mask, attrs: Attrs) -> Mask:
        """Returns which of the given operands the result has a derivative for.

        A chain may read an input only through a `stop_gradient` or a comparison. Its gradient must
        then stay a symbolic zero, as in plain code. An array of zeros would have JAX transpose all
        that made the input, which costs time, fails for a `while_loop`, and turns `0 · inf` to NaN.
        """
        chain = attrs.get("chain")
        return chain.differentiable_inputs if isinstance(chain, Chain) else (True,) * sum(given)

    def check_differentiable(self) -> None:
        """Raises if the kernel has no derivative."""
