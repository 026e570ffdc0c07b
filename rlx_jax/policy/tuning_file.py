"""The tuning file: format 2, and the migration from format 1. `docs/dispatch.md` describes both.

It is here and not beside `tune`, because the choice of every lowering reads it.
"""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from rlx_jax.atomic_write import atomic_write
from rlx_jax.policy.configs import Config

FORMAT = 2
_LONGEST_SECONDS = 1e6
_BLOCK_SCALES = frozenset(2.0**power for power in range(-8, 9))


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The fastest lowering of one call."""

    backend: str
    config: Config
    seconds: float
    common_seconds: float

    def __post_init__(self) -> None:
        is_timed = all(0 < n < _LONGEST_SECONDS for n in (self.seconds, self.common_seconds))
        is_sized = all(type(value) is int for _, value in self.config.sizes)
        is_scaled = self.config.scale in _BLOCK_SCALES
        if not (isinstance(self.backend, str) and is_timed and is_sized and is_scaled):
            raise ValueError(f"{self!r} is not a measurement")

    def __str__(self) -> str:
        config = f" with {self.config}" if str(self.config) else ""
        rival = f", against {self.common_seconds * 1e3:.3g} ms for common"
        if self.backend == "common":
            rival = ", and no native that agreed with it was clearly faster"
        elif self.seconds >= self.common_seconds:
            rival += ", which is no clear difference"
        return f"tuned: {self.backend}{config} took {self.seconds * 1e3:.3g} ms{rival}"


Table = dict[tuple[str, str, str], Measurement]
"""Measurements by device, JAX version and tuning key."""


def read(file: Path) -> Table:
    """Reads a file of any format up to `FORMAT`. A missing file is an empty one."""
    try:
        content = json.loads(file.read_bytes())
        if content["format"] not in (1, FORMAT):
            raise ValueError(
                f"it has format {content['format']!r}, and this release knows 1 and {FORMAT}"
            )
        migrate = _from_format_1 if content["format"] == 1 else str
        return {
            (device, version, migrate(call)): _measurement(**fields)
            for device, versions in content["devices"].items()
            for version, calls in versions.items()
            for call, fields in calls.items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"it is damaged ({error!r})") from error


def _measurement(
    *, config: dict[str, int] | None = None, block_scale: float = 1.0, **fields: Any
) -> Measurement:
    """Builds a measurement from the fields of one entry of the file."""
    return Measurement(config=Config(tuple(sorted((config or {}).items())), block_scale), **fields)


def write(file: Path, table: Table) -> None:
    """Replaces the file with one of the newest format, whole or not at all."""
    if file.exists() and not os.access(file, os.W_OK):
        raise PermissionError("it is read-only")
    devices: dict[str, dict[str, dict[str, object]]] = {}
    for (device, version, call), each in table.items():
        fields = vars(each) | {"config": dict(each.config.sizes)}
        if each.config.scale != 1:
            fields["block_scale"] = each.config.scale
        devices.setdefault(device, {}).setdefault(version, {})[call] = fields
    with atomic_write(file) as stream:
        content = {"format": FORMAT, "devices": devices}
        stream.write(json.dumps(content, indent=1, sort_keys=True).encode())


def with_any_epilogue(key: str) -> str:
    """Returns the key that format 1 gave a call, which said only how long its epilogue was."""
    return re.sub(r" epilogue=(\d+):\S+", r" epilogue=\1:*", key)


_DTYPE = r"dtype\('?(\w+)'?\)"
_KEY = re.compile(r"(.*? (?:forward|backward)(?: \w+\[[\d, ]*\])+) ?(.*) (given=.*)", re.DOTALL)
_OPTIONS_OF_FORMAT_1 = {
    rf"spec=RowNorm\(center=(\w+), epsilon=(\S+), dtype={_DTYPE}, scale_offset=(\S+)\)": (
        r"center=\1 epsilon=\2 dtype=\3 scale_offset=\4"
    ),
    r"center=True": "rms=False",
    r"center=False": "rms=True",
    rf"spec=GroupNorm\(groups=(\d+), spatial_rank=(\d+), activation='?(\w+)'?, epsilon=(\S+), "
    rf"dtype={_DTYPE}\)": r"num_groups=\1 spatial_axes=\2 activation=\3 epsilon=\4 dtype=\5",
    r"options=Options\(scale=(\S+), before=(\S+), after=(\S+), softcap=(\S+), "
    r"with_logsumexp=(\w+)\)": (
        r"scale=\1 local_window_size=(\2, \3) logit_softcap=\4 return_residual=\5"
    ),
    r"product=Convolution\(strides=(.*), padding=(.*), dilation=(.*), groups=(\d+)\)": (
        r"strides=\1 padding=\2 kernel_dilation=\3 feature_group_count=\4"
    ),
    r"product=Matmul\(\)": "transposed=False",
    r"product=TransposedMatmul\(\)": "transposed=True",
    r"\bsoftcap=": "logit_softcap=",
    r"\baxes=": "axis=",
    r"chain=(\d+) steps": r"epilogue=\1:*",
    # These follow from the shapes.
    r"\b(vectors=\([^)]*\)|row_rank=\d+|rank=\d+|harmonics=\w+)": "",
}
"""Format 1 printed a call's private attributes. Each pattern here becomes the public options."""


def _from_format_1(key: str) -> str:
    """Returns the key of format 2 for a key of format 1."""
    if not (parts := _KEY.fullmatch(key)):
        return key  # No call has such a key, but nothing that a user stored is dropped.
    head, options, tail = parts.groups()
    if options.startswith("options={"):  # A custom op's are the user's own, and stay as they are.
        words = [options]
    else:
        for old, new in _OPTIONS_OF_FORMAT_1.items():
            options = re.sub(old, new, options)
        words = sorted(re.split(r" +(?=\w+=)", options.strip()), key=lambda w: w.partition("=")[0])
    return " ".join(filter(None, [head, *words, tail.replace(" saves ", " returns_residuals ")]))
