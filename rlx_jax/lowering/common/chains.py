"""Chains: straight-line programs of the user's own steps, which a kernel carries as attributes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from rlx_jax.lowering.common.tile_functions import NotElementwise, TileFunction


@dataclasses.dataclass(frozen=True)
class Constant:
    """A scalar. It is kept as bytes, so that NaN equals itself and the two zeros differ."""

    data: bytes
    dtype: np.dtype

    @classmethod
    def of(cls, value: np.generic, dtype: np.dtype) -> "Constant":
        return cls(np.asarray(value).astype(dtype).tobytes(), dtype)

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(())


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation of a chain."""

    label: str
    """Names the operation and its parameters in a tuning key."""
    function: Callable[..., Array]
    operands: tuple[int | Constant, ...]
    """An index counts the chain's inputs, and then its steps' results."""
    for_any_shape: Callable[..., Array] | None = None
    """Stands in for a `function` that works only at the call's own shapes, as a custom op may."""
    has_users_backward: bool = False
    passes_gradient: tuple[bool, ...] | None = None
    """Says for each operand whether the step has a derivative for it. None means that it has."""
    takes_own_shapes: bool = False
    """If set, `function` gets the chain's inputs and constants before they are broadcast."""


@dataclasses.dataclass(frozen=True, repr=False)
class Chain:
    """Steps with one result each, of which the last is the chain's.

    The first input is the array that passes between the chain and its kernel. The others are called
    side inputs.
    """

    steps: tuple[Step, ...]
    input_dtypes: tuple[np.dtype, ...]
    dtype: np.dtype
    """The dtype of the result."""

    def __repr__(self) -> str:
        """Spells the chain for a tuning key, as in `2:tanh($0);mul($2,$1)`."""

        def operands(step: Step) -> str:
            return ",".join(f"${o}" if isinstance(o, int) else str(o.value) for o in step.operands)

        calls = ";".join(f"{step.label}({operands(step)})" for step in self.steps)
        return f"{len(self.steps)}:{''.join(calls.split())}"

    @property
    def side_count(self) -> int:
        return len(self.input_dtypes) - 1

    @property
    def has_users_backward(self) -> bool:
        return any(step.has_users_backward for step in self.steps)

    @functools.cached_property
    def differentiable_inputs(self) -> tuple[bool, ...]:
        """Whether each input reaches the result other than through `stop_gradient` or a test."""
        count = len(self.input_dtypes)
        reached = {count + len(self.steps) - 1}
        for index, step in reversed(list(enumerate(self.steps, count))):
            passes = step.passes_gradient or [True] * len(step.operands)
            if index in reached:
                operands = itertools.compress(step.operands, passes)
                reached.update(operand for operand in operands if isinstance(operand, int))
        return tuple(index in reached for index in range(count))

    def __call__(self, *inputs: Array) -> Array:
        """Runs the steps as the user wrote them, for XLA to compile."""
        return self._run(inputs, for_any_shape=False)

    def on_tiles(self, *tiles: Array) -> Array:
        """Runs the steps inside a kernel, on float32 tiles."""
        return self.tile_function(gradient=False)(*tiles)[0]

    def gradients_on_tiles(self, cotangent: Array, *tiles: Array) -> list[Array]:
        """Returns each input's gradient inside a kernel, from float32 tiles."""
        return self.tile_function(gradient=True)(cotangent, *tiles)

    def tile_function(self, *, gradient: bool) -> TileFunction:
        """Returns the chain, or its VJP with the cotangent first. Check `needs` beforehand."""
        found = _tile_function(self, gradient)
        if isinstance(found, frozenset):
            raise NotElementwise(*found)
        return found

    def needs(self, *, gradient: bool = False) -> frozenset[str]:
        """Returns what a backend must generate in order to run the chain, or its VJP."""
        found = _tile_function(self, gradient)
        return found if isinstance(found, frozenset) else found.needs

    @property
    def gradient_reads_input(self) -> bool:
        """False for a chain such as `2 * x + side`, whose backward does not need `x`."""
        return _gradient_reads_input(self)

    def _run(self, inputs: Sequence[Array], *, for_any_shape: bool) -> Array:
        # A step binds its primitive directly, so every operand must have the first input's type.
        # On a mesh that includes its sharding: a matmul's chain may be traced as plain code there.
        values = dict[int, Array]()

        def read(operand: int | Constant) -> Array:
            if isinstance(operand, Constant):
                return lax.full_like(inputs[0], operand.value, operand.dtype)
            if operand not in values:
                values[operand] = _broadcast_like(inputs[operand], inputs[0])
            return values[operand]

        def read_as_given(operand: int | Constant) -> Array:
            if isinstance(operand, Constant):
                return jnp.asarray(operand.value)
            return inputs[operand] if operand < len(inputs) else values[operand]

        for index, step in enumerate(self.steps, len(inputs)):
            if for_any_shape and step.for_any_shape:
                values[index] = step.for_any_shape(*map(read, step.operands))
            elif step.takes_own_shapes:
                result = step.function(*map(read_as_given, step.operands))
                values[index] = _broadcast_like(result, inputs[0])
            else:
                values[index] = step.function(*map(read, step.operands))
        return values[len(inputs) + len(self.steps) - 1]


def _broadcast_like(array: Array, first: Array) -> Array:
    array, sharding = jnp.broadcast_to(array, first.shape), jax.typeof(first).sharding
    is_placed = not sharding.mesh.explicit_axes or jax.typeof(array).sharding.spec == sharding.spec
    return array if is_placed else jax.reshard(array, sharding)


class Attached(NamedTuple):
    """A chain with its side inputs, as a native that inlines it gets it."""

    chain: Chain
    sides: Sequence[Array]
    """Each is a vector with an entry for each feature, or has the shape of the first input."""


# Every layer of a model makes equal chains, so the caches go by value.
@functools.lru_cache(maxsize=512)
def _tile_function(chain: Chain, gradient: bool) -> TileFunction | frozenset[str]:
    """Returns the function, or the names of what keeps the chain from being one."""
    if gradient and isinstance(lacking := _tile_function(chain, False), frozenset):
        return lacking

    def run(*inputs: Array) -> Array:
        return chain._run(inputs, for_any_shape=True)

    def pull_back(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        return jax.vjp(run, *inputs)[1](cotangent)

    dtypes = [chain.dtype] * gradient + list(chain.input_dtypes)
    try:
        types = [ShapeDtypeStruct((2, 2), dtype) for dtype in dtypes]
        function = TileFunction.trace(pull_back if gradient else run, types)
        _ = function.needs  # Replaying it is what finds a step that is not elementwise.
    except NotElementwise as error:
        return frozenset(error.args)
    except Exception:
        # A user's derivative may be broken and never used. If it is used, XLA's path raises.
        if not (gradient and chain.has_users_backward):
            raise
        return frozenset({"such derivative"})
    return function


@functools.lru_cache(maxsize=512)
def _gradient_reads_input(chain: Chain) -> bool:
    found = _tile_function(chain, True)
    return isinstance(found, frozenset) or found.reads(1)
