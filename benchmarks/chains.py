"""Elementwise chains inside the kernel beside them, against the same code without `fuse`.

python benchmarks/chains.py
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.workload import PASSES, Function, Workload, layer_workload
from rlx_jax.timing import keep_freed_memory, race, runner, speedup

SECONDS = 4


def workload(f: Function, data: list[tuple[int, ...]], *weights: tuple[int, ...]) -> Workload:
    return layer_workload("float32", data, weights, rlx.fuse(f), f)


def mlp(activation: Callable[[Array], Array]) -> Workload:
    def run(x: Array, up: Array, down: Array) -> Array:
        return activation(x @ up) @ down

    return workload(run, [(1024, 320)], (320, 1280), (1280, 320))


def geglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return (nn.gelu(x @ gate) * (x @ up)) @ down


def norm(layer: nn.Module, x: Array) -> Array:
    return jnp.asarray(layer.apply({}, x))


_GROUP = nn.GroupNorm(use_scale=False, use_bias=False)
_LAYER = nn.LayerNorm(use_scale=False, use_bias=False)

WORKLOADS = {
    "MLP with quick-GELU": mlp(lambda z: z * nn.sigmoid(1.702 * z)),
    "MLP with squared ReLU": mlp(lambda z: nn.relu(z) ** 2),
    "MLP with GeGLU": workload(geglu, [(1024, 320)], (320, 1280), (320, 1280), (1280, 320)),
    "GroupNorm, then Mish": workload(lambda x: jax.nn.mish(norm(_GROUP, x)), [(2, 64, 64, 256)]),
    "GELU, then LayerNorm": workload(lambda x: norm(_LAYER, nn.gelu(x)), [(4096, 1024)]),
}


def main() -> None:
    keep_freed_memory()
    for name, work in WORKLOADS.items():
        args, cells = work.draw(), []
        for title, make in PASSES.items():
            built = [jax.jit(make(f)).lower(*args).compile() for f in (work.stock, work.ours)]
            stock, ours = race(dict(enumerate(runner(f, *args) for f in built)), SECONDS).values()
            sizes = [getattr(f.memory_analysis(), "temp_size_in_bytes", 0) / 2**20 for f in built]
            cells.append(
                f"{title} {speedup(stock, ours):.2f}× ({np.median(ours) * 1e3:.1f} ms, "
                f"{sizes[1]:.0f} of {sizes[0]:.0f} MiB)"
            )
        print(f"{name} {work.label}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
