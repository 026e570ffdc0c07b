"""The spec of `reduce`."""

import functools
from types import ModuleType

import jax.numpy as jnp

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, normal
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Shape, Sizes, Tensor, Workload, array_types


def reduce(x: AnyArray, op: str, axis: int | Shape, *, keepdims: bool = False) -> AnyArray:
    return getattr(namespace(x), op)(x, axis, keepdims=keepdims)


def _random_case(d: Draw) -> Case:
    shape = (d.few(), d.size(), d.few())
    options = {"op": d.one_of(["sum", "mean", "max", "min"]), "keepdims": d.flag()}
    return Case([shape], {"axis": d.one_of([0, 1, -1, (0, 2), (1, 2)]), **options})


def _workload(dtype: str, shape: Shape, op: str = "sum", axis: int | Shape = -1) -> Workload:
    def pytorch(torch: ModuleType, x: Tensor) -> Tensor:
        return getattr(torch, {"max": "amax", "min": "amin"}.get(op, op))(x, axis)

    return Workload(
        f"{op} of {list(shape)} over {axis}",
        array_types(dtype, shape),
        functools.partial(rlx.reduce, op=op, axis=axis),
        functools.partial(getattr(jnp, op), axis=axis),
        pytorch,
        backward_reads_operands=op not in ("sum", "mean"),
    )


SPECS = [
    Spec(
        rlx.reduce,
        reference=reduce,
        cases={
            "small": Case([(4, 3, 5, 6)], {"op": "max", "axis": (-1, 1)}),
            "ragged": Case([(130, 5003)], {"op": "mean", "axis": 1}),
            "product": Case([(9, 7, 3)], {"op": "prod", "axis": (1, 2), "keepdims": True}),
            # The factors are near 1, so that 2,100 of them neither overflow nor vanish.
            "long product": Case(
                [(3, 2100)],
                {"op": "prod", "axis": 1},
                values=[1 + normal(3, 2100) / 64],
                tolerances={"float32": 1e-4},
            ),
            "columns": Case([(300, 20)], {"op": "sum", "axis": 0}),
            "ties": Case(
                [(6, 50, 9)], {"op": "min", "axis": (0, 2)}, values=[normal(6, 50, 9).round()]
            ),
        },
        random_case=_random_case,
        workload=_workload,
        sizes=Sizes(
            small={"shape": (64, 256)},
            cpu={"shape": (4096, 1024)},
            accelerator={"shape": (32768, 4096)},
            awkward=(
                {"shape": (8, 1025, 576), "op": "max", "axis": (0, 2)},
                {"shape": (4096, 100), "op": "prod"},
            ),
        ),
    )
]
