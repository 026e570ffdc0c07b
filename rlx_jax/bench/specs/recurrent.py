"""The specs of the recurrent layers, whose stock form is Flax's cells."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case
from rlx_jax.bench.formulas import (
    AnyArray,
    activate,
    affine,
    namespace,
    or_zeros,
    run_steps,
    sigmoid,
)
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, layer_workload

Pair = tuple[AnyArray, AnyArray]

# References


def _run(step: Function, state: Any, x: AnyArray, reverse: bool, lengths: np.ndarray | None) -> Any:
    """Runs the steps. With lengths, it runs each sequence by itself, without its padding."""
    if lengths is None:
        return run_steps(step, state, x, reverse=reverse)
    xp, results = namespace(x), []
    for row, length in enumerate(lengths):
        own = jax.tree.map(lambda part, row=row: part[row : row + 1], state)
        y, last = run_steps(step, own, x[row : row + 1, :length], reverse=reverse)
        results.append((xp.pad(y, [(0, 0), (0, x.shape[1] - length), (0, 0)]), last))
    return jax.tree.map(lambda *parts: xp.concatenate(parts), *results)


def lstm(
    x: AnyArray,
    input_kernel: AnyArray,
    recurrent_kernel: AnyArray,
    bias: AnyArray | None = None,
    *,
    initial_state: Pair | None = None,
    reverse: bool = False,
    seq_lengths: np.ndarray | None = None,
) -> tuple[AnyArray, Pair]:
    def step(state: Pair, x: AnyArray) -> tuple[AnyArray, Pair]:
        xp, (c, h) = namespace(x), state
        i, f, g, o = xp.split(affine(x @ input_kernel + h @ recurrent_kernel, None, bias), 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * xp.tanh(g)
        h = sigmoid(o) * xp.tanh(c)
        return h, (c, h)

    zeros = np.zeros((len(x), len(recurrent_kernel)))
    return _run(step, initial_state or (zeros, zeros), x, reverse, seq_lengths)


def gru(
    x: AnyArray,
    input_kernel: AnyArray,
    recurrent_kernel: AnyArray,
    bias: AnyArray | None = None,
    recurrent_bias: AnyArray | None = None,
    *,
    initial_state: AnyArray | None = None,
    reverse: bool = False,
    seq_lengths: np.ndarray | None = None,
) -> Pair:
    def step(h: AnyArray, x: AnyArray) -> Pair:
        xp = namespace(x)
        u = xp.split(affine(x @ input_kernel, None, bias), 3, -1)
        v = xp.split(affine(h @ recurrent_kernel, None, recurrent_bias), 3, -1)
        r, z = sigmoid(u[0] + v[0]), sigmoid(u[1] + v[1])
        h = z * h + (1 - z) * xp.tanh(u[2] + r * v[2])
        return h, h

    state = or_zeros(initial_state, len(x), len(recurrent_kernel))
    return _run(step, state, x, reverse, seq_lengths)


def rnn(
    x: AnyArray,
    input_kernel: AnyArray,
    recurrent_kernel: AnyArray,
    bias: AnyArray | None = None,
    *,
    activation: str = "tanh",
    initial_state: AnyArray | None = None,
    reverse: bool = False,
    seq_lengths: np.ndarray | None = None,
) -> Pair:
    def step(h: AnyArray, x: AnyArray) -> Pair:
        h = activate(affine(x @ input_kernel + h @ recurrent_kernel, None, bias), activation)
        return h, h

    state = or_zeros(initial_state, len(x), len(recurrent_kernel))
    return _run(step, state, x, reverse, seq_lengths)


# Cases


def _weights(gates: int, inputs: int, size: int, biases: int) -> list[Shape]:
    return [(inputs, gates * size), (size, gates * size), *[(gates * size,)] * biases]


def _cases(gates: int, states: int = 1, biases: int = 1, **options: object) -> dict[str, Case]:
    """Returns a small case with biases and a state, and a padded one in reverse with neither."""

    def call(f: Function, x: AnyArray, *others: AnyArray) -> object:
        return f(x, *others[states:], initial_state=others[:states] if states > 1 else others[0])

    options |= {"reverse": True, "seq_lengths": np.array([37, 11])}
    data = [(4, 3, 5), *[(4, 6)] * states]
    return {
        "small": layer_case(data, _weights(gates, 5, 6, biases), call=call),
        "ragged": layer_case([(2, 37, 9)], _weights(gates, 9, 20, 0), options),
    }


def _random_case(gates: int, d: Draw) -> Case:
    x, size = (d.few(), d.few() + 1, d.size()), d.size()
    options = {"reverse": d.flag(), "seq_lengths": d.one_of([None, d.rng.integers(1, x[1], x[0])])}
    return layer_case([x], _weights(gates, x[2], size, d.flag()), options)


# Workloads


def _workload(name: str, dtype: str, shape: Shape) -> Workload:
    # Flax keeps each gate's weights apart, and a bias with only one of the gate's two kernels.
    cell, gates, biased = {
        "lstm": (nn.OptimizedLSTMCell, "ifgo", "h"),
        "gru": (nn.GRUCell, "rzn", "i"),
        "rnn": (nn.SimpleCell, [""], "i"),
    }[name]
    size = shape[2]

    def stock(x: Array, *weights: Array) -> Any:
        params, zeros = {}, jnp.zeros((len(x), size), x.dtype)
        for gate, *own, bias in zip(
            gates, *(jnp.split(w, len(gates), -1) for w in weights), strict=True
        ):
            params |= {side + gate: {"kernel": k} for side, k in zip("ih", own, strict=True)}
            params[biased + gate]["bias"] = bias
        if name == "gru":
            params["hn"]["bias"] = zeros[0]
        state = (zeros, zeros) if name == "lstm" else zeros
        return nn.RNN(cell(size)).apply({"params": {"cell": params}}, x, initial_carry=state)

    def ours(*operands: Array) -> Array:
        return getattr(rlx, name)(*operands)[0]

    weights = _weights(len(gates), size, size, biases=1)
    return layer_workload(dtype, [shape], weights, ours, stock, label=str(list(shape)))


_SIZES = Sizes.of_shapes((2, 16, 16), (16, 128, 256), (64, 512, 1024))

SPECS = [
    Spec(
        rlx.lstm,
        reference=lstm,
        cases=_cases(gates=4, states=2),
        random_case=functools.partial(_random_case, 4),
        workload=functools.partial(_workload, "lstm"),
        sizes=_SIZES,
    ),
    Spec(
        rlx.gru,
        reference=gru,
        cases=_cases(gates=3, biases=2),
        random_case=functools.partial(_random_case, 3),
        workload=functools.partial(_workload, "gru"),
        sizes=_SIZES,
    ),
    Spec(
        rlx.rnn,
        reference=rnn,
        cases=_cases(gates=1, activation="relu"),
        random_case=functools.partial(_random_case, 1),
        workload=functools.partial(_workload, "rnn"),
        sizes=_SIZES,
    ),
]
