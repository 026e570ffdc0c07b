"""Gaussians and cameras for the splat tests."""

import os
from pathlib import Path

import numpy as np
import pytest


def random_scene(*shape, coefficients=None, size=0.3, seed=0):
    """Around `(0, 0, 4)`, in front of the identity view. Some are opaque enough to be clamped."""
    rng = np.random.default_rng([seed, *shape])
    color = (3,) if coefficients is None else (coefficients, 3)
    arrays = (
        rng.normal([0, 0, 4], [1.5, 1.2, 0.8], (*shape, 3)),
        rng.normal(size=(*shape, 4)),
        size * np.exp(rng.normal(0, 0.6, (*shape, 3))),
        np.minimum(rng.uniform(0, 1.2, shape), 1),
        rng.uniform(0, 1, (*shape, 3)) if coefficients is None else rng.normal(size=shape + color),
    )
    return [array.astype(np.float32) for array in arrays]


def camera(width, height):
    """Slightly turned, with oblong pixels and the principal point off centre."""
    (c, s), focal = (np.cos(0.1), np.sin(0.1)), 0.9 * width
    viewmat = [[c, 0, s, -0.3], [0, 1, 0, 0.1], [-s, 0, c, 0.2], [0, 0, 0, 1]]
    intrinsics = [[focal, 0, 0.45 * width], [0, 1.1 * focal, 0.6 * height], [0, 0, 1]]
    return [np.float32(viewmat), np.float32(intrinsics)]


def real_file(name):
    folder = os.environ.get("RLX_SPLAT_DATA")
    if not folder:
        pytest.skip("RLX_SPLAT_DATA does not name a folder of real scenes")
    return Path(folder, name)


def psnr(got, want):
    return -10 * np.log10(np.mean((np.asarray(got, np.float64) - want) ** 2))
