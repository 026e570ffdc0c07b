"""Straight-line programs that a kernel carries as an attribute."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

ARITHMETIC = frozenset(
    (  # noqa: SIM905
        "add sub mul div neg abs sign max min square integer_pow pow sqrt rsqrt exp exp2 log log1p "
        "tanh logistic floor ceil eq ne lt le gt ge and or not select_n convert_element_type "
        "broadcast_in_dim float32 int32 bool"
    ).split()
) | {"rounding to bfloat16"}
"""The primitives and dtypes that every Pallas backend has."""


@dataclasses.dataclass(frozen=True)
class Constant:
    """A scalar, as bytes so that NaN equals itself and the two zeros differ."""

    data: bytes
    dtype: np.dtype

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> "Constant":
        return cls(np.asarray(value).astype(dtype).tobytes(), dtype)

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


@dataclasses.dataclass(frozen=True)
class Step:
    function: Callable[..., Array]
    on_chip: Callable[..., Array]
    """The same inside a kernel, where every floating-point value is float32."""
    operands: tuple[int | Constant, ...]
    """An index counts the chain's inputs, and then its steps' results."""
    has_users_backward: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Chain:
    """Steps with one result each, of which the last is the chain's."""

    steps: tuple[Step, ...]
    dtype: np.dtype
    """Of the result."""
    needs: frozenset[str] = frozenset()
    """The names of the primitives and dtypes in `on_chip`."""

    def __repr__(self) -> str:
        return f"{len(self.steps)} steps"

    def __call__(self, *inputs: Array) -> Array:
        return self._run(inputs, on_chip=False)

    def on_chip(self, *inputs: Any) -> Array:
        """The result for float32 tiles, in float32."""
        return self._run(inputs, on_chip=True)

    def _run(self, inputs: tuple[Array, ...], *, on_chip: bool) -> Array:
        shape = inputs[0].shape
        values = [jnp.broadcast_to(array, shape) for array in inputs]

        def read(operand: int | Constant) -> Array:
            if isinstance(operand, int):
                return values[operand]
            dtype = on_chip_dtype(operand.dtype) if on_chip else operand.dtype
            return jnp.full(shape, operand.value.astype(dtype), dtype)

        for step in self.steps:
            result = (step.on_chip if on_chip else step.function)(*map(read, step.operands))
            values.append(result.astype(on_chip_dtype(result.dtype)) if on_chip else result)
        return values[-1]


def on_chip_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype
