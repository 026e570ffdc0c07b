"""Time to trace and compile a 32-layer transformer's training step, accelerated over stock.

python benchmarks/compile_time.py [LAYER...]
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import rlx_jax as rlx
from rlx_jax.timing import cold_seconds

LAYERS, WIDTH, ROUNDS = 32, 512, 3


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


def compile_seconds(model: nnx.Module, x: Array) -> float:
    step = jax.jit(jax.grad(lambda model, x: jnp.mean(model(x) ** 2)))
    return cold_seconds(lambda: step.lower(model, x).compile())


def with_only(name: str, stock: nnx.Module) -> nnx.Module:
    """The model with one sort of layer accelerated."""
    model = nnx.clone(stock)
    for _, module in list(nnx.iter_modules(model)):
        if isinstance(module, nnx.Sequential):
            for index, layer in enumerate(module.layers):
                if type(layer).__name__ == name:
                    module.layers[index] = rlx.accelerate(layer)
    return model


def main() -> None:
    for name in sys.argv[1:] or ("RMSNorm", "LayerNorm", "GroupNorm", "MultiHeadAttention"):
        norm = getattr(nnx, name) if name.endswith("Norm") else nnx.RMSNorm
        stock = nnx.eval_shape(
            lambda norm=norm: nnx.Sequential(*(Block(norm, nnx.Rngs(0)) for _ in range(LAYERS)))
        )
        models = stock, with_only(name, stock)
        for tokens in (128, 2048):  # The larger size makes the CPU kernels loop over chunks.
            x = jnp.ones((2, tokens, WIDTH))
            before, after = np.array(
                [[compile_seconds(m, x) for m in models] for _ in range(ROUNDS)]
            ).T
            print(
                f"{name} {list(x.shape)}: stock {np.median(before):.2f} s, "
                f"rlx {np.median(after / before):.2f}× as long",
                flush=True,
            )


if __name__ == "__main__":
    main()
