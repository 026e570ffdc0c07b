"""Splats in PLY files: the layout of the 3DGS paper's code, and PlayCanvas's compressed one."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from rlx_jax.lowering.common.splats.harmonics import CONSTANT
from rlx_jax.splat import ply_tables
from rlx_jax.splat.decoding import FormatError, bit_fields, harmonics, warn, with_largest
from rlx_jax.splat.ply_tables import Header, Table
from rlx_jax.splat.scene import Scene

# These are the numbers of `f_rest` fields for harmonics of degree 0 to 4.
_REST_COUNTS = (0, 9, 24, 45, 72)
_CHUNK = 256  # Splats that share their bounds in a compressed file.
_THINNEST = np.finfo(np.float32).tiny  # A scale of 0 whose logarithm is finite.
_LARGEST_LOGIT = 40  # In float32 this is an opacity of exactly 1.


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def _bounds(*names: str) -> list[str]:
    return [f"{end}_{name}" for end in ("min", "max") for name in names]


_MEANS, _CONSTANTS = ["x", "y", "z"], _numbered("f_dc", 3)
_SCALES, _QUATS = _numbered("scale", 3), _numbered("rot", 4)
_PACKED = [f"packed_{name}" for name in ("position", "rotation", "scale", "color")]
_MEAN_BOUNDS, _SCALE_BOUNDS = _bounds(*"xyz"), _bounds("scale_x", "scale_y", "scale_z")
_COLOR_BOUNDS = _bounds(*"rgb")  # Older files have none.


def read(file: BinaryIO) -> Scene:
    header = ply_tables.read_header(file)
    is_compressed = _PACKED[0] in _properties(header, "vertex")
    return (_read_compressed if is_compressed else _read_plain)(file, header)


def _properties(header: Header, element: str) -> list[str]:
    return list(header.elements[element].types) if element in header.elements else []


def _require(header: Header, element: str, names: Iterable[str]) -> None:
    present = _properties(header, element)
    if missing := [name for name in names if name not in present]:
        raise FormatError(
            f"its element {element} lacks {', '.join(missing)}. A plain point cloud or a mesh has "
            "no Gaussians: export a trained scene."
        )


def _rest_names(header: Header, element: str) -> list[str]:
    count = sum(name.startswith("f_rest_") for name in _properties(header, element))
    if count not in _REST_COUNTS:
        raise FormatError(f"it has {count} f_rest fields, and harmonics need 0, 9, 24 or 45.")
    _require(header, element, _numbered("f_rest", count))
    return _numbered("f_rest", count)


def _columns(table: Table, names: list[str], rows: int) -> np.ndarray:
    columns = np.empty((rows, len(names)), np.float32)
    for start in range(0, rows, 4096):  # So that each row is fetched from memory once.
        for index, name in enumerate(names):
            columns[start : start + 4096, index] = table[name][start : start + 4096]
    return columns


def _by_coefficient(rest: np.ndarray) -> np.ndarray:
    """Returns `[N, K, 3]` from a file's order: every red coefficient, then green, then blue."""
    return rest.reshape(len(rest), 3, rest.shape[1] // 3).transpose(0, 2, 1)


def _read_plain(file: BinaryIO, header: Header) -> Scene:
    """Reads the layout of the 3DGS paper's code, which stores log-scales and opacity logits."""
    is_flat = _SCALES[2] not in _properties(header, "vertex")
    scale_names = _SCALES[: 3 - is_flat]
    _require(header, "vertex", [*_MEANS, *_CONSTANTS, "opacity", *scale_names, *_QUATS])
    fields = (_MEANS, _QUATS, scale_names, ["opacity"], _CONSTANTS, _rest_names(header, "vertex"))
    table = ply_tables.read_tables(file, header, ["vertex"])["vertex"]
    means, quats, logs, logits, constant, rest = (
        _columns(table, names, header.elements["vertex"].count) for names in fields
    )
    opacities = 1 / (1 + np.exp(-logits[:, 0].astype(np.float64)))
    scales = np.exp(logs)
    if is_flat:
        warn(
            "the file has no scale_2, so it holds 2D Gaussians. They load as flat 3D ones, and the "
            "picture is approximate: their own renderer intersects each ray with each disc."
        )
        scales = np.pad(scales, [(0, 0), (0, 1)], constant_values=_THINNEST)
    return Scene(means, quats, scales, opacities, harmonics(constant, _by_coefficient(rest)))


def _read_compressed(file: BinaryIO, header: Header) -> Scene:
    """Reads PlayCanvas's layout, where a splat's fields are fractions of its chunk's bounds."""
    has_color_bounds = any(name in _properties(header, "chunk") for name in _COLOR_BOUNDS)
    _require(header, "vertex", _PACKED)
    _require(header, "chunk", _MEAN_BOUNDS + _SCALE_BOUNDS + _COLOR_BOUNDS * has_color_bounds)
    rest_names, count = _rest_names(header, "sh"), header.elements["vertex"].count
    chunks = -(-count // _CHUNK)
    for name, needed in ({"chunk": chunks} | ({"sh": count} if rest_names else {})).items():
        if (held := header.elements[name].count) != needed:
            raise FormatError(f"{count:,} splats need {needed:,} rows of {name}, not {held:,}.")
    tables = ply_tables.read_tables(file, header, ["chunk", "vertex", "sh"])
    position, rotation, scale, color = (tables["vertex"][name] for name in _PACKED)

    def between(names: list[str], shares: np.ndarray) -> np.ndarray:
        bounds = np.repeat(_columns(tables["chunk"], names, chunks), _CHUNK, 0)[:count]
        return bounds[:, :3] * (1 - shares) + bounds[:, 3:] * shares

    def vectors(names: list[str], words: np.ndarray) -> np.ndarray:
        return between(names, bit_fields(words, 11, 10, 11) / [2047, 1023, 2047])

    turn, rgba = bit_fields(rotation, 2, 10, 10, 10), bit_fields(color, 8, 8, 8, 8) / 255
    rgb = between(_COLOR_BOUNDS, rgba[:, :3]) if has_color_bounds else rgba[:, :3]
    steps = _columns(tables.get("sh", {}), rest_names, count)
    rest = np.select([steps == 0, steps == 255], [0, 1], (steps + 0.5) / 256) * 8 - 4
    return Scene(
        vectors(_MEAN_BOUNDS, position),
        with_largest((turn[:, 1:] / 1023 - 0.5) * np.sqrt(2), turn[:, 0]),
        np.exp(vectors(_SCALE_BOUNDS, scale)),
        rgba[:, 3],
        harmonics((rgb - 0.5) / CONSTANT, _by_coefficient(rest)),
    )


def write(file: BinaryIO, scene: Scene) -> None:
    means, quats, scales, opacities, colors = scene
    colors = colors if colors.ndim == 3 else (colors[:, None] - 0.5) / CONSTANT
    rest = colors[:, 1:].transpose(0, 2, 1).reshape(len(colors), 3 * (colors.shape[1] - 1))
    logits = np.clip(np.log(opacities) - np.log1p(-opacities), -_LARGEST_LOGIT, _LARGEST_LOGIT)
    logs = np.log(np.maximum(abs(scales), _THINNEST))
    names = [*_MEANS, "nx", "ny", "nz", *_CONSTANTS, *_numbered("f_rest", rest.shape[1])]
    rows = [means, np.zeros_like(means), colors[:, 0], rest, logits[:, None], logs, quats]
    ply_tables.write_vertices(file, [*names, "opacity", *_SCALES, *_QUATS], np.hstack(rows))
