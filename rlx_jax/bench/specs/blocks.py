"""The specs of the attention block and the whole transformer layer."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case
from rlx_jax.bench.formulas import AnyArray, activate, affine, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.specs.attention import dot_product_attention
from rlx_jax.bench.specs.matmuls import flax_dense
from rlx_jax.bench.specs.norms import flax_norm, layer_norm
from rlx_jax.bench.specs.positions import rope
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, layer_workload

# References


def fused_attention_block(
    x: AnyArray,
    qkv_kernel: AnyArray,
    out_kernel: AnyArray,
    mask: AnyArray | None = None,
    qkv_bias: AnyArray | None = None,
    out_bias: AnyArray | None = None,
    *,
    num_heads: int,
    is_causal: bool = False,
    rope_theta: float | None = None,
) -> AnyArray:
    parts = namespace(x).split(affine(x @ qkv_kernel, None, qkv_bias), 3, -1)
    query, key, value = (part.reshape(*x.shape[:2], num_heads, -1) for part in parts)
    if rope_theta:
        query, key = rope(query, theta=rope_theta), rope(key, theta=rope_theta)
    mask = None if mask is None else mask[:, None, None]
    mixed = dot_product_attention(query, key, value, None, mask, is_causal=is_causal)
    return affine(mixed.reshape(*x.shape[:2], -1) @ out_kernel, None, out_bias)


def fused_transformer_layer(
    x: AnyArray,
    *weights: AnyArray,
    mask: AnyArray | None = None,
    epsilon: tuple[float, float],
    activation: str = "gelu",
    **options: Any,
) -> AnyArray:
    qkv, qkv_bias, out, out_bias, scale1, bias1, up, up_bias, down, down_bias, *norm = weights
    x = x + fused_attention_block(x, qkv, out, mask, qkv_bias, out_bias, **options)
    x = layer_norm(x, scale1, bias1, epsilon=epsilon[0])
    x = x + activate(x @ up + up_bias, activation) @ down + down_bias
    return layer_norm(x, *norm, epsilon=epsilon[1])


# Cases


def _call_with_padding(
    f: Function, x: AnyArray, qkv_kernel: AnyArray, out_kernel: AnyArray, *biases: AnyArray
) -> AnyArray:
    return f(x, qkv_kernel, out_kernel, np.arange(x.shape[1]) < [[5], [37]], *biases)


def _random_block(d: Draw) -> Case:
    heads, width = d.few(), d.few() + 2
    options = {"num_heads": heads, "is_causal": d.flag(), "rope_theta": d.one_of([None, 9.0])}
    weights = [(width, 12 * heads), (4 * heads, width)]
    return layer_case([(d.few(), d.size(), width)], weights, options)


def _transformer_case(batch: int, length: int, **options: object) -> Case:
    weights = [(8, 24), (24,), (8, 8), (8,), (8,), (8,), (8, 12), (12,), (12, 8), (8,), (8,), (8,)]
    return layer_case([(batch, length, 8)], weights, {"epsilon": (0.1, 0.2), **options})


def _random_transformer(d: Draw) -> Case:
    heads, is_causal = d.one_of([1, 2, 4]), d.flag()
    return _transformer_case(d.few(), d.size(), num_heads=heads, is_causal=is_causal)


# Workloads


def _flax_attention(x: Array, qkv_kernel: Array, out_kernel: Array) -> Any:
    heads = x.shape[-1] // 64
    kernels = jnp.unstack(qkv_kernel.reshape(-1, 3, heads, 64), axis=1)
    named = zip(
        ("query", "key", "value", "out"), (*kernels, out_kernel.reshape(heads, 64, -1)), strict=True
    )
    params = {name: {"kernel": kernel} for name, kernel in named}
    return nn.MultiHeadAttention(heads, use_bias=False).apply({"params": params}, x)


def _block_workload(dtype: str, shape: Shape) -> Workload:
    width = shape[-1]
    ours = functools.partial(rlx.fused_attention_block, num_heads=width // 64)
    weights = [(width, 3 * width), (width, width)]
    return layer_workload(dtype, [shape], weights, ours, _flax_attention, label=str(list(shape)))


def _transformer_workload(dtype: str, shape: Shape) -> Workload:
    def ours(x: Array, qkv: Array, out: Array, *others: Array) -> Array:
        weights: Any = qkv, None, out, None, *others
        return rlx.fused_transformer_layer(x, *weights, num_heads=width // 64)

    def stock(x: Array, qkv: Array, out: Array, *others: Array) -> Array:
        x = flax_norm(nn.LayerNorm, x + _flax_attention(x, qkv, out), *others[:2])
        mixed = flax_dense(nn.gelu(flax_dense(x, *others[2:4])), *others[4:6])
        return flax_norm(nn.LayerNorm, x + mixed, *others[6:])

    width = shape[-1]
    norm, mlp = [(width,)] * 2, [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    weights = [(width, 3 * width), (width, width), *norm, *mlp, *norm]
    return layer_workload(dtype, [shape], weights, ours, stock, label=str(list(shape)))


_SIZES = Sizes.of_shapes((1, 16, 64), (2, 512, 256), (8, 2048, 1024))

SPECS = [
    Spec(
        rlx.fused_attention_block,
        reference=fused_attention_block,
        cases={
            "small": layer_case(
                [(4, 3, 8)], [(8, 36), (12, 8)], {"num_heads": 2, "rope_theta": 50.0}
            ),
            "ragged": layer_case(
                [(2, 37, 8)],
                [(8, 24), (8, 8), (24,), (8,)],
                {"num_heads": 4, "is_causal": True},
                _call_with_padding,
            ),
        },
        random_case=_random_block,
        workload=_block_workload,
        sizes=_SIZES,
    ),
    Spec(
        rlx.fused_transformer_layer,
        reference=fused_transformer_layer,
        cases={
            "small": _transformer_case(4, 3, num_heads=2),
            "ragged": _transformer_case(2, 37, num_heads=4, is_causal=True),
        },
        random_case=_random_transformer,
        workload=_transformer_workload,
        sizes=_SIZES,
    ),
]
