"""Recurrences, against a `lax.scan` over single steps or Flax's cells."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.bench.workloads.workload import Family, Function, Shape, Workload, layer, sizes


def _scanned(step: Function, state: Shape, *sequences: Array) -> Array:
    """The state is float32 or wider, as in every implementation in use."""
    dtype = sequences[0].dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    steps = [sequence.swapaxes(0, 1).astype(wide) for sequence in sequences]
    _, y = lax.scan(lambda state, inputs: step(state, *inputs), jnp.zeros(state, wide), steps)
    return y.swapaxes(0, 1).astype(dtype)


def _scan(dtype: str, op: Function, stock: Function, label: str, *draws: Any) -> Workload:
    """Each of `draws` is a shape, and a function of normal values that makes them valid."""

    def values() -> list[Array]:
        normal = np.random.default_rng(0).standard_normal
        return [jnp.asarray(valid(normal(shape, np.float32)), dtype) for shape, valid in draws]

    shapes = [shape for shape, _ in draws]
    workload = layer(dtype, shapes, [], lambda *operands: op(*operands)[0], stock, label=label)
    return dataclasses.replace(workload, values=values)


def _small(values: np.ndarray) -> np.ndarray:
    return abs(values) / 10


def _negative(values: np.ndarray) -> np.ndarray:
    return -np.exp(values)


def _mamba(dtype: str, op: Function, stock: Function, *shapes: Shape) -> Workload:
    x, a, b = shapes
    draws = (x, np.positive), (x[:3], _small), (a, _negative), (b, np.positive), (b, np.positive)
    return _scan(dtype, op, stock, f"{list(x)}, state {b[-1]}", *draws)


def _selective_scan(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
        def step(h: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
            h = jnp.exp(dt[..., None] * a) * h + (dt * x)[..., None] * b[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        return _scanned(step, (len(x), *a.shape), x, dt, b, c)

    return _mamba(dtype, rlx.selective_scan, stock, shape[:3], shape[2:], (*shape[:2], shape[3]))


def _mamba2(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
        def step(s: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
            s = (
                jnp.exp(dt * a)[..., None, None] * s
                + (dt[..., None] * x)[..., None] * b[:, :, None]
            )
            return s, jnp.einsum("bhpn,bhn->bhp", s, c)

        return _scanned(step, (len(x), *shape[2:]), x, dt, b, c)

    return _mamba(dtype, rlx.mamba2, stock, shape[:4], shape[2:3], (*shape[:3], shape[4]))


def _gated_delta_net(dtype: str, shape: Shape) -> Workload:
    def step(s: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
        s = s * jnp.exp(g)[..., None, None]
        error = beta[..., None] * (v - jnp.einsum("bhne,bhn->bhe", s, k))
        s = s + k[..., None] * error[..., None, :]
        return s, jnp.einsum("bhne,bhn->bhe", s, q) * shape[3] ** -0.5

    def unit(values: np.ndarray) -> np.ndarray:
        return values / np.linalg.norm(values, axis=-1, keepdims=True)

    stock = functools.partial(_scanned, step, (shape[0], *shape[2:], shape[3]))
    gates = (shape[:3], lambda g: -_small(g)), (shape[:3], lambda beta: 1 / (1 + np.exp(beta)))
    draws = (shape, unit), (shape, unit), (shape, np.positive), *gates
    return _scan(dtype, rlx.gated_delta_net, stock, str(list(shape)), *draws)


def _cell(name: str, dtype: str, shape: Shape) -> Workload:
    """Flax keeps each gate's weights apart, and a bias with one of its two kernels."""
    cell, gates, biased = {
        "lstm": (nn.OptimizedLSTMCell, "ifgo", "h"),
        "gru": (nn.GRUCell, "rzn", "i"),
        "rnn": (nn.SimpleCell, [""], "i"),
    }[name]
    size, width = shape[2], shape[2] * len(gates)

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

    weights = [(size, width), (size, width), (width,)]
    return layer(dtype, [shape], weights, ours, stock, label=str(list(shape)))


_CELL = sizes((2, 16, 16), (16, 128, 256), (64, 512, 1024))

FAMILIES = {
    "selective_scan": Family(
        _selective_scan,
        **sizes((1, 100, 32, 4), (1, 2048, 512, 16), (4, 2048, 4096, 16), (2, 1000, 1000, 24)),
    ),
    "mamba2": Family(
        _mamba2, **sizes((1, 100, 2, 8, 8), (1, 2048, 8, 64, 64), (2, 2048, 32, 64, 128))
    ),
    "gated_delta_net": Family(
        _gated_delta_net, **sizes((1, 100, 2, 8), (1, 2048, 8, 64), (2, 2048, 16, 128))
    ),
    **{name: Family(functools.partial(_cell, name), **_CELL) for name in ("lstm", "gru", "rnn")},
}
