"""The specs of the elementwise ops."""

import numpy as np
from jax import lax

import rlx_jax as rlx
from rlx_jax.bench.case import Case, layer_case
from rlx_jax.bench.formulas import AnyArray, namespace, widen
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, layer_workload


def spline_activation(
    x: AnyArray, coefficients: AnyArray, *, grid_min: float = -1.0, grid_max: float = 1.0
) -> AnyArray:
    centres, spacing = np.linspace(grid_min, grid_max, coefficients.shape[1], retstep=True)
    offsets = (x[..., None] - centres.astype(x.dtype)) / float(spacing)
    return (coefficients * namespace(x).exp(-(offsets**2))).sum(-1)


def complex_norm_sq(z: AnyArray) -> AnyArray:
    return (z * z.conj()).real


def spline_case(x: Shape, bumps: int, **options: float) -> Case:
    return layer_case([x], [(x[-1], bumps)], options)


def _spline_workload(dtype: str, shape: Shape) -> Workload:
    weights = [(shape[-1], 8)]
    return layer_workload(dtype, [shape], weights, rlx.spline_activation, spline_activation)


def _complex_case(shape: Shape) -> Case:
    def adapt(f: Function) -> Function:
        def run(real: AnyArray, imaginary: AnyArray) -> AnyArray:
            is_numpy = namespace(real, imaginary) is np
            return f(
                real + 1j * imaginary if is_numpy else lax.complex(widen(real), widen(imaginary))
            )

        return run

    return Case([shape, shape], adapt=adapt)


SPECS = [
    Spec(
        rlx.spline_activation,
        reference=spline_activation,
        cases={
            "small": spline_case((4, 3, 10), 5),
            "ragged": spline_case((300, 37), 19, grid_min=-2.0, grid_max=2.5),
        },
        random_case=lambda d: spline_case(d.rows(), d.few() + 1),
        workload=_spline_workload,
        sizes=Sizes.of_shapes((16, 32), (4096, 512), (32768, 4096)),
    ),
    Spec(
        rlx.complex_norm_sq,
        reference=complex_norm_sq,
        cases={"small": _complex_case((4, 3, 10)), "ragged": _complex_case((13, 503))},
        random_case=lambda d: _complex_case(d.rows()),
        sizes=Sizes.of_shapes((16, 32), (2048, 1024), (32768, 4096)),
        widens_result=True,
    ),
]
