"""An Equinox model with a name that pickle can import."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from programs import rms


class Block(eqx.Module):
    linear: eqx.nn.Linear
    batch: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    activation: Callable = jnp.tanh

    def __init__(self, key):
        self.linear, self.drop = eqx.nn.Linear(8, 8, key=key), eqx.nn.Dropout(0.25)
        self.batch = eqx.nn.BatchNorm(4, "batch", mode="batch")
        self.activation = jax.nn.gelu

    def __init_subclass__(cls, *, required):
        """`accelerate` must not run this."""

    def encode(self, x):
        return self.activation(jax.vmap(self.linear)(rms(x)))

    def __call__(self, x, state, *, key):
        x, state = self.batch(self.encode(x), state)
        return self.drop(x, key=key), state
