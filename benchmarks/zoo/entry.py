"""What the zoo knows of a model."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Work:
    """A call to measure, as `rlx.compare` takes it."""

    function: Callable[..., object]
    args: tuple[object, ...]
    label: str
    """The size of the input, for the table."""
    is_training: bool = True
    """Whether it is differentiated, with respect to its first argument."""
    pytorch: Callable[[ModuleType], Callable[[], object]] | None = None
    """Builds the same step of the same model in PyTorch, which it is given."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A model, at its real width or at a tiny one."""

    name: str
    build: Callable[[bool], Work]
    """Takes whether the model is to be tiny."""
    summary: str
    """Parts of the first line of `explain` for the tiny model, such as "attention 1 of 1"."""


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def integers(limit: int, *shape: int) -> np.ndarray:
    # The first few ids are special tokens in some models.
    return np.random.default_rng(0).integers(4, limit, shape, np.int32)


def random_like(shapes: Any) -> Any:
    """Returns parameters of these types, without compiling a model's own initialiser.

    Matrices and filters keep the size of their inputs. Scales and variances are near 1, and other
    vectors near 0.
    """
    random = np.random.default_rng(0)

    def draw(path: object, shape: jax.ShapeDtypeStruct) -> jax.Array:
        noise, name = random.standard_normal(shape.shape, np.float32), jax.tree_util.keystr(path)  # pyright: ignore[reportArgumentType]
        if noise.ndim > 1:
            noise *= 0.02 if "embedding']" in name else (noise.size // noise.shape[-1]) ** -0.5
        else:
            noise = 0.05 * noise + any(word in name for word in ("scale", "weight", "var"))
        return jax.numpy.asarray(noise, shape.dtype)

    return jax.tree.map_with_path(draw, shapes)
