"""Races SmolLM2 on packed weights against stock float32, and against llama.cpp on the same files.

    python examples/llama_gguf.py f16.gguf
    for type in Q8_0 Q4_0 Q4_K_M; do llama-quantize f16.gguf $type.gguf $type; done
    PYTHONPATH=examples python benchmarks/packed.py Q8_0.gguf Q4_0.gguf Q4_K_M.gguf [--perplexity]

llama.cpp's programs must be on the PATH. The contenders take turns, and each figure is the median
of the rounds.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import llama
import llama_gguf

TEXT = Path(llama.__file__).with_name("data") / "alice.txt"
STEPS, PROMPT = 64, 512
THREADS = str(os.cpu_count())


def timers(model: llama.Llama) -> Callable[[], tuple[float, float]]:
    """Returns a function that gives the tokens a second in decoding, and in a prompt."""
    start = llama.prefill(model, jnp.ones((1, 1), int), STEPS + 1)
    prompt = jnp.arange(PROMPT)[None]

    def rate(count: int, run: Callable[[], object]) -> float:
        begin = time.perf_counter()
        jax.block_until_ready(run())
        return count / (time.perf_counter() - begin)

    decode, prefill = (
        llama.decode.lower(model, start).compile(),
        llama.prefill.lower(model, prompt, 1).compile(),
    )

    def both() -> tuple[float, float]:
        return rate(STEPS, lambda: decode(model, start)), rate(
            PROMPT, lambda: prefill(model, prompt)
        )

    both()
    return both


def llama_cpp(path: Path) -> tuple[float, float]:
    sizes = ["-p", str(PROMPT), "-n", str(STEPS), "-r", "1", "-t", THREADS]
    command = ["llama-bench", "-m", str(path), *sizes, "-o", "json"]
    prompt, decoding = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return decoding["avg_ts"], prompt["avg_ts"]


def llama_cpp_perplexity(path: Path, chunks: int) -> float:
    sizes = ["-c", str(llama.WINDOW), "--chunks", str(chunks), "-t", THREADS]
    command = ["llama-perplexity", "-m", str(path), "-f", str(TEXT), *sizes]
    log = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.stdout + log.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description="Race packed weights against llama.cpp.")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", action="store_true", help="measure that, and not speed")
    parser.add_argument("--chunks", type=int, default=8, help="windows of text for the perplexity")
    options = parser.parse_args()
    folder = llama.locate(llama_gguf.MODEL)
    models = {"stock float32": llama.load(folder)}
    for path in options.files:
        model = models[path.stem] = llama_gguf.load(path)[0]
        models[f"{path.stem}, int8 inputs"] = llama_gguf.with_activations(model, "int8")
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
        print(f"{path.stem}: the weights take {size / path.stat().st_size:.3f} of the file's size")
    if options.perplexity:
        tokens = list(llama.load_tokenizer(folder).encode(TEXT.read_text("utf-8")).ids)
        for name, model in models.items():
            print(f"{name}: {llama.perplexity(model, tokens[: options.chunks * llama.WINDOW]):.3f}")
        for path in options.files:
            print(f"{path.stem}, llama.cpp: {llama_cpp_perplexity(path, options.chunks):.3f}")
        return
    contenders = {name: timers(model) for name, model in models.items()}
    contenders |= {f"{p.stem}, llama.cpp": lambda p=p: llama_cpp(p) for p in options.files}
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(options.rounds)]

    def ratio(name: str, other: str, which: int) -> float:
        return statistics.median(each[name][which] / each[other][which] for each in rounds)

    for name in sorted(contenders):
        rivals = {"stock": "stock float32", "llama.cpp": f"{name.partition(',')[0]}, llama.cpp"}
        for which, work in enumerate(("decoding", "prompt")):
            rate = statistics.median(each[name][which] for each in rounds)
            ratios = (
                f"{ratio(name, rival, which):.2f}× {label}"
                for label, rival in rivals.items()
                if rival in contenders
            )
            print(f"{name}, {work}: {rate:.0f} tokens/s, {', '.join(ratios)}")


if __name__ == "__main__":
    main()
