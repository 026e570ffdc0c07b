"""The specs of batch norm with stored statistics, and of layer norm over an image's channels."""

import rlx_jax as rlx
from rlx_jax.bench.case import Case
from rlx_jax.bench.formulas import AnyArray, affine, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Shape, Sizes


def batch_norm_inference(
    x: AnyArray,
    scale: AnyArray | None,
    bias: AnyArray | None,
    mean: AnyArray,
    var: AnyArray,
    *,
    epsilon: float = 1e-5,
) -> AnyArray:
    return affine((x - mean) / (var + epsilon) ** 0.5, scale, bias)


def layer_norm_2d(
    x: AnyArray,
    scale: AnyArray | None = None,
    bias: AnyArray | None = None,
    *,
    epsilon: float = 1e-6,
    channel_axis: int = -1,
) -> AnyArray:
    xp = namespace(x)
    x = xp.moveaxis(x, channel_axis, -1)
    y = (x - x.mean(-1, keepdims=True)) / (x.var(-1, keepdims=True) + epsilon) ** 0.5
    return xp.moveaxis(affine(y, scale, bias), -1, channel_axis)


def _stored_case(x: Shape, *, has_weights: bool = True) -> Case:
    shapes = [x, *[x[-1:] if has_weights else None] * 2, x[-1:], x[-1:]]
    return Case(shapes, {"epsilon": 0.5}, adapt=lambda f: lambda *a: f(*a[:4], abs(a[4])))


_SIZES = Sizes.of_shapes((2, 8, 8, 32), (8, 56, 56, 96), (128, 56, 56, 256))

SPECS = [
    Spec(
        rlx.batch_norm_inference,
        reference=batch_norm_inference,
        cases={
            "small": _stored_case((4, 3, 10)),
            "ragged": _stored_case((130, 53), has_weights=False),
        },
        random_case=lambda d: _stored_case(d.rows(), has_weights=d.flag()),
        sizes=_SIZES,
    ),
    Spec(
        rlx.layer_norm_2d,
        reference=layer_norm_2d,
        cases={
            "small": Case([(4, 2, 3, 10), (10,), (10,)]),
            "ragged": Case([(2, 37, 5, 9), (37,), (37,)], {"channel_axis": 1}),
        },
        random_case=lambda d: Case([(d.few(), d.few(), d.few(), d.size() + 2)]),
        sizes=_SIZES,
    ),
]
