"""Compares a pretrained language model's logits and gradients before and after `rlx.accelerate`.

pip install ".[examples]"
python examples/accelerate_llama.py [MODEL]
"""

import argparse
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import llama

import rlx_jax as rlx

# The opening of Jane Austen's Pride and Prejudice (1813), which is in the public domain.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be on "
    "his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered as the rightful property of some one or other of "
    'their daughters. "My dear Mr. Bennet," said his lady to him one day, "have you heard that '
    'Netherfield Park is let at last?" Mr. Bennet replied that he had not.'
)
TOLERANCE = 1e-4


def difference(ours: Any, stock: Any) -> float:
    """The largest ‖ours − stock‖ / ‖stock‖ of any array."""
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True)
    return float(jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max())


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Compare a Llama-style model with and without rlx."
    )
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face Hub, or a folder",
    )
    parser.add_argument("--steps", type=int, default=7, help="training steps to time")
    options = parser.parse_args()
    # Accelerators otherwise multiply float32 in fewer bits, which would drown the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")

    folder = llama.locate(options.model)
    tokenizer = llama.load_tokenizer(folder)
    stock = llama.load(folder)
    fast = rlx.accelerate(stock)  # The one line.
    models = {"stock": stock, "rlx": fast}

    tokens = jnp.array([tokenizer.encode(TEXT).ids])
    forward = jax.jit(lambda model: model(tokens))
    logits = difference(forward(fast), forward(stock))
    print(f"Logits of {tokens.size} tokens differ by {logits:.1e}")

    step = jax.jit(jax.value_and_grad(llama.loss))
    gradients = difference(step(fast, tokens), step(stock, tokens))
    print(f"\nThe loss and every gradient differ by at most {gradients:.1e}")

    for device in (None, "h100"):
        print(f"\n{rlx.explain(step, fast, tokens, device=device)}")

    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(max(options.steps, 1)):
        for name, model in models.items():
            start = time.perf_counter()
            jax.block_until_ready(step(model, tokens))
            times[name].append(time.perf_counter() - start)
    print("\nTraining step, median of interleaved runs")
    for name, seconds in times.items():
        print(f"  {name:>5}: {statistics.median(seconds) * 1e3:.0f} ms")

    agree = logits < TOLERANCE and gradients < TOLERANCE
    print("\nThe two models agree." if agree else "\nThe two models DISAGREE.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
