"""The specs of nearest-neighbour resizing."""

import functools
from types import ModuleType

import jax
import numpy as np
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw
from rlx_jax.bench.formulas import AnyArray
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Shape, Sizes, Tensor, Workload, array_types


def resize_nearest_2x(x: AnyArray, *, channel_axis: int = -1) -> AnyArray:
    for axis in {1, 2, 3} - {channel_axis % 4}:
        x = x.repeat(2, axis)
    return x


def interpolate_3d(x: AnyArray, size: Shape, *, channel_axis: int = -1) -> AnyArray:
    for axis, new in zip(sorted({1, 2, 3, 4} - {channel_axis % 5}), size, strict=True):
        x = x.take(np.arange(new) * x.shape[axis] // new, axis)
    return x


def _volume_workload(dtype: str, shape: Shape) -> Workload:
    """Every side is doubled, where `jax.image.resize` gives the same."""
    size = tuple(2 * side for side in shape[1:4])
    ours = functools.partial(rlx.interpolate_3d, size=size)
    stock = functools.partial(jax.image.resize, shape=(shape[0], *size, shape[4]), method="nearest")
    types = array_types(dtype, shape)
    return Workload(str(list(shape)), types, ours, stock, backward_reads_operands=False)


def _random_volume(d: Draw) -> Case:
    return Case([tuple(d.few() for _ in range(5))], {"size": (d.few(), d.few(), d.size())})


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
    ),
    Spec(
        rlx.interpolate_3d,
        reference=interpolate_3d,
        cases={
            "small": Case([(4, 2, 3, 5, 2)], {"size": (4, 5, 3)}),
            "ragged": Case([(2, 3, 2, 19, 7)], {"size": (23, 19, 30), "channel_axis": 1}),
        },
        random_case=_random_volume,
        workload=_volume_workload,
        sizes=Sizes.of_shapes((1, 4, 4, 4, 8), (1, 16, 32, 32, 64), (4, 32, 64, 64, 64)),
    ),
]
