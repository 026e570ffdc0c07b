"""Trains a small Mamba-2 language model on packed paragraphs, and decodes from its state.

pip install ".[examples]"
python examples/mamba2.py [--steps 300] ["PROMPT"]

The model predicts the bytes of `data/alice.txt`. Paragraphs lie end to end in each row of a batch,
and `segment_ids` keep the convolution and the scan from looking across them.
"""

import argparse
import sys
import time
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
WIDTH, LAYERS, HEADS, STATE, TAPS = 128, 2, 4, 32, 4
BATCH, LENGTH, START = 8, 256, 0  # The byte 0 opens each paragraph.
State = tuple[Array | None, Array | None]
"""A block's last inputs to its convolution, and the state of its scan."""


class Block(nn.Module):
    """The block of Dao and Gu (2024), with its residual connection."""

    @nn.compact
    def __call__(self, x: Array, state: State, ids: Array | None) -> tuple[Array, State]:
        inner, projected = 2 * WIDTH, nn.Dense(4 * WIDTH + 2 * STATE + HEADS)(nn.RMSNorm()(x))
        gate, mixed, dt = jnp.split(projected, [inner, 2 * inner + 2 * STATE], -1)
        kernel = self.param("taps", nn.initializers.normal(TAPS**-0.5), (TAPS, mixed.shape[-1]))
        mixed, inputs = rlx.causal_conv_1d(
            mixed, kernel, activation="silu", initial_state=state[0], segment_ids=ids
        )
        values, b, c = jnp.split(mixed, [inner, inner + STATE], -1)
        values = values.reshape(*x.shape[:2], HEADS, -1)
        a = -jnp.exp(self.param("log_rates", lambda _: jnp.linspace(-1.0, 2.0, HEADS)))
        y, memory = rlx.mamba2(
            *(values, nn.softplus(dt - 3), a, b[:, :, None], c[:, :, None]),
            initial_state=state[1],
            segment_ids=ids,
        )
        y = nn.RMSNorm()((y + values).reshape(gate.shape) * nn.silu(gate))
        return x + nn.Dense(WIDTH)(y), (inputs, memory)


class Model(nn.Module):
    """Returns each position's features, the matrix that makes logits of them, and the states."""

    @nn.compact
    def __call__(self, tokens: Array, states: Any = None, ids: Array | None = None) -> Any:
        x, after = nn.Embed(256, WIDTH)(tokens), []
        for state in states or [(None, None)] * LAYERS:
            x, state = Block()(x, state, ids)
            after.append(state)
        return nn.RMSNorm()(x), self.param("head", nn.initializers.zeros, (WIDTH, 256)), after


@rlx.fuse
def loss(params: Any, windows: Array) -> Array:
    tokens = windows[:, :-1]
    outputs: Any = Model().apply(params, tokens, ids=(tokens == START).cumsum(1))
    return rlx.linear_cross_entropy(outputs[0], outputs[1], windows[:, 1:], z_loss=1e-4).mean()


def train(steps: int) -> Any:
    paragraphs = [b" ".join(each.split()) for each in TEXT.read_bytes().split(b"\n\n")]
    text = np.frombuffer(b"".join(bytes([START]) + each for each in paragraphs if each), np.uint8)
    optimizer = optax.adamw(optax.cosine_decay_schedule(6e-3, steps))

    @jax.jit
    def step(params: Any, state: Any, windows: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, windows)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    params = jax.jit(Model().init)(jax.random.key(0), jnp.zeros((1, 2), int))
    state, begin = optimizer.init(params), 0.0
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=(steps, BATCH, 1))
    for index, windows in enumerate(text[starts + np.arange(LENGTH + 1)].astype(np.int32)):
        params, state, value = step(params, state, windows)
        if index % 50 == 0 or index == steps - 1:
            line = f"step {index + 1}: loss {value:.3f}"
            begin = begin or time.perf_counter()  # The first step includes compiling.
            rate = index and index * BATCH * LENGTH / (time.perf_counter() - begin)
            print(line + f", {rate:,.0f} bytes a second" * bool(index))
    return params


def read(params: Any, tokens: Array, states: Any = None) -> tuple[Array, Any]:
    """Returns the logits after the last token, and the states."""
    outputs: Any = Model().apply(params, tokens, states)
    return outputs[0][:, -1] @ outputs[1], outputs[2]


@jax.jit
def decode(params: Any, prompt: Array, keys: Array) -> tuple[Array, Array]:
    """Draws a byte for each key, and also returns the logits that follow the last."""

    def step(carry: tuple[Array, Any], key: Array) -> tuple[tuple[Array, Any], Array]:
        token = rlx.sample(key, carry[0], temperature=0.6)
        return read(params, token[:, None], carry[1]), token[0]

    (logits, _), tokens = lax.scan(step, read(params, prompt[None]), keys)
    return tokens, logits


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a small Mamba-2, and decode from it.")
    parser.add_argument("prompt", nargs="?", default="Alice was")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--bytes", type=positive, default=200, help="how many to decode")
    options = parser.parse_args()
    params, prompt = train(options.steps), jnp.array([START, *options.prompt.encode()])
    tokens, logits = decode(params, prompt, jax.random.split(jax.random.key(1), options.bytes))
    text = bytes(tokens.tolist()).replace(bytes([START]), b"\n").decode(errors="replace")
    print(options.prompt + text)
    whole, _ = jax.jit(read)(params, jnp.concatenate([prompt, tokens])[None])
    gap = float(abs(whole - logits).max())
    print(f"Decoding from the state gave the logits of one pass over it all, to {gap:.0e}.")
    return int(not gap < 1e-3)


if __name__ == "__main__":
    sys.exit(main())
