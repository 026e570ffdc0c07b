"""Trains a small convolutional autoencoder in plain Flax, stock and under `rlx.accelerate`.

python examples/autoencoder.py [--steps N] [--output FILE]

The photographs ship with scikit-image: astronaut Eileen Collins (NASA) and a Falcon 9 (SpaceX),
both public domain, and a cat (Stéfan van der Walt) and a coffee (Rachel Michetti), both CC0.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage.data
from flax import nnx
from jax import Array
from matplotlib.figure import Figure

import rlx_jax as rlx

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
BATCH, CROP, LATENT = 4, 64, 4


class Block(nnx.Module):
    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.GroupNorm(channels, 16, rngs=rngs) for _ in range(2))
        self.convs = nnx.List(nnx.Conv(channels, channels, (3, 3), rngs=rngs) for _ in range(2))

    def __call__(self, x: Array) -> Array:
        h = x
        for norm, conv in zip(self.norms, self.convs, strict=True):
            h = conv(nnx.silu(norm(h)))
        return x + h


def upsample(x: Array) -> Array:
    batch, height, width, channels = x.shape
    return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest")


def autoencoder(rngs: nnx.Rngs) -> nnx.Module:
    """It keeps one number in 12."""

    def conv(inputs: int, outputs: int, strides: int = 1) -> nnx.Conv:
        return nnx.Conv(inputs, outputs, (3, 3), strides, rngs=rngs)

    return nnx.Sequential(
        *(conv(3, 64, 2), Block(64, rngs), conv(64, 128, 2), Block(128, rngs), conv(128, LATENT)),
        *(conv(LATENT, 128), Block(128, rngs), upsample, conv(128, 64), Block(64, rngs)),
        *(upsample, conv(64, 64), nnx.silu, conv(64, 3)),
    )


def crops(photographs: list[np.ndarray], size: int, rng: np.random.Generator) -> np.ndarray:
    def one(image: np.ndarray) -> np.ndarray:
        top, left = (rng.integers(side - size + 1) for side in image.shape[:2])
        return image[top : top + size, left : left + size]

    return np.stack([one(photographs[i % len(photographs)]) for i in range(BATCH)])


@nnx.jit
def train_step(model: Any, optimizer: nnx.Optimizer, images: Array) -> Array:
    loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(images) - images) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def draw(path: Path, losses: dict[str, Any], rows: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    panels = figure.subplot_mosaic([["loss", name] for name in rows])
    for (name, values), style in zip(losses.items(), ("-", "--"), strict=True):
        panels["loss"].semilogy(values, style, label=name)
    panels["loss"].set(xlabel="step", ylabel="mean squared error")
    panels["loss"].legend()
    for name, images in rows.items():
        panels[name].imshow(np.clip(np.hstack(list(images)) + 0.5, 0, 1))
        panels[name].set(xticks=[], yticks=[], ylabel=name)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train an autoencoder, stock and accelerated.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("autoencoder.png"))
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first one compiles")

    photographs = [
        getattr(skimage.data, name)()[::2, ::2] / np.float32(255) - 0.5 for name in PHOTOGRAPHS
    ]
    stock = autoencoder(nnx.Rngs(0))
    models: dict[str, Any] = {"stock": stock, "accelerated": rlx.accelerate(stock)}
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-4, options.steps // 10, options.steps)
    optimizers = {
        name: nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
        for name, model in models.items()
    }

    rng = np.random.default_rng(0)
    losses, seconds = ({name: [] for name in models} for _ in range(2))
    for step in range(options.steps):
        images = jnp.asarray(crops(photographs, CROP, rng))
        for name in sorted(models, reverse=step % 2 == 1):
            start = time.perf_counter()
            losses[name].append(float(train_step(models[name], optimizers[name], images)))
            seconds[name].append(time.perf_counter() - start)
        if step % 25 == 0 or step == options.steps - 1:
            print(f"step {step}:", *(f"{n} {own[-1]:.5f}" for n, own in losses.items()), flush=True)

    ratio = np.median(np.divide(seconds["stock"], seconds["accelerated"])[1:])
    gap = np.abs(np.divide(losses["accelerated"], losses["stock"]) - 1).max()
    print(
        *(f"{name} {np.median(own[1:]) * 1e3:.0f} ms a step," for name, own in seconds.items()),
        end=" ",
    )
    print(f"{ratio:.2f}× as fast. The losses differ by at most {gap:.1e} of their size.")

    originals = crops(photographs, 2 * CROP, np.random.default_rng(1))
    rows = {
        name: np.asarray(nnx.jit(lambda m, x: m(x))(m, originals)) for name, m in models.items()
    }
    draw(options.output, losses, {"original": originals, **rows})
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
