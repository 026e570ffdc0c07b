"""The spec of nearest-neighbour upsampling."""

from types import ModuleType

import jax
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case
from rlx_jax.bench.formulas import AnyArray
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Shape, Sizes, Tensor, Workload, array_types


def resize_nearest_2x(x: AnyArray, *, channel_axis: int = -1) -> AnyArray:
    for axis in {1, 2, 3} - {channel_axis % 4}:
        x = x.repeat(2, axis)
    return x


def _workload(dtype: str, shape: Shape) -> Workload:
    batch, height, width, channels = shape

    def stock(x: Array) -> Array:
        return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest")

    def pytorch(torch: ModuleType, x: Tensor) -> Tensor:
        return torch.nn.functional.interpolate(x.movedim(-1, 1), scale_factor=2).movedim(1, -1)

    types, ours = array_types(dtype, shape), rlx.resize_nearest_2x
    return Workload(str(list(shape)), types, ours, stock, pytorch, backward_reads_operands=False)


_AWKWARD = (1, 512, 512, 128), (2, 19, 25, 320), (4, 256, 256, 3)

SPECS = [
    Spec(
        rlx.resize_nearest_2x,
        reference=resize_nearest_2x,
        cases={
            "small": Case([(4, 2, 3, 5)]),
            "ragged": Case([(2, 19, 25, 130)]),
            "long lines": Case([(1, 3, 515, 3)]),
            "channels first": Case([(2, 6, 8, 16)], {"channel_axis": 1}),
        },
        random_case=lambda d: Case([(d.few(), d.few(), d.size(), d.size())]),
        workload=_workload,
        sizes=Sizes.of_shapes((2, 8, 8, 32), (2, 64, 64, 256), (16, 64, 64, 256), *_AWKWARD),
    )
]
