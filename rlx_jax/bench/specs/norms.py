"""The specs of RMSNorm, LayerNorm and GroupNorm."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

from flax import linen as nn
from jax import Array, ShapeDtypeStruct

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw
from rlx_jax.bench.formulas import AnyArray, activate, affine, namespace
from rlx_jax.bench.spec import Spec, Tiny
from rlx_jax.bench.workload import Shape, Sizes, Tensor, Workload, add_epilogue, array_types

# References


def rms_norm(
    x: AnyArray,
    scale: AnyArray | None = None,
    bias: AnyArray | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
) -> AnyArray:
    y = x / namespace(x).sqrt((x * x).mean(-1, keepdims=True) + epsilon)
    return affine(y, None if scale is None else scale + scale_offset, bias)


def layer_norm(
    x: AnyArray,
    scale: AnyArray | None = None,
    bias: AnyArray | None = None,
    *,
    epsilon: float = 1e-6,
) -> AnyArray:
    return rms_norm(x - x.mean(-1, keepdims=True), scale, bias, epsilon=epsilon)


def group_norm(
    x: AnyArray,
    scale: AnyArray | None = None,
    bias: AnyArray | None = None,
    *,
    num_groups: int = 32,
    epsilon: float = 1e-6,
    activation: str | None = None,
    channel_axis: int = -1,
) -> AnyArray:
    xp = namespace(x)
    first = xp.moveaxis(x, channel_axis, 1)
    y = layer_norm(first.reshape(len(x), num_groups, -1), epsilon=epsilon).reshape(first.shape)
    z = activate(affine(xp.moveaxis(y, 1, -1), scale, bias), activation)
    return xp.moveaxis(z, -1, channel_axis)


# Cases


def norm_case(
    shape: Shape, scale: bool = True, bias: bool = True, wide_weights: bool = False, **options: Any
) -> Case:
    features = (shape[options.get("channel_axis", -1)],)
    shapes = (shape, features if scale else None, features if bias else None)
    return Case(shapes, options, wide_weights=wide_weights)


def _random_rows(d: Draw) -> Case:
    return norm_case(d.rows(), d.flag(), d.flag(), d.flag(), epsilon=d.one_of([1e-3, 0.5]))


def _random_groups(d: Draw) -> Case:
    groups, pixels = d.few(), [d.few() + 1 for _ in range(d.one_of([1, 2, 3]))]
    shape, activation = (d.few(), *pixels, groups * (d.few() + 1)), d.activation()
    return norm_case(
        shape, d.flag(), d.flag(), num_groups=groups, activation=activation, epsilon=0.01
    )


_ROWS = {
    "small": norm_case((4, 3, 24), epsilon=0.1),
    "ragged": norm_case((1025, 1000), wide_weights=True),
    "one row, no weights": norm_case((128,), scale=False, bias=False),
    "width 576": norm_case((2, 37, 576), bias=False, wide_weights=True),
    "width 1280": norm_case((9, 1280), scale=False),
    "width 131073": norm_case((3, 131073)),
}
_NARROW, _WIDE = Tiny((3, 200), "bfloat16"), Tiny((2, 4300), "float32")
TINY_WIDE_ROWS = {"usual": _WIDE, "narrow": _NARROW}
TINY_ROWS = {"usual": _NARROW, "wide": _WIDE, "no padding": Tiny((1, 2, 256), "float16")}

# Workloads


def norm_types(dtype: str, shape: Shape, weights: int) -> tuple[ShapeDtypeStruct, ...]:
    """Returns the operands' types. The weights are float32, as in mixed-precision training."""
    return array_types(dtype, shape) + array_types("float32", shape[-1:]) * weights


def flax_norm(layer: type[nn.Module], x: Array, *weights: Array) -> Any:
    """Applies a Flax norm that has these weights, and that returns the dtype of `x`."""
    params: dict[str, Array] = dict(zip(("scale", "bias"), weights, strict=False))
    options: dict[str, Any] = {"dtype": x.dtype}
    return layer(**options).apply({"params": params}, x)


def _rms_norm_workload(dtype: str, shape: Shape) -> Workload:
    def pytorch(torch: ModuleType, x: Tensor, scale: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, shape[-1:], scale.to(x.dtype), 1e-6)

    stock = functools.partial(flax_norm, nn.RMSNorm)
    return Workload(str(list(shape)), norm_types(dtype, shape, 1), rlx.rms_norm, stock, pytorch)


def _layer_norm_workload(dtype: str, shape: Shape, epilogue: bool = False) -> Workload:
    if epilogue:
        return add_epilogue(_layer_norm_workload(dtype, shape))

    def pytorch(torch: ModuleType, x: Tensor, *weights: Tensor) -> Tensor:
        return torch.nn.functional.layer_norm(
            x, shape[-1:], *(w.to(x.dtype) for w in weights), 1e-6
        )

    stock = functools.partial(flax_norm, nn.LayerNorm)
    return Workload(str(list(shape)), norm_types(dtype, shape, 2), rlx.layer_norm, stock, pytorch)


def _group_norm_workload(dtype: str, shape: Shape, activation: str | None = None) -> Workload:
    def stock(*operands: Array) -> Array:
        y = flax_norm(nn.GroupNorm, *operands)
        return getattr(nn, activation)(y) if activation else y

    def pytorch(torch: ModuleType, x: Tensor, *weights: Tensor) -> Tensor:
        functional = torch.nn.functional
        y = functional.group_norm(x.movedim(-1, 1), 32, *(w.to(x.dtype) for w in weights), 1e-6)
        return (getattr(functional, activation)(y) if activation else y).movedim(1, -1)

    label = f"{list(shape)} + {activation}" if activation else str(list(shape))
    ours = functools.partial(rlx.group_norm, activation=activation)
    return Workload(label, norm_types(dtype, shape, 2), ours, stock, pytorch)


_AWKWARD_ROWS = (8, 2048, 576), (1025, 1280), (8192, 8192), (4096, 16384), (64, 131073)
_ROW_SIZES = Sizes.of_shapes((64, 256), (4096, 1024), (32768, 4096), *_AWKWARD_ROWS)
_WIDE_EPILOGUE = {"shape": (1025, 9000), "epilogue": True}  # Such a row is read in pieces.

SPECS = [
    Spec(
        rlx.rms_norm,
        reference=rms_norm,
        cases=_ROWS | {"offset": norm_case((5, 256), bias=False, scale_offset=1.0)},
        random_case=_random_rows,
        tiny=TINY_WIDE_ROWS,
        workload=_rms_norm_workload,
        sizes=_ROW_SIZES,
    ),
    Spec(
        rlx.layer_norm,
        reference=layer_norm,
        cases=_ROWS,
        random_case=_random_rows,
        tiny=TINY_ROWS,
        workload=_layer_norm_workload,
        sizes=dataclasses.replace(_ROW_SIZES, awkward=(*_ROW_SIZES.awkward, _WIDE_EPILOGUE)),
    ),
    Spec(
        rlx.group_norm,
        reference=group_norm,
        cases={
            "small": norm_case((4, 3, 2, 12), num_groups=3, activation="silu", epsilon=0.1),
            "ragged": norm_case((1, 45, 47, 320), activation="silu", wide_weights=True),
            "48 channels in 16 groups": norm_case((2, 7, 9, 48), num_groups=16, wide_weights=True),
            "40 a group": norm_case((2, 5, 5, 1280), activation="gelu", bias=False),
            "channels first": norm_case(
                (2, 24, 6, 5), num_groups=4, channel_axis=1, activation="relu"
            ),
            "no pixels, no weights": norm_case((5, 64), num_groups=1, scale=False, bias=False),
            "volume, one a group": norm_case((2, 3, 4, 5, 8), num_groups=8, scale=False),
        },
        random_case=_random_groups,
        tiny={
            "usual": Tiny((1, 5, 7, 12), "float32"),
            "32 groups": Tiny((2, 4, 4, 320), "bfloat16", {"num_groups": 32, "activation": "gelu"}),
            "wide": Tiny((1, 3, 1, 2560), "float16", {"num_groups": 4, "activation": "relu"}),
        },
        workload=_group_norm_workload,
        sizes=Sizes(
            small={"shape": (2, 8, 8, 64)},
            cpu={"shape": (2, 128, 128, 256)},
            accelerator={"shape": (16, 128, 128, 256), "activation": "silu"},
            awkward=(
                {"shape": (1, 512, 512, 128), "activation": "silu"},
                {"shape": (2, 64, 64, 320), "activation": "gelu"},
                {"shape": (2, 19, 25, 1280), "activation": "relu"},
            ),
        ),
    ),
]
