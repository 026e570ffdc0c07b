"""The specs of the state-space scans, whose stock form is a `lax.scan` over single steps."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case, normal
from rlx_jax.bench.formulas import AnyArray, namespace, or_zeros, run_steps
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, layer_workload

OutputAndState = tuple[AnyArray, AnyArray]

# References


def going_on(x: AnyArray, segment_ids: np.ndarray | None) -> AnyArray:
    """Returns which steps of `x` continue the segment of the step before."""
    ids = np.zeros(x.shape[:2]) if segment_ids is None else segment_ids
    return np.diff(ids, prepend=ids[:, :1]) == 0


def selective_scan(
    x: AnyArray,
    dt: AnyArray,
    a: AnyArray,
    b: AnyArray,
    c: AnyArray,
    *,
    initial_state: AnyArray | None = None,
    segment_ids: np.ndarray | None = None,
) -> OutputAndState:
    def step(h: AnyArray, *inputs: AnyArray) -> OutputAndState:
        x, dt, b, c, goes_on = inputs
        h = namespace(x).exp(dt[..., None] * a) * h * goes_on[:, None, None]
        h = h + (dt * x)[..., None] * b[:, None]
        return (h * c[:, None]).sum(-1), h

    state = or_zeros(initial_state, len(x), *a.shape)
    return run_steps(step, state, x, dt, b, c, going_on(x, segment_ids))


def mamba2(
    x: AnyArray,
    dt: AnyArray,
    a: AnyArray,
    b: AnyArray,
    c: AnyArray,
    *,
    initial_state: AnyArray | None = None,
    segment_ids: np.ndarray | None = None,
) -> OutputAndState:
    def step(s: AnyArray, *inputs: AnyArray) -> OutputAndState:
        x, dt, b, c, goes_on = inputs
        s = (namespace(x).exp(dt * a) * goes_on[:, None])[..., None, None] * s
        s = s + (dt[..., None] * x)[..., None] * b[:, :, None]
        return (s * c[:, :, None]).sum(-1), s

    b, c = (array.repeat(len(a) // array.shape[2], 2) for array in (b, c))
    state = or_zeros(initial_state, len(x), *x.shape[2:], b.shape[-1])
    return run_steps(step, state, x, dt, b, c, going_on(x, segment_ids))


def gated_delta_net(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    g: AnyArray,
    beta: AnyArray,
    *,
    initial_state: AnyArray | None = None,
    segment_ids: np.ndarray | None = None,
) -> OutputAndState:
    def step(s: AnyArray, *inputs: AnyArray) -> OutputAndState:
        q, k, v, g, beta, goes_on = inputs
        s = s * namespace(q).exp(g).reshape(*beta.shape, -1, 1) * goes_on[:, None, None, None]
        error = v - (s * k[..., None]).sum(-2)
        s = s + beta[..., None, None] * k[..., None] * error[..., None, :]
        return (s * q[..., None]).sum(-2) / math.sqrt(q.shape[-1]), s

    query, key = (array.repeat(value.shape[2] // array.shape[2], 2) for array in (query, key))
    state = or_zeros(initial_state, len(key), *key.shape[2:], value.shape[-1])
    return run_steps(step, state, query, key, value, g, beta, going_on(key, segment_ids))


# Cases


def mamba_case(x: Shape, b: Shape, state: Shape | None = None, **options: object) -> Case:
    """Returns a case of Mamba or Mamba-2, whose steps are positive and whose `a` is negative."""

    def call(f: Function, *operands: AnyArray) -> OutputAndState:
        x, dt, b, c, *initial, a = operands
        return f(x, dt, -2 * abs(a), b, c, initial_state=initial[0] if state else None)

    a = (x[2], b[2]) if len(x) == 3 else x[2:3]
    data = [x, x[:3], b, b] + ([state] if state else [])
    return layer_case(data, [a], options, call, values=[normal(*x), abs(normal(*x[:3]))])


def delta_case(
    shape: Shape,
    size: int,
    per_channel: bool = False,
    has_state: bool = True,
    key_heads: int | None = None,
    **options: object,
) -> Case:
    """Returns a case with unit keys, `g <= 0` and `0 <= beta <= 1`, which keep a state bounded."""
    shared = *shape[:2], key_heads or shape[2], shape[3]
    keys, g = normal(*shared, seed=1), -2 * abs(normal(*shape[: 3 + per_channel], seed=2))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    values = [normal(*shared), keys, normal(*shape[:3], size), g, np.cos(normal(*shape[:3])) ** 2]
    data = [value.shape for value in values] + [(shape[0], *shape[2:], size)] * has_state

    def call(f: Function, *operands: AnyArray) -> OutputAndState:
        return f(*operands[:5], initial_state=operands[5] if has_state else None)

    return layer_case(data, [], options, call, values)


def random_segments(d: Draw, shape: Shape) -> np.ndarray | None:
    return d.one_of([None, d.rng.integers(2, size=shape[:2]).cumsum(1) // 4])


def _random_selective_scan(d: Draw) -> Case:
    batch, steps, channels, size = d.few(), d.size() + 1, d.size(), d.few()
    ids = random_segments(d, (batch, steps))
    state = d.one_of([None, (batch, channels, size)])
    return mamba_case((batch, steps, channels), (batch, steps, size), state, segment_ids=ids)


def _random_mamba2(d: Draw) -> Case:
    x, size = (d.few(), d.size() + 1, d.few(), d.few()), d.few()
    state = d.one_of([None, (x[0], *x[2:], size)])
    return mamba_case(
        x, (*x[:2], d.one_of([1, x[2]]), size), state, segment_ids=random_segments(d, x)
    )


def _random_delta(d: Draw) -> Case:
    shape = d.few(), d.size() + 1, 2 * d.few(), 4
    key_heads, ids = d.one_of([None, 1, 2]), random_segments(d, shape)
    return delta_case(shape, d.few(), d.flag(), d.flag(), key_heads, segment_ids=ids)


# Workloads

Operand = tuple[Shape, Callable[[np.ndarray], np.ndarray]]
"""This is an operand's shape, and a function that makes normal values valid for it."""


def _stock_scan(step: Function, state: Shape, *sequences: Array) -> Array:
    """Scans along axis 1, with a state of float32 or wider, as every implementation in use has."""
    dtype = sequences[0].dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    steps = [sequence.swapaxes(0, 1).astype(wide) for sequence in sequences]
    _, y = lax.scan(lambda state, inputs: step(state, *inputs), jnp.zeros(state, wide), steps)
    return y.swapaxes(0, 1).astype(dtype)


def _scan_workload(
    dtype: str, op: Function, stock: Function, label: str, *operands: Operand
) -> Workload:
    def values() -> list[Array]:
        draw = np.random.default_rng(0).standard_normal
        return [jnp.asarray(valid(draw(shape, np.float32)), dtype) for shape, valid in operands]

    shapes = [shape for shape, _ in operands]
    workload = layer_workload(dtype, shapes, [], lambda *args: op(*args)[0], stock, label=label)
    return dataclasses.replace(workload, values=values)


def _small(values: np.ndarray) -> np.ndarray:
    return abs(values) / 10


def _negative(values: np.ndarray) -> np.ndarray:
    return -np.exp(values)


def _mamba_workload(
    dtype: str, op: Function, stock: Function, x: Shape, a: Shape, b: Shape
) -> Workload:
    operands = (x, np.positive), (x[:3], _small), (a, _negative), *[(b, np.positive)] * 2
    return _scan_workload(dtype, op, stock, f"{list(x)}, state {b[-1]}", *operands)


def _selective_scan_workload(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
        def step(h: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
            h = jnp.exp(dt[..., None] * a) * h + (dt * x)[..., None] * b[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        return _stock_scan(step, (len(x), *a.shape), x, dt, b, c)

    b = (*shape[:2], shape[3])
    return _mamba_workload(dtype, rlx.selective_scan, stock, shape[:3], shape[2:], b)


def _mamba2_workload(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
        def step(s: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
            s = jnp.exp(dt * a)[..., None, None] * s
            s = s + (dt[..., None] * x)[..., None] * b[:, :, None]
            return s, jnp.einsum("bhpn,bhn->bhp", s, c)

        return _stock_scan(step, (len(x), *shape[2:]), x, dt, b, c)

    return _mamba_workload(dtype, rlx.mamba2, stock, shape[:4], shape[2:3], (*shape[:3], shape[4]))


def _delta_workload(dtype: str, shape: Shape) -> Workload:
    def step(s: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
        s = s * jnp.exp(g)[..., None, None]
        error = beta[..., None] * (v - jnp.einsum("bhne,bhn->bhe", s, k))
        s = s + k[..., None] * error[..., None, :]
        return s, jnp.einsum("bhne,bhn->bhe", s, q) * shape[3] ** -0.5

    def unit(values: np.ndarray) -> np.ndarray:
        return values / np.linalg.norm(values, axis=-1, keepdims=True)

    stock = functools.partial(_stock_scan, step, (shape[0], *shape[2:], shape[3]))
    gates = (shape[:3], lambda g: -_small(g)), (shape[:3], lambda beta: 1 / (1 + np.exp(beta)))
    operands = (shape, unit), (shape, unit), (shape, np.positive), *gates
    return _scan_workload(dtype, rlx.gated_delta_net, stock, str(list(shape)), *operands)


_SEGMENTS = np.arange(150) // [[64], [47]]

SPECS = [
    Spec(
        rlx.selective_scan,
        reference=selective_scan,
        cases={
            "small": mamba_case((4, 5, 6), (4, 5, 3), (4, 6, 3)),
            "ragged": mamba_case((2, 150, 40), (2, 150, 5), segment_ids=_SEGMENTS),
            "wide": mamba_case((1, 9, 600), (1, 9, 16), (1, 600, 16)),
        },
        random_case=_random_selective_scan,
        workload=_selective_scan_workload,
        sizes=Sizes.of_shapes(
            (1, 100, 32, 4), (1, 2048, 512, 16), (4, 2048, 4096, 16), (2, 1000, 1000, 24)
        ),
    ),
    Spec(
        rlx.mamba2,
        reference=mamba2,
        cases={
            "small": mamba_case((4, 5, 2, 3), (4, 5, 2, 6), (4, 2, 3, 6)),
            "ragged": mamba_case(
                (2, 150, 3, 8), (2, 150, 1, 5), (2, 3, 8, 5), segment_ids=_SEGMENTS
            ),
            "two groups": mamba_case((1, 70, 4, 75), (1, 70, 2, 19)),
        },
        random_case=_random_mamba2,
        workload=_mamba2_workload,
        sizes=Sizes.of_shapes((1, 100, 2, 8, 8), (1, 2048, 8, 64, 64), (2, 2048, 32, 64, 128)),
    ),
    Spec(
        rlx.gated_delta_net,
        reference=gated_delta_net,
        cases={
            "small": delta_case((4, 5, 2, 6), 3),
            "ragged": delta_case(
                (2, 150, 4, 8), 8, has_state=False, key_heads=2, segment_ids=_SEGMENTS
            ),
            "a gate for each channel": delta_case((2, 37, 2, 8), 5, per_channel=True, key_heads=1),
        },
        random_case=_random_delta,
        workload=_delta_workload,
        sizes=Sizes.of_shapes((1, 100, 2, 8), (1, 2048, 8, 64), (2, 2048, 16, 128)),
    ),
]
