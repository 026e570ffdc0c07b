"""The specs of the norms that add a residual first, and of the adaptive norm."""

import functools
from types import ModuleType
from typing import Any

from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.specs import norms
from rlx_jax.bench.workload import Function, Shape, Sizes, Tensor, Workload, array_types

# References


def residual_rms_norm(
    x: AnyArray, residual: AnyArray, *weights: AnyArray | None, epsilon: float = 1e-6
) -> tuple[AnyArray, AnyArray]:
    return norms.rms_norm(x + residual, *weights, epsilon=epsilon), x + residual


def residual_layer_norm(
    x: AnyArray, residual: AnyArray, *weights: AnyArray | None, epsilon: float = 1e-6
) -> tuple[AnyArray, AnyArray]:
    return norms.layer_norm(x + residual, *weights, epsilon=epsilon), x + residual


def ada_layer_norm(
    x: AnyArray, scale: AnyArray, shift: AnyArray, *, epsilon: float = 1e-6, rms: bool = False
) -> AnyArray:
    return (norms.rms_norm if rms else norms.layer_norm)(x, epsilon=epsilon) * (1 + scale) + shift


# Cases


def residual_case(shape: Shape, bias: bool = True) -> Case:
    """Returns a coarse case, because the op rounds `x + residual` and the reference does not."""

    def stack_results(f: Function) -> Function:
        def run(*operands: AnyArray | None) -> AnyArray:
            results = f(*operands)
            return namespace(results[0]).stack(results, -1)

        return run

    shapes = (shape, shape, shape[-1:], shape[-1:] if bias else None)
    return Case(shapes, adapt=stack_results, coarse=True)


def _random_residual(d: Draw) -> Case:
    return residual_case(d.rows(), d.flag())


def _random_adaptive(d: Draw) -> Case:
    shape = d.rows()
    weights = [(*(d.one_of([1, n]) for n in shape[:-1]), shape[-1]) for _ in range(2)]
    return Case((shape, *weights), {"rms": d.flag(), "epsilon": 0.01})


_RESIDUALS = {"small": residual_case((4, 3, 24)), "ragged": residual_case((300, 1000), bias=False)}

# Workloads


def _residual_workload(name: str, dtype: str, shape: Shape) -> Workload:
    layer, weights = (nn.RMSNorm, 1) if name == "rms_norm" else (nn.LayerNorm, 2)

    def stock(x: Array, residual: Array, *weights: Array) -> tuple[Array, Array]:
        return norms.flax_norm(layer, x + residual, *weights), x + residual

    def pytorch(
        torch: ModuleType, x: Tensor, residual: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        total, norm = x + residual, getattr(torch.nn.functional, name)
        return norm(total, shape[-1:], *(w.to(x.dtype) for w in weights), eps=1e-6), total

    types = norms.norm_types(dtype, shape, weights)
    return Workload(
        str(list(shape)), (types[0], *types), getattr(rlx, f"residual_{name}"), stock, pytorch
    )


def _adaptive_workload(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, scale: Array, shift: Array) -> Array:
        y: Any = nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)
        return y * (1 + scale) + shift

    def pytorch(torch: ModuleType, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return torch.nn.functional.layer_norm(x, shape[-1:], eps=1e-6) * (1 + scale) + shift

    weight = (shape[0], 1, shape[2])
    types = array_types(dtype, shape, weight, weight)
    return Workload(str(list(shape)), types, rlx.ada_layer_norm, stock, pytorch)


_RESIDUAL_SIZES = Sizes.of_shapes((64, 256), (4096, 1024), (32768, 4096), (1025, 576), (4096, 8192))

SPECS = [
    Spec(
        rlx.residual_rms_norm,
        reference=residual_rms_norm,
        cases=_RESIDUALS | {"width 20000": residual_case((2, 20000))},
        random_case=_random_residual,
        tiny=norms.TINY_ROWS,
        workload=functools.partial(_residual_workload, "rms_norm"),
        sizes=_RESIDUAL_SIZES,
    ),
    Spec(
        rlx.residual_layer_norm,
        reference=residual_layer_norm,
        cases=_RESIDUALS,
        random_case=_random_residual,
        tiny=norms.TINY_WIDE_ROWS,
        workload=functools.partial(_residual_workload, "layer_norm"),
        sizes=_RESIDUAL_SIZES,
    ),
    Spec(
        rlx.ada_layer_norm,
        reference=ada_layer_norm,
        cases={
            "small": Case([(4, 3, 24), (4, 1, 24), (4, 1, 24)]),
            "ragged": Case([(300, 1000), (1000,), (1000,)]),
            "width 1152": Case(
                [(2, 40, 1152), (2, 1, 1152), (1152,)], {"rms": True}, wide_weights=True
            ),
            "for each token": Case([(2, 3, 16), (1, 3, 16), (2, 1, 1)]),
        },
        random_case=_random_adaptive,
        workload=_adaptive_workload,
        sizes=Sizes.of_shapes((2, 16, 128), (4, 1024, 1024), (32, 1024, 3072), (2, 333, 1152)),
    ),
]
