"""`Case`: the inputs of one call on which an op is compared with its reference."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.workload import Function, Shape

Option = TypeVar("Option")

# A 16-bit result is rounded once, so it is held to one unit in its last place.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# A kernel with matmuls also rounds their operands, as tensor cores and stock JAX do.
MATMUL_TOLERANCES = TOLERANCES | {"float16": 2.0**-9, "bfloat16": 2.0**-6}
# A layer rounds between its matmuls, and a recurrence carries each step's rounding on.
LAYER_TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 2.0**-7, "bfloat16": 2.0**-4}
# A splat's gradient uses what is behind it, a difference that is divided by as little as 0.01.
SPLAT_TOLERANCES = TOLERANCES | {"float64": 1e-11, "float32": 1e-4}


def normal(*shape: int, dtype: DTypeLike = "float32", seed: int = 0) -> np.ndarray:
    """Returns normal values in a NumPy array, which goes to whichever device is under test."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return np.asarray(values).astype(jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """The operands and options of one call, in any dtype.

    Tests differentiate every operand, and treat the first axis of each one that is not a vector
    as the batch, which they shard, empty and make symbolic.
    """

    shapes: Sequence[Shape | None]
    """Each operand has a shape, or None if it is absent."""
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The op and its reference both get these keyword arguments."""
    _: dataclasses.KW_ONLY
    adapt: Callable[[Function], Function] = lambda f: f
    """This makes the op, or its reference, a function from floating-point operands to one array."""
    values: Sequence[np.ndarray] = ()
    """The first operands take these values, where normal ones would not be valid."""
    wide_weights: bool = False
    """If this is set, the operands after the first are float32 in a 16-bit test."""
    coarse: bool = False
    """If this is set, the values are multiples of 1/16, which every dtype adds exactly."""
    tolerances: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """This gives the tolerance for each dtype where it is not that of `TOLERANCES`."""

    def operands(self, dtype: str = "float32") -> list[np.ndarray | None]:
        """Returns the operands, which are the same on every call."""

        def draw(index: int, shape: Shape) -> np.ndarray:
            wide = index > 0 and self.wide_weights and dtype != "float64"
            is_given = index < len(self.values)
            values = self.values[index] if is_given else normal(*shape, dtype="float64", seed=index)
            values = np.round(values * 16) / 16 if self.coarse else values
            return values.astype(jnp.dtype("float32" if wide else dtype))

        return [None if shape is None else draw(i, shape) for i, shape in enumerate(self.shapes)]

    def without_absent(self, f: Function) -> Function:
        """Returns `f` as a function of only the operands that are present."""

        def run(*operands: AnyArray) -> AnyArray:
            arrays = iter(operands)
            return f(*(None if shape is None else next(arrays) for shape in self.shapes))

        return run

    def resize(self, shape: Shape, **options: object) -> "Case":
        """Returns the case with this shape for its data, and `shape[-1:]` for each vector."""
        shapes = [own and (shape if len(own) > 1 else shape[-1:]) for own in self.shapes]
        return dataclasses.replace(self, shapes=shapes, options={**self.options, **options})


def layer_case(
    data: Sequence[Shape],
    weights: Sequence[Shape],
    options: Mapping[str, object] | None = None,
    call: Function = operator.call,
    values: Sequence[np.ndarray] = (),
) -> Case:
    """Returns a case for an op whose weights are matrices, or which returns a final state.

    The weights are the last operands. They are given flat, so that tests do not take their first
    axis for the batch. `call(f, *operands)` passes them to the op in the order that it wants.
    """

    def adapt(f: Function) -> Function:
        def run(*operands: AnyArray) -> AnyArray:
            # The divisor is near the root of the fan-in. As a power of two, it rounds nothing.
            shaped = [
                w.reshape(shape) / 2 ** (math.prod(shape[:-1]).bit_length() // 2)
                for w, shape in zip(operands[len(data) :], weights, strict=True)
            ]
            result = call(f, *operands[: len(data)], *shaped)
            if not isinstance(result, tuple):
                return result
            parts = [a.reshape(a.shape[0], math.prod(a.shape[1:])) for a in jax.tree.leaves(result)]
            joined = [part.astype(parts[0].dtype) for part in parts]
            return namespace(parts[0]).concatenate(joined, 1)

        return run

    shapes = (*data, *((math.prod(shape),) for shape in weights))
    return Case(shapes, options or {}, adapt=adapt, tolerances=LAYER_TOLERANCES, values=values)


def as_indices(x: AnyArray, count: int) -> AnyArray:
    """Returns an integer below `count` for each element, so that labels follow their batch."""
    return (abs(x.astype("f4")) * 2**12).astype("i4") % count


class Draw:
    """A seeded source of the sizes and options from which a spec makes a random case."""

    def __init__(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def one_of(self, options: Sequence[Option]) -> Option:
        return options[int(self.rng.integers(len(options)))]

    def flag(self) -> bool:
        return self.one_of([False, True])

    def few(self) -> int:
        return self.one_of([1, 2, 3, 5])

    def size(self) -> int:
        """Returns a size on one side or the other of the kernels' block sizes."""
        return self.one_of([1, 3, 7, 8, 17, 33, 64, 65, 130])

    def rows(self) -> Shape:
        """Returns a shape of one or two batch axes, and then at least three features."""
        return (self.few(), *[self.few()] * self.flag(), self.size() + 2)

    def activation(self) -> str | None:
        return self.one_of([None, "relu", "silu", "gelu"])
