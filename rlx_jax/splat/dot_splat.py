"""The `.splat` format of antimatter15's viewer: 32 bytes a Gaussian, and no header."""

import os
from typing import BinaryIO

import numpy as np

from rlx_jax.lowering.common.splats.harmonics import CONSTANT
from rlx_jax.splat.decoding import FormatError, cut_short
from rlx_jax.splat.scene import Scene

_ROW = np.dtype([("mean", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("quat", "u1", 4)])
# With no signature of its own, it would take these files for Gaussians.
_OTHERS = (b"ply\n", b"ply\r", b"ngsp", b"\x1f\x8b\x08\x00\0\0\0\0")
_OTHERS += (b"<!doctype", b"<html", b"<?xml", b"version http")  # From failed downloads.


def read(file: BinaryIO) -> Scene:
    if (start := file.read(12)).lower().startswith(_OTHERS):
        raise FormatError(f"it starts with {start}, as another format does. Check its extension.")
    size = file.seek(0, os.SEEK_END)
    count = -(-size // _ROW.itemsize)
    if size % _ROW.itemsize:
        raise cut_short(f"{count:,} splats", count * _ROW.itemsize, size)
    file.seek(0)
    rows = np.fromfile(file, _ROW)
    rgba = rows["rgba"] / 255
    return Scene(rows["mean"], rows["quat"] / 128 - 1, rows["scale"], rgba[:, 3], rgba[:, :3])


def write(file: BinaryIO, scene: Scene) -> None:
    means, quats, scales, opacities, colors = scene
    quats = quats / np.linalg.norm(quats.astype(np.float64), axis=1, keepdims=True)
    # A byte cannot hold a NaN, so a Gaussian that one would cull is made transparent.
    is_drawn = np.isfinite(quats).all(1) & np.isfinite(colors).all(tuple(range(1, colors.ndim)))
    rgb = colors if colors.ndim == 2 else colors[:, 0] * CONSTANT + 0.5
    rows = np.empty(len(means), _ROW)
    rows["mean"], rows["scale"] = means, abs(scales)
    rows["rgba"] = _bytes(np.column_stack([rgb, np.where(is_drawn, opacities, 0)]) * 255)
    rows["quat"] = _bytes(quats * 128 + 128)
    file.write(rows.data)


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values).clip(0, 255).round().astype(np.uint8)
