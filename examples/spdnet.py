"""Trains a small SPDNet to tell textures apart by their covariance matrices, and plots the result.

pip install ".[examples]"
python examples/spdnet.py [--steps 200] [--output spdnet.png]

Each patch of a photograph becomes the covariance of 12 features of its pixels (Tuzel et al., 2006).
The photographs are scikit-image's. Patches for training come from their upper halves, and those for
testing from the lower.
"""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from generate_llama import positive
from jax import Array
from matplotlib.figure import Figure
from scipy import ndimage

import rlx_jax as rlx

TEXTURES = ("brick", "grass", "gravel", "moon")
PATCH, PATCHES, BATCH, WIDTHS = 12, 256, 128, (8, 5)
Data = tuple[np.ndarray, np.ndarray]


def covariances(half: int) -> Data:
    """Returns the matrices and the labels of random patches from one half of each photograph."""
    draw, matrices = np.random.default_rng(half), []
    for name in TEXTURES:
        image = np.split(getattr(importlib.import_module("skimage.data"), name)() / 255, 2)[half]
        orders: Any = (0, 0), (0, 1), (1, 0), (0, 2), (2, 0), (1, 1)  # Derivatives down and across.
        features = np.stack(
            [ndimage.gaussian_filter(image, s, o) for s in (0.7, 2) for o in orders]
        )
        for top, left in draw.integers(np.array(image.shape) - PATCH, size=(PATCHES, 2)):
            pixels = features[:, top : top + PATCH, left : left + PATCH].reshape(len(features), -1)
            covariance = np.cov(pixels)
            matrices.append(covariance / covariance.trace())  # So contrast gives nothing away.
    return np.array(matrices, "f4"), np.arange(len(TEXTURES)).repeat(PATCHES)


def orthonormal(free: Array) -> Array:
    """Returns the nearest matrix with orthonormal rows, so that any optimiser keeps them so.

    `free @ free.T` starts as the identity, where the gradient through JAX's `eigh` is NaN.
    """
    return rlx.spd.matrix_fn(free @ free.T, "inv_sqrt") @ free


class SPDNet(nn.Module):
    """Returns the logits, and the features in the tangent space that they are read from."""

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        for index, width in enumerate(WIDTHS):
            free = self.param(f"weight{index}", nn.initializers.orthogonal(), (width, x.shape[-1]))
            x = rlx.spd.re_eig(rlx.spd.bi_map(orthonormal(free), x), epsilon=1e-2)
        features = rlx.spd.log_eig(x).reshape(len(x), -1)
        return nn.Dense(len(TEXTURES))(features), features


def train(data: Data, steps: int) -> tuple[Any, list[float]]:
    optimizer = optax.adam(2e-2)

    def loss(params: Any, x: Array, labels: Array) -> Array:
        outputs: Any = SPDNet().apply(params, x)
        return rlx.softmax_cross_entropy_with_integer_labels(outputs[0], labels).mean()

    @jax.jit
    def step(params: Any, state: Any, *batch: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = jax.jit(SPDNet().init)(jax.random.key(0), data[0][:1])
    state, losses = optimizer.init(params), []
    for rows in np.random.default_rng(0).integers(len(data[1]), size=(steps, BATCH)):
        params, state, value = step(params, state, *(array[rows] for array in data))
        losses.append(float(value))
    return params, losses


def plot(losses: list[float], features: np.ndarray, labels: np.ndarray, path: Path) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    curve, cloud = figure.subplots(1, 2)
    curve.plot(losses)
    curve.set(xlabel="step", ylabel="loss", title="Training")
    centred = features - features.mean(0)
    points = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    for label, name in enumerate(TEXTURES):
        cloud.scatter(*points[labels == label].T, s=6, label=name)
    cloud.set(title="Test features, on two principal axes")
    cloud.legend()
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a small SPDNet on textures.")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--output", type=Path, default=Path("spdnet.png"))
    options, (x, labels), (test, answers) = parser.parse_args(), covariances(0), covariances(1)
    # Both sets are moved so that the training set's mean is the identity.
    mean, identity = rlx.spd.karcher_mean(x), jnp.eye(x.shape[-1])
    x, test = (np.asarray(rlx.spd.batch_norm(each, mean, identity)) for each in (x, test))
    params, losses = train((x, labels), options.steps)
    logits, features = jax.jit(SPDNet().apply)(params, test)
    weights = [orthonormal(params["params"][f"weight{i}"]) for i in range(len(WIDTHS))]
    error = max(float(abs(w @ w.T - jnp.eye(len(w))).max()) for w in weights)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    print(f"It labels {(logits.argmax(-1) == answers).mean():.1%} of the test patches rightly.")
    print(f"The weights' rows are orthonormal to {error:.0e}.")
    plot(losses, np.asarray(features), answers, options.output)
    print(f"Wrote {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
