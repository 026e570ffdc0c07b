"""The zoo's models from `diffusers` and Equinox."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import diffusers  # pyright: ignore[reportMissingImports]
import equinox as eqx  # pyright: ignore[reportMissingImports]
import jax
import jax.numpy as jnp
import numpy as np

from zoo.entry import Entry, Work, normal, random_like


def _diffusion(
    name: str, config: dict[str, Any], inputs: tuple[np.ndarray, ...], label: str, **extra: object
) -> Work:
    """Returns the squared error of a model's sample. `extra` are options for PyTorch's alone."""
    model = getattr(diffusers, f"Flax{name}")(**config)
    params = random_like(jax.eval_shape(model.init_weights, jax.random.key(0)))

    def loss(params: Any, *inputs: jax.Array) -> jax.Array:
        return jnp.mean((model.apply({"params": params}, *inputs).sample - inputs[0]) ** 2)

    def pytorch(torch: ModuleType) -> Callable[[], object]:
        twin = getattr(diffusers, name)(**config, **extra)
        tensors = list(map(torch.from_numpy, inputs))

        def step() -> None:
            twin.zero_grad()
            ((twin(*tensors).sample - tensors[0]) ** 2).mean().backward()

        return step

    return Work(loss, (params, *inputs), label, pytorch=pytorch)


def _vae(tiny: bool) -> Work:
    """Has the first two levels of Stable Diffusion's autoencoder."""
    side = 8 if tiny else 64
    config = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "block_out_channels": (32, 32) if tiny else (128, 256),
        "sample_size": side,
    }
    return _diffusion("AutoencoderKL", config, (normal(1, 3, side, side),), f"1 × {side}²")


def _unet(tiny: bool) -> Work:
    """Has the first two levels of Stable Diffusion's UNet."""
    side, text = (8, 16) if tiny else (32, 768)
    config = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "block_out_channels": (32, 32) if tiny else (320, 640),
        "layers_per_block": 1,
        "cross_attention_dim": text,
        "sample_size": side,
    }
    inputs = normal(1, 4, side, side), np.array([10]), normal(1, 77, text)
    return _diffusion("UNet2DConditionModel", config, inputs, f"1 × {side}²")


def _layers(layers: object, forward: Callable[..., jax.Array], x: np.ndarray, label: str) -> Work:
    """Returns the squared error of Equinox layers, which take one example at a time."""
    params, static = eqx.partition(layers, eqx.is_array)

    def loss(params: object, x: jax.Array) -> jax.Array:
        y = jax.vmap(lambda x: forward(eqx.combine(params, static), x))(x)
        return jnp.mean((y - 1) ** 2)

    return Work(loss, (params, x), label)


def _equinox_transformer(tiny: bool) -> Work:
    (width, heads, length), key = (32, 2, 24) if tiny else (512, 8, 512), jax.random.key(0)
    block = (
        eqx.nn.RMSNorm(width),
        eqx.nn.MultiheadAttention(heads, width, key=key),
        eqx.nn.LayerNorm(width),
        eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=key),
    )

    def forward(blocks: Any, x: jax.Array) -> jax.Array:
        for first, attention, second, mlp in blocks:
            y = jax.vmap(first)(x)
            x += attention(y, y, y, jnp.tri(length, dtype=bool))
            x += jax.vmap(mlp)(jax.vmap(second)(x))
        return x

    return _layers([block] * (2 - tiny), forward, normal(2, length, width), f"2 × {length}")


def _equinox_convolutions(tiny: bool) -> Work:
    """Has blocks like MobileNet's, with channels first: a full, a depthwise and a 1×1 filter."""
    (width, side), key = (16, 8) if tiny else (96, 56), jax.random.key(0)
    block = (
        eqx.nn.Conv2d(width, width, 3, padding=1, key=key),
        eqx.nn.Conv2d(width, width, 3, padding=1, groups=width, key=key),
        eqx.nn.Conv2d(width, width, 1, key=key),
    )

    def forward(layers: Any, x: jax.Array) -> jax.Array:
        for layer in layers:
            x = jax.nn.silu(layer(x))
        return x

    return _layers(block * (2 - tiny), forward, normal(2, width, side, side), f"2 × {side}²")


ENTRIES = [
    Entry("VAE", _vae, "attention 2 of 2, norms 24 of 24, convolutions 28 of 28"),
    Entry("UNet", _unet, "attention 8 of 8, norms 33 of 33, convolutions 32 of 32"),
    Entry("Equinox transformer", _equinox_transformer, "attention 1 of 1, norms 2 of 2"),
    Entry("Equinox convolutions", _equinox_convolutions, "convolutions 3 of 3"),
]
