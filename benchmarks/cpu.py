"""The `llvm` backend against stock JAX and PyTorch, and its share of what the CPU can do.

PYTHONPATH=examples python benchmarks/cpu.py [kernels] [matmuls] [bert] [decoding] [compiling]
"""

import functools
import sys
from typing import Any

import cpu_limits
import jax
import jax.numpy as jnp
import llama
import numpy as np
from flax import nnx
from fusion import SMOLLM2
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench import measure
from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.workload import Workload, layer_workload, training_pass
from rlx_jax.timing import Runner, cold_seconds, keep_freed_memory, race, runner, speedup

SECONDS = 6


def report(title: str, runners: dict[str, Runner], note: str = "") -> None:
    """Races "stock", "rlx" and maybe "PyTorch". Any other contender is a limit."""
    times = race(runners, SECONDS)
    parts = [f"stock {np.median(times['stock']) * 1e3:.3g} ms"]
    for name, own in times.items():
        if name in ("rlx", "PyTorch"):
            parts.append(f"{name} {speedup(times['stock'], own):.2f}×")
        elif name != "stock":
            limit = f"{speedup(times['stock'], own):.2f}×"
            parts.append(f"{speedup(own, times['rlx']):.0%} of {name} ({limit})")
    print(f"{title}: {', '.join(parts)}{note}", flush=True)


def train(title: str, workload: Workload, flops: float | None = None) -> None:
    """Races the training pass. With no `flops`, the limit is that of copying the arrays."""
    args = workload.draw()
    built = {
        name: measure.compile_contender(training_pass(f), *args)
        for name, f in (("stock", workload.stock), ("rlx", workload.ours))
    }
    runners: dict[str, Runner] = {name: contender.run for name, contender in built.items()}
    if passes := measure.torch_passes(workload, *args):
        runners["PyTorch"] = passes["forward_backward"].run
    if flops:
        runners["the FMA peak"] = cpu_limits.arithmetic(flops)
    else:
        runners["a copy"] = measure.copier(workload.least_bytes(training=True)).run
    sizes = " / ".join(f"{(built[n].temporary_bytes or 0) / 2**20:.1f}" for n in ("rlx", "stock"))
    report(f"{title} {workload.label}", runners, f"; temporaries {sizes} MiB")


def kernels() -> None:
    def usual(name: str, flops: float | None = None) -> None:
        train(name, BENCHMARKS[name].build("float32", **BENCHMARKS[name].sizes.cpu), flops)

    for name in BENCHMARKS:
        if name.endswith("_norm") or name.startswith("softmax"):
            usual(name)
    # Attention has seven matmuls, of which a causal mask leaves half. The loss has four.
    usual("dot_product_attention", 7 * 8 * 2048**2 * 64)
    unmasked = BENCHMARKS["dot_product_attention"].build("float32", (2, 512, 12, 64), keys=512)
    train("dot_product_attention", unmasked, 7 * 2 * 24 * 512**2 * 64)
    usual("linear_cross_entropy", 4 * 2 * 2048 * 512 * 32000)
    # The scan has 53 vector operations for each element of the state, in each step.
    usual("selective_scan", 2 * 53 * 2048 * 512 * 16)


def matmuls() -> None:
    def gelu_layer(x: Array, kernel: Array, bias: Array) -> Array:
        return jax.nn.gelu(x @ kernel + bias)

    def in_torch(torch: Any, x: Any, kernel: Any, bias: Any) -> Any:
        return torch.nn.functional.gelu(torch.addmm(bias, x, kernel), approximate="tanh")

    for dtype in ("float32", "bfloat16"):
        for rows, depth, width in ((1024, 768, 3072), (2048, 576, 576), (64, 768, 3072)):
            shapes = [(rows, depth)], [(depth, width), (width,)]
            for name, f, torch in (
                ("matmul", lambda x, kernel: x @ kernel, lambda _, x, kernel: x @ kernel),
                ("matmul, bias and gelu", gelu_layer, in_torch),
            ):
                weights = shapes[1][: 1 + (f is gelu_layer)]
                workload = layer_workload(dtype, shapes[0], weights, rlx.fuse(f), f, torch)
                train(f"{name}, {dtype}", workload, 6 * rows * depth * width)


class BertBlock(nnx.Module):
    """A layer of BERT-base."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(12, 768, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(768, 3072, rngs=rngs), nnx.Linear(3072, 768, rngs=rngs)
        self.first, self.second = nnx.LayerNorm(768, rngs=rngs), nnx.LayerNorm(768, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.first(x + self.attention(x))
        return self.second(x + self.down(nnx.gelu(self.up(x), approximate=False)))


def bert() -> None:
    stock, step = BertBlock(nnx.Rngs(0)), training_pass(lambda model, x: model(x))
    x, cotangent = jax.random.normal(jax.random.key(0), (2, 2, 512, 768))
    runners: dict[str, Runner] = {
        name: measure.compile_contender(step, [model, x], cotangent).run
        for name, model in (("stock", stock), ("rlx", rlx.accelerate(stock)))
    }
    if torch := measure.import_torch():
        block = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
        given, seed = torch.randn(x.shape, requires_grad=True), torch.randn(x.shape)
        wanted = [given, *block.parameters()]
        runners["PyTorch"] = runner(
            lambda: torch.autograd.grad(block(given), wanted, seed), wait=id
        )
    flops = 6 * 1024 * 12 * 768**2 + 7 * 2 * 24 * 512**2 * 64
    report("BERT-base block [2, 512]", runners | {"the FMA peak": cpu_limits.arithmetic(flops)})


def decoding() -> None:
    """Races the steps after a prompt of 64 tokens. Speed does not depend on the weights' values."""
    steps = 64
    for dtype, batch in (("float32", 1), ("float32", 4), ("bfloat16", 1), ("bfloat16", 4)):
        drawn = llama.Llama(SMOLLM2, nnx.Rngs(0), dtype)
        stock = jax.tree.map(lambda array, dtype=dtype: array.astype(dtype), drawn)
        start = llama.prefill(stock, jnp.ones((batch, 64), jnp.int32), 1 + steps)
        runners: dict[str, Runner] = {
            name: runner(llama.decode.lower(model, start).compile(), model, start)
            for name, model in (("stock", stock), ("rlx", rlx.accelerate(stock)))
        }
        read = cpu_limits.reading(sum(array.nbytes for array in jax.tree.leaves(stock)))
        runners["reading the weights"] = lambda calls, read=read: read(calls * steps)
        report(f"{steps} steps of SmolLM2-135M, {dtype}, batch {batch}", runners)


def compiling() -> None:
    """Each round has its own length, so that no kernel of an earlier one serves again."""
    config = llama.Config(49152, 576, 1536, 12, 9, 3, tie_word_embeddings=True)
    stock = nnx.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0)))
    models, lengths = (stock, rlx.accelerate(stock)), iter(range(512, 2049, 128))

    def build(f: Any, model: llama.Llama, length: int) -> None:
        jax.jit(f).lower(model, jax.ShapeDtypeStruct((1, length + 1), np.int32)).compile()

    for title, f in (("training step", jax.value_and_grad(llama.loss)), ("forward", llama.loss)):
        rounds = [
            [cold_seconds(functools.partial(build, f, model, length)) for model in models]
            for _, length in zip(range(5), lengths, strict=False)
        ]
        before, after = np.array(rounds).T
        ratio = speedup(after, before)
        print(
            f"trace + compile of 12 layers, {title}: stock {np.median(before):.2f} s, "
            f"rlx {ratio:.2f}× as long"
        )


def main() -> None:
    keep_freed_memory()
    parts = {f.__name__: f for f in (kernels, matmuls, bert, decoding, compiling)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
