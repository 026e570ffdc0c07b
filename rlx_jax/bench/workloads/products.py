"""Matrix products with what follows them, and whole transformer sublayers."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.bench.workloads.norms import flax_norm
from rlx_jax.bench.workloads.workload import Family, Shape, Workload, layer, sizes


def _dense(x: Array, kernel: Array, bias: Array) -> Any:
    return nn.Dense(len(bias)).apply({"params": {"kernel": kernel, "bias": bias}}, x)


def _bias_act(dtype: str, shape: Shape) -> Workload:
    return layer(
        dtype,
        [shape[:2]],
        [shape[1:], shape[2:]],
        functools.partial(rlx.fused_matmul_bias_act, activation="silu"),
        lambda *operands: nn.silu(_dense(*operands)),
        lambda torch, x, kernel, bias: torch.nn.functional.silu(torch.addmm(bias, x, kernel)),
    )


def _residual(dtype: str, shape: Shape) -> Workload:
    return layer(
        dtype,
        [shape[:2], shape[::2]],
        [shape[1:]],
        lambda x, residual, kernel: rlx.fused_matmul_residual(x, kernel, residual),
        lambda x, residual, kernel: x @ kernel + residual,
    )


def _lora(dtype: str, shape: Shape) -> Workload:
    return layer(
        dtype,
        [shape[:2]],
        [shape[1:], (shape[1], 16), (16, shape[2])],
        functools.partial(rlx.lora_matmul, scale=2.0),
        lambda x, kernel, a, b: x @ kernel + 2 * (x @ a) @ b,
    )


def _grouped(dtype: str, shape: Shape) -> Workload:
    count = 8
    experts = np.random.default_rng(0).integers(count, size=shape[0], dtype=np.int32)

    def stock(x: Array, kernel: Array) -> Array:
        order = jnp.argsort(experts)
        lengths = jnp.bincount(experts, length=count).astype(jnp.int32)
        return lax.ragged_dot(x[order], kernel, lengths)[jnp.argsort(order)]

    ours = functools.partial(rlx.grouped_matmul, experts=experts)
    return layer(dtype, [shape[:2]], [(count, *shape[1:])], ours, stock)


def _gated_residual(dtype: str, shape: Shape) -> Workload:
    data = [shape, shape, (shape[0], 1, shape[2])]
    return layer(dtype, data, [], rlx.gated_residual, lambda x, y, gate: x + gate * y)


def _attend(x: Array, qkv_kernel: Array, out_kernel: Array) -> Any:
    heads = x.shape[-1] // 64
    kernels = jnp.unstack(qkv_kernel.reshape(-1, 3, heads, 64), axis=1)
    named = zip(
        ("query", "key", "value", "out"), (*kernels, out_kernel.reshape(heads, 64, -1)), strict=True
    )
    params = {name: {"kernel": kernel} for name, kernel in named}
    return nn.MultiHeadAttention(heads, use_bias=False).apply({"params": params}, x)


def _attention_block(dtype: str, shape: Shape) -> Workload:
    width = shape[-1]
    ours = functools.partial(rlx.fused_attention_block, num_heads=width // 64)
    weights = [(width, 3 * width), (width, width)]
    return layer(dtype, [shape], weights, ours, _attend, label=str(list(shape)))


def _transformer_layer(dtype: str, shape: Shape) -> Workload:
    def ours(x: Array, qkv: Array, out: Array, *others: Array) -> Array:
        weights: Any = qkv, None, out, None, *others
        return rlx.fused_transformer_layer(x, *weights, num_heads=width // 64)

    def stock(x: Array, qkv: Array, out: Array, *others: Array) -> Array:
        x = flax_norm(nn.LayerNorm, x + _attend(x, qkv, out), *others[:2])
        mixed = _dense(nn.gelu(_dense(x, *others[2:4])), *others[4:6])
        return flax_norm(nn.LayerNorm, x + mixed, *others[6:])

    width = shape[-1]
    norm, mlp = [(width,)] * 2, [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    weights = [(width, 3 * width), (width, width), *norm, *mlp, *norm]
    return layer(dtype, [shape], weights, ours, stock, label=str(list(shape)))


_PRODUCT = (64, 32, 48), (2048, 512, 1024), (16384, 4096, 4096)
_BLOCK = sizes((1, 16, 64), (2, 512, 256), (8, 2048, 1024))

FAMILIES = {
    "fused_matmul_bias_act": Family(_bias_act, **sizes(*_PRODUCT, (1000, 576, 1536))),
    "fused_matmul_residual": Family(_residual, **sizes(*_PRODUCT)),
    "lora_matmul": Family(_lora, **sizes(*_PRODUCT)),
    "grouped_matmul": Family(_grouped, **sizes(_PRODUCT[0], (1024, 256, 512), (4096, 1024, 2048))),
    "gated_residual": Family(
        _gated_residual, **sizes((2, 16, 128), (4, 1024, 1024), (32, 1024, 3072))
    ),
    "fused_attention_block": Family(_attention_block, **_BLOCK),
    "fused_transformer_layer": Family(_transformer_layer, **_BLOCK),
}
