"""Attention at other sizes than `rlx-jax compare`'s, and a whole Llama block, against stock.

PYTHONPATH=examples python benchmarks/transformer.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from finetune_llama import by_hand
from flax import nnx

from rlx_jax.bench.specs import BENCHMARKS
from rlx_jax.bench.workload import Function, forward_pass, training_dtype, training_pass
from rlx_jax.policy.targets import default_device, device_target
from rlx_jax.timing import keep_freed_memory, race, runner, speedup

SECONDS = 10
ATTENTION = BENCHMARKS["dot_product_attention"]


def temporary_mib(compiled: Any) -> str:
    return f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:,.1f}"


def report(title: str, programs: dict[str, tuple[Any, Any]]) -> None:
    """Races "stock" and "rlx", each a function and its arguments."""
    built = {
        name: (jax.jit(f).lower(*args).compile(), args) for name, (f, args) in programs.items()
    }
    times = race({name: runner(f, *args) for name, (f, args) in built.items()}, SECONDS)
    print(
        f"{title}: {speedup(times['stock'], times['rlx']):.2f}×; stock takes "
        f"{np.median(times['stock']) * 1e3:.3g} ms; temporaries "
        f"{temporary_mib(built['rlx'][0])} / {temporary_mib(built['stock'][0])} MiB",
        flush=True,
    )


def attention(make_pass: Function, dtype: str, **size: object) -> None:
    workload = ATTENTION.build(dtype, **size)
    args, functions = workload.draw(), {"stock": workload.stock, "rlx": workload.ours}
    title = f"{make_pass.__name__}, attention {workload.label}"
    report(title, {name: (make_pass(f), args) for name, f in functions.items()})


def memory_growth(dtype: str, shape: tuple[int, ...]) -> None:
    for factor in (1, 10):
        workload = ATTENTION.build(dtype, (shape[0], factor * shape[1], *shape[2:]))
        lowered = jax.jit(training_pass(workload.ours)).lower(workload.types, workload.result_type)
        print(f"attention {workload.label}: temporaries {temporary_mib(lowered.compile())} MiB")


def block(dtype: str) -> None:
    stock = llama.Block(llama.Config(0, 512, 1408, 1, 8, 8), nnx.Rngs(0))
    stock = jax.tree.map(lambda array: array.astype(dtype), stock)
    x, cotangent = jax.random.normal(jax.random.key(0), (2, 1, 2048, 512), jnp.dtype(dtype))
    f, models = training_pass(llama.Block.__call__), {"stock": stock, "rlx": by_hand(stock)}
    title = f"training_pass, Llama block {list(x.shape)}"
    report(title, {name: (f, ([model, x], cotangent)) for name, model in models.items()})


def main() -> None:
    keep_freed_memory()
    target = device_target(default_device())
    dtype = training_dtype(target)
    shape = (
        ATTENTION.build(dtype, **ATTENTION.sizes.choose(target.platform, small=False))
        .types[0]
        .shape
    )
    memory_growth(dtype, shape)
    attention(training_pass, dtype, shape=shape, softcap=30.0)  # A call that cuDNN refuses.
    for batch in (1, 8):
        attention(training_pass, dtype, shape=(batch, 128, *shape[2:]))
    for key_heads in (None, 2):
        one_step = (shape[0], 1, *shape[2:])
        attention(forward_pass, dtype, shape=one_step, keys=shape[1], key_heads=key_heads)
    block(dtype)


if __name__ == "__main__":
    main()
