"""The pieces that the specs' reference formulas share.

A reference takes NumPy or JAX arrays. With NumPy's it gives values that owe nothing to XLA, and
with JAX's it can be differentiated. It calls none of the library's lowerings.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

AnyArray = np.ndarray | Array
State = TypeVar("State")


def namespace(*arrays: AnyArray) -> ModuleType:
    """Returns `numpy` if every array is NumPy's, and otherwise `jax.numpy`."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def widen(x: AnyArray) -> AnyArray:
    """Returns a 16-bit array in float32, and any other as it is."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def affine(y: AnyArray, scale: AnyArray | None, bias: AnyArray | None) -> AnyArray:
    return y * (1 if scale is None else scale) + (0 if bias is None else bias)


def sigmoid(z: AnyArray) -> AnyArray:
    if not isinstance(z, np.ndarray):
        return nn.sigmoid(z)
    small = np.exp(-abs(z))  # The exponent is never positive, so this cannot overflow.
    return np.where(z >= 0, 1, small) / (1 + small)


def _erf(z: AnyArray) -> AnyArray:
    return np.vectorize(math.erf, [z.dtype])(z) if isinstance(z, np.ndarray) else lax.erf(z)


def activate(z: AnyArray, name: str | None) -> AnyArray:
    """Applies the activation that an op's `activation` option names."""
    xp = namespace(z)
    return {
        None: lambda: z,
        "relu": lambda: z * (z > 0),
        "tanh": lambda: xp.tanh(z),
        "silu": lambda: z * sigmoid(z),
        "gelu": lambda: z / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
        "gelu_exact": lambda: z / 2 * (1 + _erf(z / math.sqrt(2))),
    }[name]()


def run_steps(
    step: Callable[..., tuple[AnyArray, State]],
    state: State,
    *sequences: AnyArray,
    reverse: bool = False,
) -> tuple[AnyArray, State]:
    """Runs a recurrence along axis 1. `step(state, *inputs)` returns the output and next state."""
    if namespace(sequences[0]) is jnp:

        def scan_step(state: State, inputs: list[Array]) -> tuple[State, AnyArray]:
            y, state = step(state, *inputs)
            return state, y

        inputs = [jnp.swapaxes(sequence, 0, 1) for sequence in sequences]
        state, y = lax.scan(scan_step, state, inputs, reverse=reverse)
        return y.swapaxes(0, 1), state
    outputs, order = [], slice(None, None, -1 if reverse else 1)
    for time in range(sequences[0].shape[1])[order]:
        y, state = step(state, *(sequence[:, time] for sequence in sequences))
        outputs.append(y)
    return np.stack(outputs[order], 1), state


def or_zeros(state: AnyArray | None, *shape: int) -> AnyArray:
    """Returns `state`, or zeros of this shape if there is none."""
    return np.zeros(shape) if state is None else state
