"""How the core calls a lowering.

A common lowering is one or two functions:

    forward(*operands, **attrs) -> outputs, or (outputs, residuals) if the signature has any
    backward(*operands, residuals, *cotangents, **attrs) -> a gradient for each operand

A native lowering has the same two, with a `Launch` before their other arguments.

Absent operands are None, and so are their gradients. `residuals` is a tuple, the same on every
backend, and is left out if there are none. A linear kernel's backward takes only the cotangents.
Gradients may be wider than their operands; the core rounds them. Lowerings see one device's
shard, never a mesh, and never an empty batch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Concatenate, Literal, Protocol

import numpy as np

from rlx_jax.ir.equations import Role
from rlx_jax.policy.configs import DEFAULT_CONFIG, Config
from rlx_jax.policy.targets import Target

Body = Callable[..., Any]
"""A common forward or backward. Its arguments and results depend on the kernel."""
NativeBody = Callable[Concatenate["Launch", ...], Any]
Question = Callable[Concatenate["Launch", ...], str | None]
"""Takes a launch, the type of each operand and the attributes. It must trace nothing."""
SideShape = Literal["vector", "full"]
"""A chain's further input has one value for each feature, or one for each element."""

FLOATS = ("float32", "bfloat16", "float16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
ANY_SIDES: frozenset[SideShape] = frozenset({"vector", "full"})


@dataclasses.dataclass(frozen=True)
class Launch:
    """The circumstances of a native call."""

    target: Target
    interpret: Any = False
    """The `interpret` argument for `pallas_call`, whose class depends on the backend."""
    training: bool = True
    """False for a forward whose residuals nobody reads."""
    wanted: tuple[bool, ...] = ()
    """In a backward, the operands whose gradients are read. The others' may be None."""
    precision: str | None = None
    """The call's `jax.default_matmul_precision`."""
    config: Config = DEFAULT_CONFIG
    """The block sizes that tuning chose. It is one of the lowering's `configs`, or the default."""
    source: "Source | None" = None
    """The plain code that the call replaces. It reads the residuals even if no backward does."""

    def needs_all_bits(self, dtype: np.dtype) -> bool:
        """Returns whether matmuls of this dtype must be more exact than a GPU's TF32."""
        is_fast = self.precision in (None, "default", "bfloat16", "high", "tensorfloat32")
        return dtype == np.float32 and not is_fast

    def resident_programs(self, per_core: int) -> int:
        """Returns how many programs fill a GPU. A config may override `per_core`."""
        cores = self.target.cores or 128
        return max(int(cores * self.config.get("programs_per_core", per_core)), 1)


@dataclasses.dataclass(frozen=True)
class Inlining:
    """Which chains of elementwise steps a native can run inside its own kernel.

    The native gets such a chain as the keyword argument `epilogue` or `prologue`, a
    `chains.Attached`. Its backward returns the gradients of the chains' side inputs after the
    others, the prologue's first. XLA runs any other chain beside the kernel.
    """

    steps: frozenset[str]
    """The primitives and dtypes that the backend can generate, named as in `TileFunction.needs`."""
    sides: frozenset[SideShape] = ANY_SIDES
    """The side inputs that the forward can read."""
    backward_sides: frozenset[SideShape] | None = None
    """The same for the backward, or None if the backward takes no chain."""
    takes_prologue: bool = False


def no_reason(launch: Launch, *operands: object, **attrs: object) -> None:
    """Answers a `Question` for a lowering that has nothing to say."""


@dataclasses.dataclass(frozen=True)
class Lowering:
    """One backend's implementation of a kernel."""

    forward: NativeBody | None = None
    backward: NativeBody | None = None
    _: dataclasses.KW_ONLY
    unsupported_reason: Question = no_reason
    """Says why it cannot run a call."""
    slower_reason: Question = no_reason
    """Says why XLA is known to be as fast for a call. `force_native` ignores this."""
    note: Question = no_reason
    """Says which part of a call it leaves to XLA, for `explain` to show."""
    configs: tuple[Config, ...] = ()
    """The block sizes that `tune` tries beside the defaults. It reads them from `launch.config`."""
    dtypes: tuple[str, ...] | None = FLOATS
    """The dtypes that the first operand and every floating-point array may have. They may include
    integer and float8 types. With None it takes any, and is traced with x64 as the user set it."""
    inlining: Inlining | None = None
    """None means that it is jnp code, with which XLA fuses a chain by itself."""
    applies_source: bool = False
    """Whether it reproduces `launch.source` itself, so that the core need not wrap it."""


@dataclasses.dataclass(frozen=True)
class LazyLowering:
    """A `Lowering` whose module is imported on first use, so that `import rlx_jax` stays quick."""

    backend: str
    load: Callable[[], Lowering]
    roles: tuple[Role, ...] = ("forward", "backward")
    """The passes that it has. The other one is common, also under `force_native`."""


def lazy(
    backend: str, roles: tuple[Role, ...] = ("forward", "backward")
) -> Callable[[Callable[[], Lowering]], LazyLowering]:
    """Decorates a function that imports a `Lowering` and returns it."""
    return lambda load: LazyLowering(backend, load, roles)


class Source(Protocol):
    """The plain code that a call stands in for, where that behaves otherwise than the kernel.

    It is hashable. Its methods take the chosen lowering as `run`, and then that one's arguments.
    """

    def forward(self, run: Body, /, *operands: Any, **attrs: Any) -> Any: ...

    def backward(self, run: Body, /, *inputs: Any, **attrs: Any) -> Any: ...

    def differentiable(self, run: Body, /, *operands: Any, **attrs: Any) -> Any:
        """Runs `forward` in a form that JAX can differentiate in reverse."""

    def decomposed(self, *operands: Any, **attrs: Any) -> Any:
        """Computes the outputs in the fewest and simplest kinds."""
