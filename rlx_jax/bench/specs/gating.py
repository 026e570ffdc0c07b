"""The specs of SwiGLU and the gated residual."""

import dataclasses

from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Shape, Sizes, Workload, array_types, layer_workload


def swiglu(gate: AnyArray, up: AnyArray) -> AnyArray:
    return gate / (1 + namespace(gate).exp(-gate)) * up


def gated_residual(x: AnyArray, y: AnyArray, gate: AnyArray) -> AnyArray:
    return x + gate * y


def _random_gated_residual(d: Draw) -> Case:
    shape = d.rows()
    return Case([shape, shape, shape[d.flag() :]])


def _geglu(gate: Array, up: Array) -> Array:
    return nn.gelu(gate) * up


def _swiglu_workload(dtype: str, shape: Shape, geglu: bool = False) -> Workload:
    if geglu:  # The kernel for other gates has no public function, so it is compiled here.
        types = array_types(dtype, shape, shape)
        return Workload(f"{list(shape)}, as GeGLU", types, rlx.fuse(_geglu), _geglu)
    return Workload(
        str(list(shape)),
        array_types(dtype, shape, shape),
        rlx.swiglu,
        lambda gate, up: nn.silu(gate) * up,
        lambda torch, gate, up: torch.nn.functional.silu(gate) * up,
    )


def _gated_residual_workload(dtype: str, shape: Shape) -> Workload:
    data = [shape, shape, (shape[0], 1, shape[2])]
    return layer_workload(dtype, data, [], rlx.gated_residual, gated_residual)


SPECS = [
    Spec(
        rlx.swiglu,
        reference=swiglu,
        cases={"small": Case([(4, 3, 10)] * 2), "ragged": Case([(5, 5003)] * 2)},
        random_case=lambda d: Case([d.rows()] * 2),
        workload=_swiglu_workload,
        sizes=dataclasses.replace(
            Sizes.of_shapes((16, 256), (2048, 1536), (8192, 14336)),
            awkward=({"shape": (8192, 14336), "geglu": True},),
        ),
    ),
    Spec(
        rlx.gated_residual,
        reference=gated_residual,
        cases={
            "small": Case([(4, 3, 10), (4, 3, 10), (4, 1, 10)]),
            "ragged": Case([(30, 7), (30, 7), (7,)], wide_weights=True),
        },
        random_case=_random_gated_residual,
        workload=_gated_residual_workload,
        sizes=Sizes.of_shapes((2, 16, 128), (4, 1024, 1024), (32, 1024, 3072)),
    ),
]
