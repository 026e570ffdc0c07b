"""One op at one size, as rlx, stock JAX and PyTorch spell it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.passes.report import Entry

Function = Callable[..., Any]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Workload:
    label: str
    types: tuple[ShapeDtypeStruct, ...]
    """Of the operands, all of which are differentiated."""
    ours: Function
    stock: Function
    """It computes in its first operand's dtype, so in float64 it is also the reference."""
    torch: Function | None
    """Takes the `torch` module, and then the operands."""
    backward_reads_operands: bool = True
    beside_cudnn: dict[str, Function] = dataclasses.field(default_factory=dict)
    """Others to measure when cuDNN takes the call."""
    values: Callable[[], Sequence[Any]] | None = None
    """The operands, where normal values would not be valid."""
    scales: Sequence[float] = ()
    """For each operand, the deviation of its normal values, if those are not all 1."""
    model_axes: Sequence[int | None] = ()
    """For each operand, the axis of its heads or classes, which tensor parallelism splits."""

    @functools.cached_property
    def result_type(self) -> Any:
        return jax.eval_shape(self.ours, *self.types)

    def draw(self) -> tuple[list[Array], Any]:
        """Random operands, and a random cotangent."""
        types, tree = jax.tree.flatten((list(self.types), self.result_type))
        keys = jax.random.split(jax.random.key(0), len(types))
        arrays = [jax.random.normal(k, t.shape, t.dtype) for k, t in zip(keys, types, strict=True)]
        operands, cotangent = jax.tree.unflatten(tree, arrays)
        if self.scales:
            operands = [a * scale for a, scale in zip(operands, self.scales, strict=True)]
        return list(map(jnp.asarray, self.values())) if self.values else operands, cotangent

    def least_bytes(self, training: bool) -> int:
        """The memory traffic of reading each input and writing each output once in each pass."""
        operands, result = (
            sum(t.size * jnp.dtype(t.dtype).itemsize for t in jax.tree.leaves(types))
            for types in (self.types, self.result_type)
        )
        backward = result + operands * (2 if self.backward_reads_operands else 1)
        return operands + result + (backward if training else 0)


def array_types(dtype: str, *shapes: Shape) -> tuple[ShapeDtypeStruct, ...]:
    return tuple(ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in shapes)


def layer(
    dtype: str, data: Sequence[Shape], weights: Sequence[Shape], *functions: Any, label: str = ""
) -> Workload:
    """Of `ours`, `stock` and maybe `torch`. Weights are drawn as an initialiser draws them."""
    ours, stock, *torch = functions
    return Workload(
        label or " × ".join(str(list(shape)) for shape in (data[0], *weights[:1])),
        array_types(dtype, *data, *weights),
        ours,
        stock,
        torch[0] if torch else None,
        scales=[1.0] * len(data) + [math.prod(shape[:-1]) ** -0.5 for shape in weights],
    )


def forward_pass(f: Function) -> Function:
    """`f` as a function of `(operands, cotangent)`, like `training_pass`."""
    return lambda operands, cotangent: f(*operands)


def training_pass(f: Function) -> Function:
    """From `(operands, cotangent)` to the result and every gradient."""

    def run(operands: list[Array], cotangent: Any) -> tuple[Any, Any]:
        result, pull_back = jax.vjp(f, *operands)
        return result, pull_back(cotangent)

    return run


PASSES = {"forward": forward_pass, "forward_backward": training_pass}


def telling(report: Sequence[Entry]) -> Entry:
    """The entry that stands for a pass: its last native one, or else its last."""
    return max(reversed(report), key=lambda entry: entry.path == "native")


@dataclasses.dataclass(frozen=True)
class Family:
    """The sizes at which a kernel is measured and compiled. Each is `build`'s keyword arguments."""

    build: Callable[..., Workload]
    """Takes the dtype first."""
    small: dict[str, Any]
    cpu: dict[str, Any]
    accelerator: dict[str, Any]
    awkward: tuple[dict[str, Any], ...]
    """Other sizes from real models, which `compile` adds."""

    def size(self, platform: str, *, small: bool) -> dict[str, Any]:
        return self.small if small else self.cpu if platform == "cpu" else self.accelerator


def sizes(small: Shape, cpu: Shape, accelerator: Shape, *awkward: Shape) -> dict[str, Any]:
    """A `Family`'s sizes, for a `build` that takes a `shape`."""
    named = {"small": small, "cpu": cpu, "accelerator": accelerator}
    others = tuple({"shape": shape} for shape in awkward)
    return {name: {"shape": shape} for name, shape in named.items()} | {"awkward": others}
