"""Loads and saves scenes. A file's extension, in upper or lower case, names its format."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from rlx_jax.atomic_write import atomic_write
from rlx_jax.policy.options import checked_options
from rlx_jax.splat import dot_splat, ply, spz
from rlx_jax.splat.decoding import FormatError
from rlx_jax.splat.scene import Scene, to_host

T = TypeVar("T")


@checked_options
def load(path: str | os.PathLike[str], *, max_bytes: int = 2**30) -> Scene:
    """Reads a scene of Gaussians from a `.ply` (plain or compressed), `.splat` or `.spz` file.

    Colours are `[N, 3]` from a `.splat` file, and harmonics `[N, K, 3]` from the others. An `.spz`
    is turned to the axes that the others use, in which y is down and z is forward.

    Args:
        path: The file, whose extension names its format.
        max_bytes: The most that an `.spz` may expand to. The arrays take about four times that.

    Returns:
        The `Scene`, as float32 JAX arrays.

    Raises:
        ValueError: If the extension is unknown, or the file is not a whole scene in that format.
    """
    op, path = "rlx.splat.load", Path(path)
    read_spz = functools.partial(spz.read, max_bytes=max_bytes)
    read = _by_extension(op, path, {".ply": ply.read, ".splat": dot_splat.read, ".spz": read_spz})
    try:
        with path.open("rb") as file, np.errstate(all="ignore"):  # The renderer culls overflows.
            return Scene(*(jnp.asarray(array.astype(np.float32)) for array in read(file)))
    except FormatError as error:
        raise ValueError(f"{op}: cannot read {path}, because {error}") from None


def save(path: str | os.PathLike[str], scene: Scene) -> None:
    """Writes a scene of Gaussians to a `.ply` or `.splat` file.

    If it fails, what was at `path` is untouched. A `.splat` file keeps no harmonics past degree 0,
    and 8 bits of each colour, opacity and quaternion entry.

    Args:
        path: The file, whose extension names its format.
        scene: The scene, with linear scales and with opacities from 0 to 1.

    Raises:
        ValueError: If the extension is another, an array has the wrong shape, or an opacity is not
            from 0 to 1.
    """
    op, path = "rlx.splat.save", Path(path)
    write = _by_extension(op, path, {".ply": ply.write, ".splat": dot_splat.write})
    if path.name.lower().endswith(".compressed.ply"):
        raise ValueError(f"{op}: compressed PLY is only read. Drop .compressed from {path}.")
    scene = to_host(op, scene)
    if (outside := scene.opacities[(scene.opacities < 0) | (scene.opacities > 1)]).size:
        raise ValueError(
            f"{op}: opacities must be from 0 to 1, but {outside.size:,} are not, such as "
            f"{outside[0]:.7g}. Apply the sigmoid if they are logits, and otherwise clip them."
        )
    with atomic_write(path) as file, np.errstate(all="ignore"):
        write(file, scene)


def _by_extension(op: str, path: Path, choices: Mapping[str, T]) -> T:
    if path.suffix.lower() not in choices:
        raise ValueError(f"{op}: the name must end in one of {', '.join(choices)}, but is {path}.")
    return choices[path.suffix.lower()]
