"""Small and awkward layers under `fuse`, against stock. The kernels' cost rules rest on these.

python benchmarks/floors.py [--exportable] [WORD ...]

With --exportable no code is generated, as where the llvm backend cannot run.
"""

import functools
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import rlx_jax as rlx
from rlx_jax.api.contenders import compile_both
from rlx_jax.timing import keep_freed_memory, race, speedup

SECONDS = 0.3
Layer = tuple[str, Callable[..., Array], list[tuple[int, ...]]]
"""A name, a function of a list of arrays, and their shapes."""


def norm(arrays: list[Array], axes: tuple[int, ...] = (-1,), centres: bool = True) -> Array:
    x, scale = arrays
    x = x - x.mean(axes, keepdims=True) if centres else x
    return x * lax.rsqrt((x * x).mean(axes, keepdims=True) + 1e-5) * scale


def attention(arrays: list[Array]) -> Array:
    q, k, v = arrays
    seen = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)
    scores = jnp.where(seen, jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def convolutions(arrays: list[Array], stride: int = 1) -> Array:
    x, *kernels = arrays
    for kernel in kernels:
        numbers, groups = ("NHWC", "HWIO", "NHWC"), x.shape[3] // kernel.shape[2]
        x = lax.conv_general_dilated(x, kernel, [stride] * 2, "SAME", None, None, numbers, groups)
        x = jax.nn.relu(x) / kernel[..., 0].size ** 0.5
    return x


def mlp(arrays: list[Array]) -> Array:
    x, up, bias, down = arrays
    return jax.nn.gelu(x @ up + bias) @ down


def rotary(arrays: list[Array]) -> Array:
    (x,), half = arrays, arrays[0].shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * np.tile(0.9 ** np.arange(half), 2)
    return x * np.cos(angles) + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * np.sin(
        angles
    )


def loss(arrays: list[Array]) -> Array:
    labels = np.arange(len(arrays[0]))[:, None] % arrays[0].shape[1]
    return -jnp.take_along_axis(jax.nn.log_softmax(arrays[0]), labels, -1)


def layers() -> Iterator[Layer]:
    for rows, width in (1, 64), (1, 4096), (32, 64), (4096, 4), (4096, 16), (256, 256), (2048, 512):
        yield "layer norm", norm, [(rows, width), (width,)]
        yield "rms norm", functools.partial(norm, centres=False), [(rows, width), (width,)]
    for shape in (32, 1, 1, 64), (8, 4, 4, 16), (2, 7, 7, 512), (8, 32, 32, 3), (8, 32, 32, 32):
        yield "batch norm", functools.partial(norm, axes=(0, 1, 2)), [shape, shape[3:]]
    for batch, queries, keys, heads, size in [
        *((1, n, n, 4, 16) for n in (4, 16, 64)),
        *((64, n, n, 4, 32) for n in (4, 8, 16, 49)),
        (1, 1, 64, 8, 64),
        (8, 1, 512, 8, 64),
        (1, 1024, 8, 8, 64),
        (1, 256, 256, 1, 256),
    ]:
        yield "attention", attention, [(batch, n, heads, size) for n in (queries, keys, keys)]
    for image, kernel in [
        ((1, 8, 8, 16), (3, 3, 16, 16)),
        ((32, 28, 28, 1), (3, 3, 1, 32)),
        ((8, 32, 32, 3), (3, 3, 3, 8)),
        ((8, 32, 32, 8), (3, 3, 8, 8)),
        ((8, 32, 32, 16), (3, 3, 16, 16)),
        ((8, 32, 32, 16), (1, 1, 16, 16)),
        ((2, 64, 64, 64), (3, 3, 64, 3)),
        ((2, 64, 64, 64), (3, 3, 64, 6)),
        ((2, 64, 64, 3), (3, 3, 3, 64)),
        ((1, 96, 96, 128), (3, 3, 128, 128)),
        ((4, 32, 32, 64), (3, 3, 64, 64)),
        ((1, 4, 4, 512), (3, 3, 512, 512)),
        ((4, 32, 32, 32), (3, 3, 1, 32)),
    ]:
        yield "convolution", convolutions, [image, kernel]
    yield (
        "strided convolution",
        functools.partial(convolutions, stride=2),
        [(8, 32, 32, 32), (3, 3, 32, 64)],
    )
    yield "8 convolutions", convolutions, [(1, 24, 24, 256), *[(3, 3, 256, 256)] * 8]
    for rows, width in (1, 128), (32, 32), (32, 128), (4096, 32), (1024, 128), (128, 512):
        yield "mlp", mlp, [(rows, width), (width, 4 * width), (4 * width,), (4 * width, width)]
    for shape in (1, 64, 8, 64), (1, 512, 8, 16), (2, 1024, 8, 64):
        yield "rotary", rotary, [shape]
    for shape in (32, 10), (4096, 2), (4096, 10), (256, 1000):
        yield "loss", loss, [shape]


def measure(f: Callable[..., Array], arrays: list[Array], grad: bool) -> str:
    stock, fused, _ = compile_both(f, (arrays,), {}, grad=grad)
    times = race({"stock": stock.run, "rlx": fused.run}, SECONDS)
    backends = "+".join(sorted({entry.backend for entry in fused.explain()})) or "left alone"
    speed = speedup(times["stock"], times["rlx"])
    return (
        f"{speed:.2f}× of {np.median(times['stock']) * 1e6:.0f} µs, "
        f"{fused.temporaries / 1024:.0f} / {stock.temporaries / 1024:.0f} KiB, {backends}"
    )


def main() -> None:
    keep_freed_memory()
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    random = np.random.default_rng(0)
    print("Layer | Forward | Forward + backward")
    for name, f, shapes in layers():
        if not words or any(word in name for word in words):
            arrays = [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]
            with rlx.dispatch(exportable="--exportable" in sys.argv):
                figures = " | ".join(measure(f, arrays, grad) for grad in (False, True))
            print(name, *map(list, shapes[:2]), "|", figures, flush=True)


if __name__ == "__main__":
    main()
