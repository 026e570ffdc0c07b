"""The specs of the convolutions, and a benchmark of Stable Diffusion's autoencoder block."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case
from rlx_jax.bench.formulas import AnyArray, activate, affine, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.steps import Vae
from rlx_jax.bench.workload import Benchmark, Shape, Sizes, Tensor, Workload, layer_workload

Padding = Sequence[tuple[int, int]]

# References


def fused_conv_bias_act(
    x: AnyArray,
    kernel: AnyArray,
    bias: AnyArray | None = None,
    *,
    padding: Padding,
    strides: tuple[int, int] = (1, 1),
    activation: str | None = None,
    kernel_dilation: tuple[int, int] = (1, 1),
    feature_group_count: int = 1,
    residual: AnyArray | int = 0,
) -> AnyArray:
    """Gathers every window, and contracts it with the kernel. Negative padding crops."""
    xp, groups = namespace(x), feature_group_count
    x = xp.pad(x, [(0, 0), *np.maximum(padding, 0), (0, 0)])
    x = x[:, *(slice(max(-low, 0), min(high, 0) or None) for low, high in padding)]
    rows, columns = (
        np.arange(0, size - (taps - 1) * gap, step)[:, None] + np.arange(taps) * gap
        for size, taps, gap, step in zip(
            x.shape[1:3], kernel.shape[:2], kernel_dilation, strides, strict=True
        )
    )
    windows = x[:, rows][:, :, :, columns]
    windows = windows.reshape(*windows.shape[:-1], groups, -1)
    kernel = kernel.reshape(*kernel.shape[:3], groups, -1)
    y = xp.einsum("byixjgc,ijcgo->byxgo", windows, kernel, optimize=True)
    return activate(affine(y.reshape(*y.shape[:3], -1), None, bias) + residual, activation)


def partitioned_conv(x: AnyArray, response: AnyArray, *, block: int | None = None) -> AnyArray:
    """Convolves each row directly. The op's `block` does not change the result."""
    xp = namespace(x)
    return xp.apply_along_axis(lambda row: xp.convolve(row, response), -1, x)


# Cases


def _conv_case(
    image: Shape, kernel: Shape, padding: Padding = ((1, 1), (1, 1)), **options: object
) -> Case:
    return layer_case([image], [kernel, kernel[-1:]], {"padding": padding, **options})


def _random_conv(d: Draw) -> Case:
    groups, channels = d.one_of([(1, 3), (1, 48), (2, 2), (4, 1)])
    window, dilation, strides = (
        (d.one_of(sizes), d.one_of(sizes)) for sizes in ([1, 2, 3, 3], [1, 1, 2], [1, 1, 2])
    )
    # Not every native takes both along one axis.
    dilation = tuple(
        gap if stride == 1 else 1 for gap, stride in zip(dilation, strides, strict=True)
    )
    padding = tuple((d.one_of([-1, 0, 1, 2]), d.one_of([0, 1, 3])) for _ in range(2))
    image = (2, 8 + d.few(), 12 + d.few(), groups * channels)
    kernel = (*window, channels, groups * channels)
    options = {"strides": strides, "kernel_dilation": dilation, "feature_group_count": groups}
    return _conv_case(image, kernel, padding, activation=d.activation(), **options)


_UNPADDED = ((0, 0), (0, 0))
_CONV_CASES = {
    "small": _conv_case((4, 5, 6, 3), (3, 2, 3, 4), activation="silu"),
    "ragged": _conv_case((2, 61, 51, 48), (3, 3, 48, 50), ((1, 0), (3, 1))),
    "small images": _conv_case((6, 7, 7, 48), (3, 3, 48, 48), _UNPADDED, activation="relu"),
    "strides": _conv_case((2, 9, 12, 3), (3, 5, 3, 4), strides=(2, 3)),
    "dilation": _conv_case((2, 9, 12, 5), (3, 2, 5, 4), ((-1, 2), (3, 0)), kernel_dilation=(2, 3)),
    "stride past the kernel": _conv_case((2, 7, 8, 20), (1, 2, 20, 18), _UNPADDED, strides=(2, 3)),
    "deep": _conv_case((1, 5, 4, 130), (3, 3, 130, 140), strides=(1, 2)),
    "groups": _conv_case(
        (2, 6, 5, 6), (3, 3, 2, 9), feature_group_count=3, activation="gelu_exact"
    ),
    "depthwise": _conv_case((2, 6, 5, 6), (3, 3, 1, 6), feature_group_count=6, strides=(2, 1)),
    "residual": layer_case(
        [(2, 4, 4, 3), (2, 4, 4, 5)],
        [(1, 1, 3, 5)],
        {"padding": _UNPADDED, "activation": "tanh"},
        lambda f, x, residual, kernel: f(x, kernel, residual=residual),
    ),
}

# Workloads


def _conv_workload(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, kernel: Array, bias: Array) -> Array:
        y: Any = nn.Conv(len(bias), (3, 3)).apply({"params": {"kernel": kernel, "bias": bias}}, x)
        return nn.silu(y)

    def pytorch(torch: ModuleType, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        functions = torch.nn.functional
        y = functions.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), bias, padding=1)
        return functions.silu(y).permute(0, 2, 3, 1)

    ours = functools.partial(rlx.fused_conv_bias_act, activation="silu")
    weights, label = [(3, 3, shape[3], shape[3]), shape[3:]], f"{list(shape)}, 3×3"
    return layer_workload(dtype, [shape], weights, ours, stock, pytorch, label=label)


def _partitioned_workload(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, response: Array) -> Array:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        each_row = jax.vmap(jax.scipy.signal.fftconvolve, (0, None))
        return each_row(x.astype(wide), response.astype(wide)).astype(x.dtype)

    return layer_workload(dtype, [shape[:2]], [shape[2:]], rlx.partitioned_conv, stock)


def _vae_workload(dtype: str, shape: Shape) -> Workload:
    x = jax.ShapeDtypeStruct(shape, dtype)
    types, tree = jax.tree.flatten(jax.eval_shape(Vae().init, jax.random.key(0), x))
    ours, stock = (
        lambda x, *weights, model=model: model.apply(tree.unflatten(weights), x)
        for model in (rlx.accelerate(Vae()), Vae())
    )
    weights = [t.shape for t in types]
    return layer_workload(dtype, [shape], weights, ours, stock, label=str(list(shape)))


SPECS = [
    Spec(
        rlx.fused_conv_bias_act,
        reference=fused_conv_bias_act,
        cases=_CONV_CASES,
        random_case=_random_conv,
        workload=_conv_workload,
        sizes=Sizes.of_shapes((1, 16, 16, 64), (4, 64, 64, 128), (16, 128, 128, 256)),
    ),
    Spec(
        rlx.partitioned_conv,
        reference=partitioned_conv,
        cases={
            "small": layer_case([(4, 3, 11)], [(5,)], {"block": 2}),
            "ragged": layer_case([(2, 70)], [(300,)], {"block": 50}),
            "one block": layer_case([(300,)], [(17,)]),
        },
        random_case=lambda d: layer_case([d.rows()], [(d.size(),)], {"block": d.size()}),
        workload=_partitioned_workload,
        sizes=Sizes.of_shapes((2, 500, 100), (8, 96000, 16000), (64, 480000, 96000)),
    ),
]

BENCHMARKS = {
    "vae_block": Benchmark(
        _vae_workload, Sizes.of_shapes((1, 16, 16, 64), (1, 128, 128, 256), (8, 128, 128, 256))
    )
}
