"""Training steps of whole blocks in plain Flax, on which the default policy is judged.

None of them calls rlx_jax. Ours is the same function under `fuse`, as a user's model would be.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, ShapeDtypeStruct

from rlx_jax.api.fuse import fuse
from rlx_jax.bench.workload import Function, Shape


class Llama(nn.Module):
    """A decoder block. At a width of 2048 it is that of Llama 3.2 1B."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense, width = functools.partial(nn.DenseGeneral, use_bias=False), x.shape[-1]
        normed, heads = nn.RMSNorm()(x), width // 64
        query, key, value = (dense((n, 64))(normed) for n in (heads, *[max(heads // 4, 1)] * 2))
        mixed = jax.nn.dot_product_attention(_rotate(query), _rotate(key), value, is_causal=True)
        x += dense(width, axis=(-2, -1))(mixed)
        normed = nn.RMSNorm()(x)
        return x + dense(width)(nn.silu(dense(4 * width)(normed)) * dense(4 * width)(normed))


def _rotate(x: Array) -> Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** -jnp.linspace(0, 1, 32, endpoint=False)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Bert(nn.Module):
    """An encoder block on a padded batch. At a width of 768 it is that of BERT-base."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # The padding comes from the data, so that nothing is known of it when compiling.
        width, is_token = x.shape[-1], x[..., 0] < 2
        attended = nn.MultiHeadAttention(width // 64)(x, mask=is_token[:, None, None])
        x = nn.LayerNorm()(x + attended)
        mixed = nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(x), approximate=False))
        return nn.LayerNorm()(x + mixed)


class Vae(nn.Module):
    """A residual block of Stable Diffusion's VAE."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x
        for _ in range(2):
            y = nn.Conv(x.shape[-1], (3, 3))(nn.silu(nn.GroupNorm(32)(y)))
        return x + y


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of SGD on a block, with a gradient for its input as if others came before it."""

    block: nn.Module
    shape: Shape
    small: Shape
    """A quick check uses an input of this shape."""

    def types(self, dtype: str, shape: Shape | None = None) -> tuple[Any, ShapeDtypeStruct]:
        """Returns the types of the parameters and of the input."""
        x = ShapeDtypeStruct(shape or self.shape, jnp.dtype(dtype))
        params = jax.eval_shape(self.block.init, jax.random.key(0), x)
        return jax.tree.map(lambda t: ShapeDtypeStruct(t.shape, x.dtype), params), x

    def draw(self, dtype: str, shape: Shape | None = None) -> tuple[Any, Array]:
        x = jax.random.normal(jax.random.key(0), shape or self.shape, jnp.dtype(dtype))
        params = jax.jit(self.block.init)(jax.random.key(1), x)
        return jax.tree.map(lambda array: array.astype(x.dtype), params), x

    @property
    def sides(self) -> dict[str, Function]:
        """The step as a function of the parameters and the input, stock and ours."""
        return {"stock": _training(self.block.apply), "ours": _training(fuse(self.block.apply))}


def _training(apply: Callable[..., Any]) -> Function:
    def loss(params: Any, x: Array) -> Array:
        return jnp.square(apply(params, x).astype(jnp.float32)).mean()

    def step(params: Any, x: Array) -> tuple[Any, Array]:
        dparams, dx = jax.grad(loss, (0, 1))(params, x)
        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, dparams), dx

    return step


STEPS = {
    "Llama": Step(Llama(), (2, 2048, 2048), (1, 256, 128)),
    "BERT": Step(Bert(), (4, 2048, 768), (2, 128, 64)),
    "BERT, short": Step(Bert(), (16, 256, 768), (2, 32, 64)),
    "VAE": Step(Vae(), (8, 128, 128, 256), (1, 16, 16, 64)),
}
