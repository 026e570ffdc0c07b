"""SmolLM2 under `accelerate` alone against the same model calling rlx by hand, and what the passes
cost.

PYTHONPATH=examples python benchmarks/fusion.py [step] [passes]
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import llama
import numpy as np
from finetune_llama import by_hand
from flax import nnx

import rlx_jax as rlx
from rlx_jax.passes.pipeline import fuse_program
from rlx_jax.timing import cold_seconds, keep_freed_memory, race, runner, speedup

SMOLLM2 = llama.Config(49152, 576, 1536, 30, 9, 3, 1e-5, 100000.0, tie_word_embeddings=True)
ROUNDS = 3


def three_ways(stock: llama.Llama) -> dict[str, llama.Llama]:
    """All have the same plain loss."""
    models = {"stock": stock, "by hand": by_hand(stock), "accelerate": rlx.accelerate(stock)}
    models["by hand"].cross_entropy = stock.cross_entropy
    return models


def step_times(length: int, seconds: float) -> None:
    models = three_ways(llama.Llama(SMOLLM2, nnx.Rngs(0)))
    tokens = np.random.default_rng(0).integers(SMOLLM2.vocab_size, size=(1, length + 1))
    step = jax.jit(jax.value_and_grad(llama.loss))
    report = rlx.explain(llama.loss, models["accelerate"], tokens)
    print(dict(collections.Counter(entry.name for entry in report)))

    built = {name: step.lower(model, tokens).compile() for name, model in models.items()}
    times = race({n: runner(built[n], models[n], tokens) for n in models}, seconds)
    for name, compiled in built.items():
        memory: Any = compiled.memory_analysis()
        print(
            f"length {length}, {name}: {np.median(times[name]):.2f} s, "
            f"{speedup(times[name], times['by hand']):.3f}× the time by hand, "
            f"temporaries {memory.temp_size_in_bytes >> 20:,} MiB",
            flush=True,
        )


def abstract(layers: int) -> tuple[llama.Llama, Any]:
    config = dataclasses.replace(SMOLLM2, num_hidden_layers=layers)
    model = nnx.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0)))
    return model, jax.ShapeDtypeStruct((1, 513), np.int32)


def compile_times() -> None:
    stock, tokens = abstract(30)
    models, jaxpr = three_ways(stock), jax.make_jaxpr(llama.loss)(stock, tokens)

    def build(transform: Any, model: llama.Llama) -> None:
        jax.jit(transform(llama.loss)).lower(model, tokens).compile()

    for title, transform in (("forward", lambda f: f), ("training step", jax.value_and_grad)):
        jobs: dict[str, Callable[[], object]] = {
            name: functools.partial(build, transform, model) for name, model in models.items()
        }
        jobs["the passes alone"] = functools.partial(fuse_program, jaxpr)
        rounds = np.array([list(map(cold_seconds, jobs.values())) for _ in range(ROUNDS)])
        for name, times in zip(jobs, rounds.T, strict=True):
            of_stock, of_hand = np.median(times[:, None] / rounds[:, :2], 0)
            print(
                f"trace + compile, {title}, {name}: {np.median(times):.2f} s, "
                f"{of_stock:.2f}× stock's, {of_hand:.2f}× that by hand",
                flush=True,
            )


def growth() -> None:
    sizes = (20, 80, 320)
    jaxprs = [jax.make_jaxpr(llama.loss)(*abstract(layers)) for layers in sizes]
    rounds = [
        [cold_seconds(functools.partial(fuse_program, j)) for j in jaxprs] for _ in range(ROUNDS)
    ]
    for layers, seconds in zip(sizes, np.median(rounds, 0), strict=True):
        print(
            f"passes on {layers} layers: {seconds:.2f} s, {1e3 * seconds / layers:.1f} ms a layer"
        )


def main() -> None:
    keep_freed_memory()
    parts = sys.argv[1:] or ["step", "passes"]
    if "passes" in parts:
        growth()
        compile_times()
    if "step" in parts:
        step_times(512, 60)


if __name__ == "__main__":
    main()
