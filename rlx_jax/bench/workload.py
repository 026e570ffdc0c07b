"""`Workload`: one op at one size, as rlx, stock JAX and PyTorch spell it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from rlx_jax.api.fuse import fuse
from rlx_jax.passes.report import Entry
from rlx_jax.policy.targets import Target

Function = Callable[..., Any]
"""This is an op, or a stand-in for one. Its arguments and results depend on the op."""
Shape = tuple[int, ...]
Size = Mapping[str, object]
"""A size is the keyword arguments of a function that builds a workload."""
PassName = Literal["forward", "forward_backward"]


class Tensor(Protocol):
    """A PyTorch tensor, whose own class cannot be named because PyTorch is optional."""

    def __getattr__(self, name: str) -> Any: ...
    def __getitem__(self, index: object) -> Self: ...
    def __add__(self, other: object) -> Self: ...
    def __radd__(self, other: object) -> Self: ...


@dataclasses.dataclass(frozen=True)
class Workload:
    """The functions that `compare` races against each other, and the operands that they take."""

    label: str
    types: tuple[ShapeDtypeStruct, ...]
    """These are the types of the operands, all of which are differentiated."""
    ours: Function
    stock: Function
    """It computes in its first operand's dtype, so in float64 it is also the reference."""
    torch: Function | None = None
    """It takes the `torch` module, and then the operands."""
    backward_reads_operands: bool = True
    beside_cudnn: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    """These are measured too when cuDNN takes the call."""
    values: Callable[[], Sequence[ArrayLike]] | None = None
    """It returns the operands, where normal values would not be valid."""
    scales: Sequence[float] = ()
    """This gives the deviation of each operand's normal values, if those are not all 1."""
    model_axes: Sequence[int | None] = ()
    """This gives each operand's axis of heads or classes, which tensor parallelism splits."""

    @functools.cached_property
    def result_type(self) -> Any:
        return jax.eval_shape(self.ours, *self.types)

    def draw(self) -> tuple[list[Array], object]:
        """Returns random operands, and a random cotangent."""
        types, tree = jax.tree.flatten((list(self.types), self.result_type))
        keys = jax.random.split(jax.random.key(0), len(types))
        arrays = [jax.random.normal(k, t.shape, t.dtype) for k, t in zip(keys, types, strict=True)]
        operands, cotangent = jax.tree.unflatten(tree, arrays)
        if self.scales:
            operands = [a * scale for a, scale in zip(operands, self.scales, strict=True)]
        return list(map(jnp.asarray, self.values())) if self.values else operands, cotangent

    def least_bytes(self, training: bool) -> int:
        """Returns the traffic of reading each input and writing each output once in each pass."""
        operands, result = (
            sum(t.size * jnp.dtype(t.dtype).itemsize for t in jax.tree.leaves(types))
            for types in (self.types, self.result_type)
        )
        backward = result + operands * (2 if self.backward_reads_operands else 1)
        return operands + result + (backward if training else 0)


def array_types(dtype: str, *shapes: Shape) -> tuple[ShapeDtypeStruct, ...]:
    return tuple(ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in shapes)


def layer_workload(
    dtype: str,
    data: Sequence[Shape],
    weights: Sequence[Shape],
    ours: Function,
    stock: Function,
    torch: Function | None = None,
    *,
    label: str = "",
) -> Workload:
    """Returns a workload whose weights are scaled by their fan-in, as an initialiser's are."""
    return Workload(
        label or " × ".join(str(list(shape)) for shape in (data[0], *weights[:1])),
        array_types(dtype, *data, *weights),
        ours,
        stock,
        torch,
        scales=[1.0] * len(data) + [math.prod(shape[:-1]) ** -0.5 for shape in weights],
    )


def add_epilogue(workload: Workload) -> Workload:
    """Returns the workload, fused with quick-GELU and a product with one more operand."""

    def extend(f: Function) -> Function:
        def run(*operands: Array) -> list[Array]:
            y, *others = jax.tree.leaves(f(*operands[:-1]))
            return [y * jax.nn.sigmoid(1.702 * y) * operands[-1], *others]

        return run

    result = jax.tree.leaves(workload.result_type)[0]
    types = *workload.types, ShapeDtypeStruct(result.shape, result.dtype)
    ours, stock = fuse(extend(workload.ours)), extend(workload.stock)
    scales = [*workload.scales, 1.0] if workload.scales else ()
    return Workload(f"{workload.label} + epilogue", types, ours, stock, scales=scales)


def forward_pass(f: Function) -> Function:
    """Returns `f` as a function of `(operands, cotangent)`, which ignores the cotangent."""
    return lambda operands, cotangent: f(*operands)


def training_pass(f: Function) -> Function:
    """Returns a function from `(operands, cotangent)` to the result of `f` and every gradient."""

    def run(operands: Sequence[Array], cotangent: object) -> tuple[object, tuple[Array, ...]]:
        result, pull_back = jax.vjp(f, *operands)
        return result, pull_back(cotangent)

    return run


PASSES: dict[PassName, Callable[[Function], Function]] = {
    "forward": forward_pass,
    "forward_backward": training_pass,
}


def main_entry(report: Sequence[Entry]) -> Entry:
    """Returns the entry that stands for a whole pass: its last native one, or else its last."""
    return max(reversed(report), key=lambda entry: entry.path == "native")


def training_dtype(target: Target) -> str:
    """Returns the dtype that models usually train in on this device. A T4 has no bfloat16."""
    if target.platform == "cuda":
        return "bfloat16" if target.compute_capability >= 80 else "float16"
    return "bfloat16" if target.platform == "tpu" else "float32"


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The sizes at which an op is measured and compiled."""

    small: Size
    """`--small` uses this size on any device."""
    cpu: Size
    accelerator: Size
    awkward: tuple[Size, ...] = ()
    """`compile` adds these other sizes from real models."""

    @classmethod
    def of_shapes(cls, small: Shape, cpu: Shape, accelerator: Shape, *awkward: Shape) -> "Sizes":
        """Returns the sizes of a workload that needs only a `shape`."""
        others = tuple({"shape": shape} for shape in awkward)
        return cls({"shape": small}, {"shape": cpu}, {"shape": accelerator}, others)

    def choose(self, platform: str, *, small: bool) -> Size:
        return self.small if small else self.cpu if platform == "cpu" else self.accelerator


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """What `compare`, `compile` and `tune` run under one name."""

    build: Callable[..., Workload]
    """It takes a dtype, and then one of the sizes as keyword arguments."""
    sizes: Sizes
