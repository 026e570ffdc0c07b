"""Time to trace and compile a 32-layer transformer's training step, accelerated over stock.

python benchmarks/compile_time.py
"""

import functools
import gc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import rlx_jax as rlx
from rlx_jax.cli.timing import race, speedup

LAYERS, WIDTH, SECONDS = 32, 512, 20


class Block(nnx.Module):
    """A pre-norm transformer block."""

    def __init__(self, norm: Any, rngs: nnx.Rngs) -> None:
        up, down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        attention = nnx.MultiHeadAttention(8, WIDTH, decode=False, rngs=rngs)
        self.attend = nnx.Sequential(norm(WIDTH, rngs=rngs), attention)
        self.mix = nnx.Sequential(norm(WIDTH, rngs=rngs), up, nnx.silu, down)

    def __call__(self, x: Array) -> Array:
        x += self.attend(x)
        return x + self.mix(x)


def compile_step(model: nnx.Module, x: Array, calls: int) -> None:
    for _ in range(calls):
        jax.clear_caches()
        gc.collect()
        jax.jit(jax.grad(lambda model, x: jnp.mean(model(x) ** 2))).lower(model, x).compile()


def main() -> None:
    for norm in (nnx.RMSNorm, nnx.LayerNorm, nnx.GroupNorm):
        stock = nnx.Sequential(*(Block(norm, nnx.Rngs(layer)) for layer in range(LAYERS)))
        models = {"stock": stock, "rlx": rlx.accelerate(stock)}
        for tokens in (128, 2048):  # The larger size makes the CPU kernels loop over chunks.
            x = jnp.ones((2, tokens, WIDTH))
            times = race(
                {k: functools.partial(compile_step, m, x) for k, m in models.items()}, SECONDS
            )
            print(
                f"{norm.__name__} {list(x.shape)}: stock {np.median(times['stock']):.2f} s, "
                f"rlx {speedup(times['rlx'], times['stock']):.2f}× as long",
                flush=True,
            )


if __name__ == "__main__":
    main()
