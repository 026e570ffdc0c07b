"""What the readers of scene files share."""

import warnings

import numpy as np

from rlx_jax.lowering.common.splats.harmonics import COEFFICIENT_COUNTS


class FormatError(ValueError):
    """Raised with what is wrong with a file. `load` adds the file's name."""


def cut_short(what: str, needed: int, held: int, unit: str = "bytes") -> FormatError:
    """Returns the error for a file that holds less than its header declares."""
    return FormatError(
        f"it is cut short: {what} need {needed:,} {unit}, but it holds {held:,}, so "
        f"{needed - held:,} are missing. Download or export it again."
    )


def warn(message: str) -> None:
    warnings.warn(f"rlx.splat.load: {message}", stacklevel=2)


def harmonics(constant: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Joins the coefficient of degree 0 and the others into `[N, K, 3]`, up to degree 3."""
    most = COEFFICIENT_COUNTS[-1] - 1
    if rest.shape[1] > most:
        warn("the harmonics of degree 4 are dropped, since the renderer stops at degree 3.")
    return np.concatenate([constant[:, None], rest[:, :most]], 1, dtype=np.float32)


def with_largest(others: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Returns unit quaternions, from their three smallest entries and the place of the largest."""
    largest = np.sqrt(np.maximum(1 - (others * others).sum(1, keepdims=True), 0))
    sources = np.array([[3, 0, 1, 2], [0, 3, 1, 2], [0, 1, 3, 2], [0, 1, 2, 3]])
    return np.take_along_axis(np.hstack([others, largest]), sources[place], 1)


def bit_fields(words: np.ndarray, *widths: int) -> np.ndarray:
    """Splits words into `[N, fields]` of these widths, from the highest bits to the lowest."""
    sizes = np.array(widths, np.uint32)
    shifts = sizes.sum(dtype=np.uint32) - sizes.cumsum(dtype=np.uint32)
    return (words.astype(np.uint32)[:, None] >> shifts) & (2**sizes - 1)
