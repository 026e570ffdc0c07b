"""Real scenes for the splat tests, and a measure of how close two images are."""

import os
from pathlib import Path

import numpy as np
import pytest


def real_file(name):
    folder = os.environ.get("RLX_SPLAT_DATA")
    if not folder:
        pytest.skip("RLX_SPLAT_DATA does not name a folder of real scenes")
    return Path(folder, name)


def psnr(got, want):
    return -10 * np.log10(np.mean((np.asarray(got, np.float64) - want) ** 2))
