"""Races `rlx.spd.karcher_mean` against pyRiemann's, on 256 covariance matrices of 22 × 22.

    pip install pyriemann
    python benchmarks/spd.py

pyRiemann works in float64. Beside our float32 it stops at a residual of 1e-5, and beside float64 at
its default of 1e-8. Errors are relative to its mean at 1e-12.
"""

import functools
import importlib

import jax
import numpy as np

import rlx_jax as rlx
from rlx_jax.timing import keep_freed_memory, race, runner, speedup


def covariances(spread: float, count: int = 256, size: int = 22) -> np.ndarray:
    """Returns those of 100 samples of mixed sources, whose loudness varies by `exp(spread)`."""
    draw = np.random.default_rng(0).standard_normal
    sources = draw((count, size, 100)) * np.exp(spread * draw((count, size, 1)))
    signals = (np.eye(size) + draw((size, size)) / size) @ sources
    return signals @ signals.mT / 100


def main() -> None:
    keep_freed_memory()
    theirs = importlib.import_module("pyriemann.utils.mean").mean_riemann
    for spread in (0.1, 1.0):
        x = covariances(spread)
        exact = theirs(x, tol=1e-12, maxiter=500)
        print(f"The median condition number is {np.median(np.linalg.cond(x)):,.0f}.")
        for dtype, tol in (("float32", 1e-5), ("float64", 1e-8)):
            with jax.enable_x64(dtype == "float64"):
                own = x.astype(dtype)
                contenders = {
                    "rlx": functools.partial(jax.jit(rlx.spd.karcher_mean), jax.device_put(own)),
                    "pyRiemann": functools.partial(theirs, x, tol=tol),
                }
                times = race({name: runner(f) for name, f in contenders.items()}, seconds=2)
                for name, f in contenders.items():
                    error = np.linalg.norm(np.asarray(f()) - exact) / np.linalg.norm(exact)
                    speed = speedup(times["pyRiemann"], times[name])
                    took = 1e3 * np.median(times[name])
                    print(f"{dtype}, {name}: {took:.1f} ms, {speed:.1f}×, error {error:.0e}")


if __name__ == "__main__":
    main()
