"""Convolutions, and the residual block of Stable Diffusion's autoencoder."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.workloads.workload import Family, Shape, Workload, layer, sizes


def _conv(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, kernel: Array, bias: Array) -> Array:
        y: Any = nn.Conv(len(bias), (3, 3)).apply({"params": {"kernel": kernel, "bias": bias}}, x)
        return nn.silu(y)

    def pytorch(torch: Any, x: Any, kernel: Any, bias: Any) -> Any:
        functions = torch.nn.functional
        y = functions.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), bias, padding=1)
        return functions.silu(y).permute(0, 2, 3, 1)

    ours = functools.partial(rlx.fused_conv_bias_act, activation="silu")
    weights = [(3, 3, shape[3], shape[3]), shape[3:]]
    return layer(dtype, [shape], weights, ours, stock, pytorch, label=f"{list(shape)}, 3×3")


class _Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        h = x
        for _ in range(2):
            h = nn.Conv(x.shape[-1], (3, 3))(nn.silu(nn.GroupNorm()(h)))
        return x + h


def _vae_block(dtype: str, shape: Shape) -> Workload:
    x = jax.ShapeDtypeStruct(shape, dtype)
    types, tree = jax.tree.flatten(jax.eval_shape(_Block().init, jax.random.key(0), x))
    functions = (
        lambda x, *weights, model=model: model.apply(tree.unflatten(weights), x)
        for model in (rlx.accelerate(_Block()), _Block())
    )
    return layer(dtype, [shape], [t.shape for t in types], *functions, label=str(list(shape)))


def _partitioned(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, response: Array) -> Array:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        each_row = jax.vmap(jax.scipy.signal.fftconvolve, (0, None))
        return each_row(x.astype(wide), response.astype(wide)).astype(x.dtype)

    return layer(dtype, [shape[:2]], [shape[2:]], rlx.partitioned_conv, stock)


FAMILIES = {
    "fused_conv_bias_act": Family(
        _conv, **sizes((1, 16, 16, 64), (4, 64, 64, 128), (16, 128, 128, 256))
    ),
    "vae_block": Family(
        _vae_block, **sizes((1, 16, 16, 64), (1, 128, 128, 256), (8, 128, 128, 256))
    ),
    "partitioned_conv": Family(
        _partitioned, **sizes((2, 500, 100), (8, 96000, 16000), (64, 480000, 96000))
    ),
}
