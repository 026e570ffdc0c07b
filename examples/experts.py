"""Trains a small mixture of experts on `jax.lax.ragged_dot`, with and without `rlx.fuse`.

pip install ".[examples]"
python examples/experts.py [--steps 60]

The model predicts each byte of a text from the eight before it. Each token goes to two experts.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from generate_llama import positive
from jax import Array, lax

import rlx_jax as rlx

TEXT = Path(__file__).with_name("data") / "alice.txt"
CONTEXT, BATCH, EXPERTS, CHOSEN, WIDTH = 8, 512, 16, 2, 128


class Mixture(nn.Module):
    """Returns the logits, and the loss that spreads tokens over the experts (arXiv:2101.03961)."""

    @nn.compact
    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        x = nn.RMSNorm()(nn.Embed(256, WIDTH // CONTEXT)(tokens).reshape(len(tokens), WIDTH))
        probabilities = nn.softmax(nn.Dense(EXPERTS)(x))
        gates, experts = lax.top_k(probabilities, CHOSEN)
        order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=EXPERTS)
        initializer = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", initializer, (EXPERTS, WIDTH, 2 * WIDTH))
        down = self.param("down", initializer, (EXPERTS, 2 * WIDTH, WIDTH))
        y = lax.ragged_dot(nn.gelu(lax.ragged_dot(x[order // CHOSEN], up, sizes)), down, sizes)
        x += jnp.einsum("tc,tcd->td", gates, y[jnp.argsort(order)].reshape(len(x), CHOSEN, WIDTH))
        imbalance = EXPERTS * probabilities.mean(0) @ (sizes / experts.size)
        return nn.Dense(256)(nn.RMSNorm()(x)), imbalance


def loss(params: Any, windows: Array) -> Array:
    outputs: Any = Mixture().apply(params, windows[:, :-1])
    logits, imbalance = outputs
    return (
        optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()
        + 0.01 * imbalance
    )


def train(loss: Callable[..., Array], batches: np.ndarray) -> tuple[list[float], float]:
    """Returns the loss at each step, and the seconds that a step takes."""
    optimizer = optax.adam(3e-3)

    def step(params: Any, state: Any, windows: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, windows)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = jax.jit(Mixture().init)(jax.random.key(0), batches[0, :, :-1])
    state, losses = optimizer.init(params), []
    compiled, begin = jax.jit(step).lower(params, state, batches[0]).compile(), time.perf_counter()
    for windows in batches:
        params, state, value = compiled(params, state, windows)
        losses.append(float(value))
    return losses, (time.perf_counter() - begin) / len(batches)


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a small mixture of experts.")
    parser.add_argument("--steps", type=positive, default=60)
    steps, text = parser.parse_args().steps, np.frombuffer(TEXT.read_bytes(), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - CONTEXT, size=(steps, BATCH, 1))
    batches = text[starts + np.arange(CONTEXT + 1)].astype(np.int32)
    for name, f in {"stock": loss, "rlx": rlx.fuse(loss)}.items():  # The one line.
        losses, seconds = train(f, batches)
        print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, {1e3 * seconds:.1f} ms a step")
    return 0


if __name__ == "__main__":
    sys.exit(main())
