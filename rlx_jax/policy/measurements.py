"""Holds what `tune` has measured, for the choice of a lowering to look up."""

import functools
import os
import sys
import warnings
from pathlib import Path

import jax

from rlx_jax.policy import tuning_file
from rlx_jax.policy.targets import Target
from rlx_jax.policy.tuning_file import Measurement, Table

_LOCK_SECONDS = 30


def path() -> Path:
    """Returns where the tuning file is kept."""
    if given := os.environ.get("RLX_TUNING_FILE"):
        return Path(given)
    home = Path(os.path.expanduser("~"))
    usual = {"darwin": home / "Library/Caches", "win32": home / "AppData/Local"}
    folder = os.environ.get("XDG_CACHE_HOME") or usual.get(sys.platform, home / ".cache")
    return Path(folder, "rlx-jax", "tuning.json")


def has_any() -> bool:
    """Returns whether anything is tuned. If not, callers need not build a tuning key."""
    return bool(_known(path()))


def lookup(target: Target, call: str) -> Measurement | None:
    """Returns the measurement for a tuning key, on this device and this version of JAX."""
    known = _known(path())
    # The second key finds an entry of format 1, which did not say what its epilogue was.
    keys = (_key(target, text) for text in (call, tuning_file.with_any_epilogue(call)))
    return next(filter(None, map(known.get, keys)), None)


def is_saved() -> bool:
    """Returns whether the file holds all that this process has measured."""
    try:
        return tuning_file.read(path()).keys() >= _known(path()).keys()
    except (OSError, ValueError):
        return False


def record(target: Target, found: dict[str, Measurement]) -> None:
    """Keeps measurements for this process and, if the file allows, for later ones."""
    from filelock import FileLock

    file, new = path(), {_key(target, call): each for call, each in found.items()}
    _known(file).update(new)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # The file is read again under the lock, so that another process's entries survive.
        with FileLock(f"{file}.lock", timeout=_LOCK_SECONDS):
            tuning_file.write(file, tuning_file.read(file) | new)
    except (OSError, ValueError) as error:
        _warn(file, error, "What was just tuned lasts only as long as this process")


def _key(target: Target, call: str) -> tuple[str, str, str]:
    cores = f", {target.cores} cores" * (target.platform == "cpu")
    return target.device_kind + cores, jax.__version__, call


@functools.lru_cache(maxsize=4)
def _known(file: Path) -> Table:
    """Reads the file once, so that `explain` and the compiler agree whatever others write."""
    try:
        return tuning_file.read(file)
    except (OSError, ValueError) as error:
        _warn(file, error, "Kernels are chosen without it")
        return {}


def _warn(file: Path, error: Exception, effect: str) -> None:
    warnings.warn(
        f"rlx-jax cannot use its tuning file {file}: {error}. {effect}. Remove the file, or set "
        "RLX_TUNING_FILE to another.",
        stacklevel=3,
    )
