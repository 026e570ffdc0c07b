"""What tuning found, and the file in which it is kept."""

import dataclasses
import functools
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import jax

from rlx_jax._replacing import replacing
from rlx_jax.policy.targets import Target

FORMAT = 1
_LOCK_SECONDS = 30
_LONGEST_SECONDS = 1e6
_BLOCK_SCALES = frozenset(2.0**power for power in range(-8, 9))


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The fastest lowering of one call."""

    backend: str
    block_scale: float
    seconds: float
    common_seconds: float

    def __post_init__(self) -> None:
        is_timed = all(0 < n < _LONGEST_SECONDS for n in (self.seconds, self.common_seconds))
        if not (isinstance(self.backend, str) and is_timed and self.block_scale in _BLOCK_SCALES):
            raise ValueError(f"{self!r} is not a measurement")

    def __str__(self) -> str:
        blocks = f" with blocks ×{self.block_scale:g}" * (self.block_scale != 1)
        rival = f", against {self.common_seconds * 1e3:.3g} ms for common"
        if self.backend == "common":
            rival = ", and no native that agreed with it was clearly faster"
        elif self.seconds >= self.common_seconds:
            rival += ", which is no clear difference"
        return f"tuned: {self.backend}{blocks} took {self.seconds * 1e3:.3g} ms{rival}"


Table = dict[tuple[str, str, str], Measurement]
"""By device, JAX version and call."""


def path() -> Path:
    if given := os.environ.get("RLX_TUNING_FILE"):
        return Path(given)
    home = Path(os.path.expanduser("~"))
    usual = {"darwin": home / "Library/Caches", "win32": home / "AppData/Local"}
    folder = os.environ.get("XDG_CACHE_HOME") or usual.get(sys.platform, home / ".cache")
    return Path(folder, "rlx-jax", "tuning.json")


def has_any() -> bool:
    return bool(_known(path()))


def lookup(target: Target, call: str) -> Measurement | None:
    return _known(path()).get(_key(target, call))


def is_saved() -> bool:
    """Whether the file holds all that this process has measured."""
    try:
        return _read(path()).keys() >= _known(path()).keys()
    except (OSError, ValueError):
        return False


def record(target: Target, found: dict[str, Measurement]) -> None:
    """Keeps measurements for this process and, if the file allows, for later ones."""
    from filelock import FileLock

    file, new = path(), {_key(target, call): each for call, each in found.items()}
    _known(file).update(new)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock", timeout=_LOCK_SECONDS):
            _write(file, _read(file) | new)
    except (OSError, ValueError) as error:
        _warn(file, error, "What was just tuned lasts only as long as this process")


def _key(target: Target, call: str) -> tuple[str, str, str]:
    cores = f", {target.cores} cores" * (target.platform == "cpu")
    return target.device_kind + cores, jax.__version__, call


@functools.lru_cache(maxsize=4)
def _known(file: Path) -> Table:
    """Read once, so that `explain` and the compiler agree whatever other processes write."""
    try:
        return _read(file)
    except (OSError, ValueError) as error:
        _warn(file, error, "Kernels are chosen without it")
        return {}


def _warn(file: Path, error: Exception, effect: str) -> None:
    warnings.warn(
        f"rlx-jax cannot use its tuning file {file}: {error}. {effect}. Remove the file, or set "
        "RLX_TUNING_FILE to another.",
        stacklevel=3,
    )


def _read(file: Path) -> Table:
    try:
        content = json.loads(file.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(
                f"it has format {content['format']!r}, and this release knows {FORMAT}"
            )
        return {
            (device, version, call): Measurement(**fields)
            for device, versions in content["devices"].items()
            for version, calls in versions.items()
            for call, fields in calls.items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"it is damaged ({error!r})") from error


def _write(file: Path, table: Table) -> None:
    if file.exists() and not os.access(file, os.W_OK):
        raise PermissionError("it is read-only")
    devices: dict[str, Any] = {}
    for (device, version, call), each in table.items():
        devices.setdefault(device, {}).setdefault(version, {})[call] = dataclasses.asdict(each)
    with replacing(file) as stream:
        content = {"format": FORMAT, "devices": devices}
        stream.write(json.dumps(content, indent=1, sort_keys=True).encode())
