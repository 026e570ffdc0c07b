"""The classes of the pickles in `data/`, which release a3c3b68 wrote. Do not rename them."""

import jax
from flax import linen as nn
from flax import nnx


class ShiftedNorm(nnx.RMSNorm):
    def __call__(self, x):
        return super().__call__(x) + 1


class NnxModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.LayerNorm(4, rngs=rngs), ShiftedNorm(4, rngs=rngs)
        self.first.scale[...] = jax.numpy.arange(4.0)

    def __call__(self, x):
        return self.last(jax.nn.silu(x) * self.first(x))


class LinenModel(nn.Module):
    gain: float

    @nn.compact
    def __call__(self, x):
        return jax.nn.silu(x) * nn.LayerNorm(epsilon=self.gain)(x)
