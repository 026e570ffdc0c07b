"""Everything that is static about one use of a kernel. It is the primitives' only parameter."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from jax.sharding import AbstractMesh

from rlx_jax.core import signature as sig
from rlx_jax.ir.equations import Role
from rlx_jax.lowering.contract import Source
from rlx_jax.policy.config import Scope

if TYPE_CHECKING:  # A kernel makes its own primitives, whose parameter is a `Call`.
    from rlx_jax.core.kernel import Kernel

T = TypeVar("T")
U = TypeVar("U")
Mask = tuple[bool, ...]
"""One flag for each operand or input."""


@dataclasses.dataclass(frozen=True)
class Derivative:
    """One differentiation of a function with respect to the inputs marked in `wrt`.

    The derivative takes the function's inputs, then tangents of the marked ones; transposed, it
    takes the function's inputs, then a cotangent for each output.
    """

    wrt: Mask
    transposed: bool = False
    """Whether it is a VJP, and not a JVP."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel, or a derivative of it of any order, under any number of `vmap`s."""

    kernel: "Kernel"
    attr_items: tuple[tuple[str, object], ...]
    """The static attributes, sorted by name. They are a tuple so that a call is hashable."""
    given_operands: Mask
    """Which operands are given. The others are None, and no input of the primitive."""
    signature: sig.Signature
    """The kernel's signature, fitted to the operands that are given."""
    batch_rank: int
    """How many leading axes the signature's `...` stands for."""
    scope: Scope
    """The dispatch settings when the call was made. They are recorded, like `precision`, so that a
    backward that is traced later agrees with its forward.
    """
    precision: str | None
    mesh: AbstractMesh
    """The mesh in context, which holds for inputs that have none of their own."""
    source: Source | None = None
    """The plain code that the call replaces and whose behaviour it keeps, if a pass made it."""
    returns_residuals: bool = False
    """Whether a forward returns its residuals after its outputs."""
    derivatives: tuple[Derivative, ...] = ()
    """The differentiations, innermost first. The first takes the residuals after the operands."""
    vmaps: tuple[Mask, ...] = ()
    """For each `vmap`, innermost first, the inputs that it maps on axis 0. It maps all outputs."""

    def __repr__(self) -> str:
        facts = [f"{name}={value}" for name, value in self.attr_items]
        facts += ["returns_residuals"] * self.returns_residuals + ["vmap"] * len(self.vmaps)
        facts += ["vjp" if step.transposed else "jvp" for step in self.derivatives]
        return f"({', '.join([self.scope.config.policy, *facts])})"

    def replace(self, **changes: object) -> "Call":
        return dataclasses.replace(self, **changes)

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self.attr_items)

    @property
    def role(self) -> Role:
        if not self.derivatives:
            return "forward"
        return "backward" if self.derivatives[-1].transposed else "tangent"

    @property
    def residual_inputs(self) -> range:
        """Where the residuals stand among a derivative's inputs: after the saved operands."""
        start = 0 if self.kernel.is_linear else sum(self.given_operands)
        return range(start, start + len(self.signature.residuals))

    @property
    def fixed_inputs(self) -> int:
        """How many inputs a derivative has before those in which it is linear."""
        if len(self.derivatives) == 1:
            return self.residual_inputs.stop
        return len(self.derivatives[-1].wrt)

    def operands(self, given: Iterable[T]) -> list[T | None]:
        """Puts None back in the places of the absent operands."""
        return merge([None] * len(self.given_operands), given, self.given_operands)

    def dims(self) -> tuple[list[sig.Dims], list[sig.Dims]]:
        """Returns the names of the dimensions of each input and each output."""
        signature = self.signature
        inputs, outputs, residuals = (
            [sig.expand(dims, self.batch_rank) for dims in arrays]
            for arrays in (signature.operands, signature.outputs, signature.residuals)
        )
        if self.returns_residuals:
            outputs += residuals
        for order, step in enumerate(self.derivatives):
            varied = select(inputs, step.wrt)
            # Only the first derivative is given the residuals, and a linear kernel saves nothing.
            if order == 0:
                inputs = [] if self.kernel.is_linear else inputs + residuals
            if step.transposed:
                inputs, outputs = inputs + outputs, varied
            else:
                inputs = inputs + varied
        for level, mapped in enumerate(self.vmaps):
            name = (f"vmap{level}*",)
            inputs = [name * on + dims for dims, on in zip(inputs, mapped, strict=True)]
            outputs = [name + dims for dims in outputs]
        return inputs, outputs

    def shapes_inside_vmaps(self, input_shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Returns the inputs' shapes as the kernel sees them, inside every `vmap`."""
        return [
            shape[sum(mapped[index] for mapped in self.vmaps) :]
            for index, shape in enumerate(input_shapes)
        ]


def select(items: Iterable[T], mask: Mask) -> list[T]:
    """Returns the items that `mask` marks."""
    return list(itertools.compress(items, mask))


def merge(items: Iterable[T], replacements: Iterable[U], mask: Mask) -> list[T | U]:
    """Returns `items`, with those that `mask` marks replaced in order. It undoes `select`."""
    fresh = iter(replacements)
    return [next(fresh) if marked else item for item, marked in zip(items, mask, strict=True)]
