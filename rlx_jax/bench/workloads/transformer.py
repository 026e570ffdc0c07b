"""The other parts of a transformer block, and its loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.workloads.norms import flax_norm, norm_types
from rlx_jax.bench.workloads.workload import Family, Shape, Workload, array_types, sizes


def _residual_norm(name: str, dtype: str, shape: Shape) -> Workload:
    layer, weights = (nn.RMSNorm, 1) if name == "rms_norm" else (nn.LayerNorm, 2)

    def stock(x: Array, residual: Array, *weights: Array) -> tuple[Array, Array]:
        return flax_norm(layer, x + residual, *weights), x + residual

    def pytorch(torch: Any, x: Any, residual: Any, *weights: Any) -> Any:
        total, norm = x + residual, getattr(torch.nn.functional, name)
        return norm(total, shape[-1:], *(w.to(x.dtype) for w in weights), eps=1e-6), total

    types = norm_types(dtype, shape, weights)
    return Workload(
        str(list(shape)), (types[0], *types), getattr(rlx, f"residual_{name}"), stock, pytorch
    )


def _ada_layer_norm(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array, scale: Array, shift: Array) -> Any:
        y: Any = nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)
        return y * (1 + scale) + shift

    def pytorch(torch: Any, x: Any, scale: Any, shift: Any) -> Any:
        return torch.nn.functional.layer_norm(x, shape[-1:], eps=1e-6) * (1 + scale) + shift

    weight = (shape[0], 1, shape[2])
    types = array_types(dtype, shape, weight, weight)
    return Workload(str(list(shape)), types, rlx.ada_layer_norm, stock, pytorch)


def _swiglu(dtype: str, shape: Shape) -> Workload:
    return Workload(
        str(list(shape)),
        array_types(dtype, shape, shape),
        rlx.swiglu,
        lambda gate, up: nn.silu(gate) * up,
        lambda torch, gate, up: torch.nn.functional.silu(gate) * up,
    )


def _rope(dtype: str, shape: Shape) -> Workload:
    half = shape[-1] // 2
    frequencies = 10000.0 ** (-np.arange(half) / half)

    def stock(x: Array) -> Array:
        angles = jnp.arange(shape[1])[:, None, None] * jnp.asarray(frequencies)
        cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def pytorch(torch: Any, x: Any) -> Any:
        angles = torch.arange(shape[1])[:, None, None] * torch.from_numpy(frequencies).float()
        cos, sin, a, b = angles.cos().to(x), angles.sin().to(x), x[..., :half], x[..., half:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    types = array_types(dtype, shape)
    return Workload(
        str(list(shape)), types, rlx.rope, stock, pytorch, backward_reads_operands=False
    )


def _wide(array: Array) -> Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _soft_cross_entropy(dtype: str, shape: Shape) -> Workload:
    """The formula is optax's, on logits widened as a training loop widens them."""
    return Workload(
        str(list(shape)),
        array_types(dtype, shape, shape),
        rlx.softmax_cross_entropy,
        lambda logits, labels: -(labels * jax.nn.log_softmax(_wide(logits))).sum(-1),
        lambda torch, logits, labels: torch.nn.functional.cross_entropy(
            logits.float(), labels.float(), reduction="none"
        ),
    )


def _label_losses(logits: Array, labels: np.ndarray) -> Array:
    logits = _wide(logits)
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]


def _torch_label_losses(torch: Any, logits: Any, labels: np.ndarray) -> Any:
    targets = torch.from_numpy(labels).to(logits.device)
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def _integer_cross_entropy(dtype: str, shape: Shape) -> Workload:
    labels = np.random.default_rng(0).integers(shape[1], size=shape[0])
    return Workload(
        str(list(shape)),
        array_types(dtype, shape),
        functools.partial(rlx.softmax_cross_entropy_with_integer_labels, labels=labels),
        functools.partial(_label_losses, labels=labels),
        functools.partial(_torch_label_losses, labels=labels),
    )


def _linear_cross_entropy(dtype: str, shape: Shape) -> Workload:
    """The hidden states are scaled down, so that the logits have unit variance."""
    tokens, depth, classes = shape
    labels, scale = np.random.default_rng(0).integers(classes, size=tokens), depth**-0.5
    return Workload(
        " × ".join(map(str, shape)),
        array_types(dtype, (tokens, depth), (depth, classes)),
        lambda hidden, kernel: rlx.linear_cross_entropy(hidden * scale, kernel, labels),
        lambda hidden, kernel: _label_losses(hidden * scale @ kernel, labels),
        lambda torch, hidden, kernel: _torch_label_losses(torch, hidden * scale @ kernel, labels),
        model_axes=(None, 1),
    )


_RESIDUAL = sizes((64, 256), (4096, 1024), (32768, 4096), (1025, 576), (4096, 8192))
_LOSS = sizes((16, 500), (256, 32000), (2048, 128256), (1000, 50257))

FAMILIES = {
    "residual_rms_norm": Family(functools.partial(_residual_norm, "rms_norm"), **_RESIDUAL),
    "residual_layer_norm": Family(functools.partial(_residual_norm, "layer_norm"), **_RESIDUAL),
    "ada_layer_norm": Family(
        _ada_layer_norm, **sizes((2, 16, 128), (4, 1024, 1024), (32, 1024, 3072), (2, 333, 1152))
    ),
    "swiglu": Family(_swiglu, **sizes((16, 256), (2048, 1536), (8192, 14336))),
    "rope": Family(
        _rope, **sizes((1, 16, 2, 32), (2, 2048, 16, 64), (4, 4096, 32, 128), (2, 1000, 9, 80))
    ),
    "softmax_cross_entropy": Family(_soft_cross_entropy, **_LOSS),
    "softmax_cross_entropy_with_integer_labels": Family(_integer_cross_entropy, **_LOSS),
    "linear_cross_entropy": Family(
        _linear_cross_entropy,
        **sizes((16, 32, 500), (2048, 512, 32000), (16384, 4096, 128256), (1000, 576, 50257)),
    ),
}
