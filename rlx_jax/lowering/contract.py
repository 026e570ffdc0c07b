"""How the factory calls a lowering.

A common lowering is one or two functions:

    forward(*operands, **attrs) -> outputs, or (outputs, residuals) if the signature has any
    backward(*operands, residuals, *cotangents, **attrs) -> a gradient for each operand

Absent operands are None, and so are their gradients. `residuals` is a tuple, the same on every
backend, and is left out if there are none. A linear kernel's backward takes only the cotangents.
Gradients may be wider than their operands; the factory rounds them. Lowerings see one device's
shard, never a mesh, and never an empty batch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from rlx_jax.policy.targets import Target


@dataclasses.dataclass(frozen=True)
class Launch:
    """The circumstances of a native call."""

    target: Target
    interpret: Any = False
    """The `interpret` argument for `pallas_call`."""
    training: bool = True
    """False for a forward whose residuals nobody reads."""
    wanted: tuple[bool, ...] = ()
    """In a backward, the operands whose gradients are read. The others' may be None."""
    precision: str | None = None
    """The call's `jax.default_matmul_precision`."""
    block_scale: float = 1.0
    """A power of two that tuning found for the native's block sizes."""
    source: "Source | None" = None
    """The call's. It reads a forward's residuals, also if no backward does."""

    def scaled(self, size: int) -> int:
        return max(int(size * self.block_scale), 1)

    def resident_programs(self, per_core: int) -> int:
        """How many programs fill a GPU."""
        return self.scaled((self.target.cores or 128) * per_core)


class Native(Protocol):
    """A module whose functions take a `Launch`, and then what the common ones take.

    It may also define functions of `(launch, *operand_types, **attrs)` that trace nothing and
    return a reason or None: `refusal`, when it cannot run the call; `drawback`, when XLA is known
    to be as fast, which `force_native` ignores; and `remark`, when it leaves part of it to XLA.
    With `applies_source = True`, it sees to the launch's `Source` itself.
    """

    def forward(self, launch: Launch, *operands: Any, **attrs: Any) -> Any: ...

    def backward(self, launch: Launch, *inputs: Any, **attrs: Any) -> Any: ...


class Source(Protocol):
    """The plain code that a call stands in for, where that behaves otherwise than the kernel.

    It is hashable. Its methods take the chosen lowering as `run`, and then that one's arguments.
    """

    def forward(self, run: Callable[..., Any], /, *operands: Any, **attrs: Any) -> Any: ...

    def backward(self, run: Callable[..., Any], /, *inputs: Any, **attrs: Any) -> Any: ...

    def differentiable(self, run: Callable[..., Any], /, *operands: Any, **attrs: Any) -> Any:
        """`forward`, in a form that JAX can differentiate in reverse."""

    def decomposed(self, *operands: Any, **attrs: Any) -> Any:
        """The outputs in the fewest and simplest kinds."""
