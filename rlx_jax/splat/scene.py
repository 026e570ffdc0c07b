"""A scene, and the conversions that its file formats share."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx_jax.lowering.common.splats.harmonics import COEFFICIENT_COUNTS
from rlx_jax.primitives.splats import checked_scene


class Scene(NamedTuple):
    """The first five operands of `gaussian_splat_render`. It is a pytree."""

    means: Any
    """`[N, 3]`."""
    quats: Any
    """`[N, 4]`, `wxyz`."""
    scales: Any
    """`[N, 3]`, linear."""
    opacities: Any
    """`[N]`, from 0 to 1."""
    colors: Any
    """`[N, 3]`, or spherical harmonics `[N, K, 3]`."""


def on_the_host(op: str, scene: Scene) -> Scene:
    """Checked, and as float32 NumPy arrays."""
    if not isinstance(scene, tuple | list) or len(scene) != len(Scene._fields):
        raise TypeError(
            f"{op}: scene must hold {', '.join(Scene._fields)}, but is a {type(scene).__name__}. "
            "Pass an rlx.splat.Scene."
        )
    arrays = [np.asarray(array) for array in scene]
    jax.eval_shape(lambda *arrays: checked_scene(op, *arrays)[0], *arrays)
    return Scene(*(array.astype(np.float32) for array in arrays))


class FormatError(ValueError):
    """What is wrong with a file. `load` adds its name."""


def cut_short(what: str, needed: int, held: int, unit: str = "bytes") -> FormatError:
    return FormatError(
        f"it is cut short: {what} need {needed:,} {unit}, but it holds {held:,}, so "
        f"{needed - held:,} are missing. Download or export it again."
    )


def warn(message: str) -> None:
    warnings.warn(f"rlx.splat.load: {message}", stacklevel=2)


def harmonics(constant: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """`[N, K, 3]`, from the coefficient of degree 0 and the others."""
    most = COEFFICIENT_COUNTS[-1] - 1
    if rest.shape[1] > most:
        warn("the harmonics of degree 4 are dropped, since the renderer stops at degree 3.")
    return np.concatenate([constant[:, None], rest[:, :most]], 1, dtype=np.float32)


def with_largest(others: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Unit quaternions, from their three smallest entries and the place of the largest."""
    largest = np.sqrt(np.maximum(1 - (others * others).sum(1, keepdims=True), 0))
    sources = np.array([[3, 0, 1, 2], [0, 3, 1, 2], [0, 1, 3, 2], [0, 1, 2, 3]])
    return np.take_along_axis(np.hstack([others, largest]), sources[place], 1)


def bit_fields(words: np.ndarray, *widths: int) -> np.ndarray:
    """`[N, fields]`, from the highest bits of each word to the lowest."""
    sizes = np.array(widths, np.uint32)
    shifts = sizes.sum(dtype=np.uint32) - sizes.cumsum(dtype=np.uint32)
    return (words.astype(np.uint32)[:, None] >> shifts) & (2**sizes - 1)
