"""The specs of the matmuls. A benchmark's shape is `(rows, depth, columns)`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, as_indices, layer_case
from rlx_jax.bench.formulas import AnyArray, activate, affine, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, layer_workload

# References


def fused_matmul_bias_act(
    x: AnyArray, kernel: AnyArray, bias: AnyArray | None = None, *, activation: str | None = None
) -> AnyArray:
    return activate(affine(x @ kernel, None, bias), activation)


def fused_matmul_residual(x: AnyArray, kernel: AnyArray, residual: AnyArray) -> AnyArray:
    return x @ kernel + residual


def lora_matmul(
    x: AnyArray, kernel: AnyArray, a: AnyArray, b: AnyArray, *, scale: float = 1.0
) -> AnyArray:
    return x @ (kernel + scale * a @ b)


def grouped_matmul(x: AnyArray, kernel: AnyArray, experts: AnyArray) -> AnyArray:
    return namespace(x).einsum("mk,mkn->mn", x, kernel[experts])


# Cases


def _residual_case(x: Shape, columns: int) -> Case:
    data, weights = [x, (*x[:-1], columns)], [(x[-1], columns)]
    return layer_case(data, weights, call=lambda f, x, residual, kernel: f(x, kernel, residual))


def _lora_case(x: Shape, columns: int, rank: int, scale: float) -> Case:
    return layer_case([x], [(x[-1], columns), (x[-1], rank), (rank, columns)], {"scale": scale})


def _grouped_case(x: Shape, kernel: Shape) -> Case:
    """Returns a case in which the last expert gets no row."""

    def call(f: Function, x: AnyArray, kernel: AnyArray) -> AnyArray:
        return f(x, kernel, as_indices(x[:, 0], len(kernel) - 1))

    return layer_case([x], [kernel], call=call)


def _random_bias_act(d: Draw) -> Case:
    activation, x, columns = d.activation(), d.rows(), d.size()
    return layer_case([x], [(x[-1], columns), (columns,)], {"activation": activation})


# Workloads


def flax_dense(x: Array, kernel: Array, bias: Array) -> Any:
    return nn.Dense(len(bias)).apply({"params": {"kernel": kernel, "bias": bias}}, x)


def _bias_act_workload(dtype: str, shape: Shape) -> Workload:
    return layer_workload(
        dtype,
        [shape[:2]],
        [shape[1:], shape[2:]],
        functools.partial(rlx.fused_matmul_bias_act, activation="silu"),
        lambda *operands: nn.silu(flax_dense(*operands)),
        lambda torch, x, kernel, bias: torch.nn.functional.silu(torch.addmm(bias, x, kernel)),
    )


def _residual_workload(dtype: str, shape: Shape) -> Workload:
    return layer_workload(
        dtype,
        [shape[:2], shape[::2]],
        [shape[1:]],
        lambda x, residual, kernel: rlx.fused_matmul_residual(x, kernel, residual),
        lambda x, residual, kernel: x @ kernel + residual,
    )


def _lora_workload(dtype: str, shape: Shape) -> Workload:
    return layer_workload(
        dtype,
        [shape[:2]],
        [shape[1:], (shape[1], 16), (16, shape[2])],
        functools.partial(rlx.lora_matmul, scale=2.0),
        lambda x, kernel, a, b: x @ kernel + 2 * (x @ a) @ b,
    )


def _grouped_workload(dtype: str, shape: Shape) -> Workload:
    count = 8
    experts = np.random.default_rng(0).integers(count, size=shape[0], dtype=np.int32)

    def stock(x: Array, kernel: Array) -> Array:
        order = jnp.argsort(experts)
        lengths = jnp.bincount(experts, length=count).astype(jnp.int32)
        return lax.ragged_dot(x[order], kernel, lengths)[jnp.argsort(order)]

    ours = functools.partial(rlx.grouped_matmul, experts=experts)
    return layer_workload(dtype, [shape[:2]], [(count, *shape[1:])], ours, stock)


_SHAPES = (64, 32, 48), (2048, 512, 1024), (16384, 4096, 4096)

SPECS = [
    Spec(
        rlx.fused_matmul_bias_act,
        reference=fused_matmul_bias_act,
        cases={
            "small": layer_case([(4, 3, 8)], [(8, 10), (10,)], {"activation": "silu"}),
            "ragged": layer_case([(270, 136)], [(136, 200), (200,)], {"activation": "gelu"}),
            "tanh": layer_case([(9,)], [(9, 5)], {"activation": "tanh"}),
            "no activation": layer_case([(5, 9)], [(9, 5), (5,)]),
        },
        random_case=_random_bias_act,
        workload=_bias_act_workload,
        sizes=Sizes.of_shapes(*_SHAPES, (1000, 576, 1536)),
    ),
    Spec(
        rlx.fused_matmul_residual,
        reference=fused_matmul_residual,
        cases={"small": _residual_case((4, 3, 8), 10), "ragged": _residual_case((270, 136), 200)},
        random_case=lambda d: _residual_case(d.rows(), d.size()),
        workload=_residual_workload,
        sizes=Sizes.of_shapes(*_SHAPES),
    ),
    Spec(
        rlx.lora_matmul,
        reference=lora_matmul,
        cases={
            "small": _lora_case((4, 3, 8), 10, rank=2, scale=0.75),
            "ragged": _lora_case((270, 136), 200, rank=5, scale=0.75),
        },
        random_case=lambda d: _lora_case(d.rows(), d.size(), rank=d.few(), scale=0.5),
        workload=_lora_workload,
        sizes=Sizes.of_shapes(*_SHAPES),
    ),
    Spec(
        rlx.grouped_matmul,
        reference=grouped_matmul,
        cases={
            "small": _grouped_case((12, 8), (4, 8, 10)),
            "ragged": _grouped_case((300, 20), (9, 20, 7)),
        },
        random_case=lambda d: _grouped_case((d.size(), 5), (d.few() + 1, 5, d.size())),
        workload=_grouped_workload,
        sizes=Sizes.of_shapes((64, 32, 48), (1024, 256, 512), (4096, 1024, 2048)),
    ),
]
