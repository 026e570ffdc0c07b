"""Norms and resize. Weights are float32, as in mixed-precision training."""

import functools
from typing import Any

import jax
from flax import linen as nn
from jax import Array, ShapeDtypeStruct

import rlx_jax as rlx
from rlx_jax.bench.workloads.workload import Family, Shape, Workload, array_types


def norm_types(dtype: str, shape: Shape, weights: int) -> tuple[ShapeDtypeStruct, ...]:
    return array_types(dtype, shape) + array_types("float32", shape[-1:]) * weights


def flax_norm(layer: type[nn.Module], x: Array, *weights: Array) -> Any:
    params: dict[str, Array] = dict(zip(("scale", "bias"), weights, strict=False))
    options: dict[str, Any] = {"dtype": x.dtype}
    return layer(**options).apply({"params": params}, x)


def _rms_norm(dtype: str, shape: Shape) -> Workload:
    def pytorch(torch: Any, x: Any, scale: Any) -> Any:
        return torch.nn.functional.rms_norm(x, shape[-1:], scale.to(x.dtype), 1e-6)

    stock = functools.partial(flax_norm, nn.RMSNorm)
    return Workload(str(list(shape)), norm_types(dtype, shape, 1), rlx.rms_norm, stock, pytorch)


def _with_epilogue(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, scale: Array, bias: Array, other: Array) -> Array:
        return nn.gelu(flax_norm(nn.LayerNorm, x, scale, bias)) * other

    types = *norm_types(dtype, shape, 2), *array_types(dtype, shape)
    return Workload(f"{list(shape)} + epilogue", types, rlx.fuse(stock), stock, None)


def _layer_norm(dtype: str, shape: Shape, epilogue: bool = False) -> Workload:
    if epilogue:
        return _with_epilogue(dtype, shape)

    def pytorch(torch: Any, x: Any, *weights: Any) -> Any:
        return torch.nn.functional.layer_norm(
            x, shape[-1:], *(w.to(x.dtype) for w in weights), 1e-6
        )

    stock = functools.partial(flax_norm, nn.LayerNorm)
    return Workload(str(list(shape)), norm_types(dtype, shape, 2), rlx.layer_norm, stock, pytorch)


def _group_norm(dtype: str, shape: Shape, activation: str | None = None) -> Workload:
    def stock(*operands: Array) -> Array:
        y = flax_norm(nn.GroupNorm, *operands)
        return getattr(nn, activation)(y) if activation else y

    def pytorch(torch: Any, x: Any, *weights: Any) -> Any:
        functional = torch.nn.functional
        y = functional.group_norm(x.movedim(-1, 1), 32, *(w.to(x.dtype) for w in weights), 1e-6)
        return (getattr(functional, activation)(y) if activation else y).movedim(1, -1)

    label = f"{list(shape)} + {activation}" if activation else str(list(shape))
    ours = functools.partial(rlx.group_norm, activation=activation)
    return Workload(label, norm_types(dtype, shape, 2), ours, stock, pytorch)


def _resize(dtype: str, shape: Shape) -> Workload:
    batch, height, width, channels = shape

    def stock(x: Array) -> Array:
        return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest")

    def pytorch(torch: Any, x: Any) -> Any:
        return torch.nn.functional.interpolate(x.movedim(-1, 1), scale_factor=2).movedim(1, -1)

    types = array_types(dtype, shape)
    return Workload(
        str(list(shape)),
        types,
        rlx.resize_nearest_2x,
        stock,
        pytorch,
        backward_reads_operands=False,
    )


_ROW_SIZES: dict[str, Any] = {
    "small": {"shape": (64, 256)},
    "cpu": {"shape": (4096, 1024)},
    "accelerator": {"shape": (32768, 4096)},
    "awkward": tuple(
        {"shape": shape}
        for shape in ((8, 2048, 576), (1025, 1280), (8192, 8192), (4096, 16384), (64, 131073))
    ),
}

_EPILOGUES = tuple({"shape": shape, "epilogue": True} for shape in ((8192, 4096), (1025, 9000)))

FAMILIES = {
    "rms_norm": Family(_rms_norm, **_ROW_SIZES),
    "layer_norm": Family(
        _layer_norm, **_ROW_SIZES | {"awkward": _ROW_SIZES["awkward"] + _EPILOGUES}
    ),
    "group_norm": Family(
        _group_norm,
        small={"shape": (2, 8, 8, 64)},
        cpu={"shape": (2, 128, 128, 256)},
        accelerator={"shape": (16, 128, 128, 256), "activation": "silu"},
        awkward=(
            {"shape": (1, 512, 512, 128), "activation": "silu"},
            {"shape": (2, 64, 64, 320), "activation": "gelu"},
            {"shape": (2, 19, 25, 1280), "activation": "relu"},
        ),
    ),
    "resize_nearest_2x": Family(
        _resize,
        small={"shape": (2, 8, 8, 32)},
        cpu={"shape": (2, 64, 64, 256)},
        accelerator={"shape": (16, 64, 64, 256)},
        awkward=(
            {"shape": (1, 512, 512, 128)},
            {"shape": (2, 19, 25, 320)},
            {"shape": (4, 256, 256, 3)},
        ),
    ),
}
