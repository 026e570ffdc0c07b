"""The splat renderer against one that pads every tile to the longest, and as a scene grows.

python benchmarks/splats.py plant.splat
"""

import argparse
from typing import Any

import jax
import numpy as np

import rlx_jax as rlx
from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.specs.splats.workloads import View
from rlx_jax.bench.workload import PASSES, PassName, Workload
from rlx_jax.splat import Scene
from rlx_jax.timing import keep_freed_memory, race, runner, speedup

SECONDS = 20
SIZE: dict[str, Any] = {"width": 512, "height": 512}


def measure(programs: dict[str, tuple[Workload, str, PassName]]) -> dict[str, np.ndarray]:
    """Races programs, each a workload, whose function to take, and a pass."""
    built = {}
    for name, (workload, whose, which) in programs.items():
        args = workload.draw()
        built[name] = jax.jit(PASSES[which](getattr(workload, whose))).lower(*args).compile(), args
    times = race({name: runner(f, *args) for name, (f, args) in built.items()}, SECONDS)
    for name, (compiled, _) in built.items():
        mib = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"{name}: {np.median(times[name]) * 1e3:,.1f} ms, temporaries {mib:,.0f} MiB")
    return times


def against_padding(workload: Workload) -> None:
    for which in PASSES:
        times = measure({f"{w} {which}": (workload, w, which) for w in ("stock", "ours")})
        print(f"  speed-up: {speedup(*times.values()):.1f}×", flush=True)


def cost_of_the_backward(workload: Workload) -> None:
    times = measure({which: (workload, "ours", which) for which in reversed(PASSES)})
    print(f"  forward + backward: {speedup(*times.values()):.2f}× the forward", flush=True)


def growth(scene: Scene, camera: list[jax.Array]) -> None:
    """Races a scene against ten copies of it, all made fainter so that few pixels stop early."""
    rng = np.random.default_rng(0)
    many = Scene(*(np.concatenate([array] * 10) for array in scene))
    nudges = rng.normal(size=many.means.shape) * many.scales.mean(1, keepdims=True)
    many = many._replace(means=many.means + nudges.astype("f4"), opacities=many.opacities / 10)
    few = Scene(*(array[: len(scene.means)] for array in many))
    workloads = [View([*each, *camera], **SIZE).render() for each in (many, few)]
    for which in PASSES:
        times = measure({f"{w.label}, {which}": (w, "ours", which) for w in workloads})
        print(f"  ten times the Gaussians: {speedup(*times.values()):.1f}× the time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", help="a .ply, .splat or .spz file")
    options = parser.parse_args()
    keep_freed_memory()
    scene = rlx.splat.load(options.scene)
    camera = [array[0] for array in rlx.splat.orbit(scene, 1, **SIZE)]
    workload = View([*scene, *camera], **SIZE).render()
    print(workload.label)
    cost_of_the_backward(workload)
    against_padding(workload)
    growth(scene, camera)
    if jax.default_backend() != "cpu":
        benchmark = BENCHMARKS["gaussian_splat_render"]
        workload = benchmark.build("float32", **benchmark.sizes.accelerator)
        print(workload.label)
        cost_of_the_backward(workload)


if __name__ == "__main__":
    main()
