"""Fine-tunes a pretrained language model twice, stock and on rlx, and compares the two runs.

pip install ".[examples]"
python examples/finetune_llama.py [MODEL] [--length 2048]
"""

import argparse
import dataclasses
import functools
import sys
import time
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from rich.progress import track

import rlx_jax as rlx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent / "data" / "alice.txt"

Model = TypeVar("Model", bound=nnx.Module)


def by_hand(stock: Model) -> Model:
    """A copy that calls rlx ops in place of its own functions, and so needs no fusion."""
    model = rlx.accelerate(stock, fuse=False)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, llama.Attention):
            module.attend, module.rope = rlx.dot_product_attention, rlx.rope
        elif isinstance(module, llama.MLP):
            module.swiglu = rlx.swiglu
        elif isinstance(module, llama.Llama):
            module.cross_entropy = rlx.linear_cross_entropy
    return model


@dataclasses.dataclass
class Run:
    """A model in training."""

    compiled: Any
    state: Any
    """The model and the optimizer's state."""
    peak_bytes: int
    temporary_bytes: int
    losses: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def start(cls, model: llama.Llama, learning_rate: float, tokens: np.ndarray) -> "Run":
        optimizer = optax.adamw(learning_rate)

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
            model, moments = state
            loss, gradients = jax.value_and_grad(llama.loss)(model, tokens)
            updates, moments = optimizer.update(gradients, moments, model)
            return (optax.apply_updates(model, updates), moments), loss

        own: Any = jax.tree.map(jnp.copy, model)  # A step overwrites its arrays.
        state = own, optimizer.init(own)
        compiled = step.lower(state, tokens).compile()
        memory: Any = compiled.memory_analysis()
        kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
        peak = kept - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        return cls(compiled, state, peak, memory.temp_size_in_bytes)

    def step(self, tokens: np.ndarray) -> None:
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.compiled(self.state, tokens))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def draw_batches(tokens: list[int], steps: int, batch: int, length: int) -> np.ndarray:
    """Random passages, `[steps, batch, length + 1]`: each input token has the next as its label."""
    if min(steps, batch, length) < 1 or length >= len(tokens):
        raise ValueError(
            f"Steps, batch and length must be positive, and the length below the text's "
            f"{len(tokens)} tokens, but they are {steps}, {batch} and {length}."
        )
    starts = np.random.default_rng(0).integers(len(tokens) - length, size=(steps, batch, 1))
    return np.array(tokens, np.int32)[starts + np.arange(length + 1)]


def fine_tune(stock: llama.Llama, batches: np.ndarray, learning_rate: float) -> dict[str, Run]:
    """The two runs take turns, so that both meet the same machine."""
    models = {"stock": stock, "rlx": by_hand(stock)}
    runs = {
        name: Run.start(model, learning_rate, batches[0])
        for name, model in track(models.items(), "Compiling")
    }
    for tokens in track(batches, "Training "):
        for run in runs.values():
            run.step(tokens)
    return runs


def loss_gap(runs: dict[str, Run]) -> float:
    return float(np.abs(np.divide(runs["rlx"].losses, runs["stock"].losses) - 1).max())


def summary(runs: dict[str, Run], batches: np.ndarray) -> str:
    """Times are medians over the steps. Memory is that of the compiled step."""
    tokens, stock, ours = batches[0, :, 1:].size, runs["stock"], runs["rlx"]
    lines = [
        f"{name:>5}: loss {run.losses[0]:.4f} → {run.losses[-1]:.4f}, "
        f"{tokens / np.median(run.seconds):,.0f} tokens a second, "
        f"peak memory {run.peak_bytes >> 20:,} MiB ({run.temporary_bytes >> 20:,} MiB temporary)"
        for name, run in runs.items()
    ]
    verdict = (
        f"rlx runs at {np.median(np.divide(stock.seconds, ours.seconds)):.2f}× the speed, in "
        f"{ours.temporary_bytes / stock.temporary_bytes:.0%} of the temporary memory. "
        f"The losses differ by at most {loss_gap(runs):.1e} of their size."
    )
    return "\n".join([*lines, verdict])


def plot(runs: dict[str, Run]) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    by_step, by_time, memory = figure.subplots(1, 3)
    for (name, run), style in zip(runs.items(), ("o-", ".--"), strict=True):
        by_step.plot(range(1, len(run.losses) + 1), run.losses, style, label=name)
        by_time.plot(np.cumsum(run.seconds), run.losses, style)
        memory.bar_label(memory.bar(name, run.peak_bytes / 2**30), fmt="%.2f")
    by_step.set(xlabel="step", ylabel="loss")
    by_step.locator_params("x", integer=True)
    by_step.legend(frameon=False)
    by_time.set(xlabel="seconds")
    memory.margins(y=0.1)
    memory.set(ylabel="peak memory, GiB")
    return figure


def main() -> int:
    parser = argparse.ArgumentParser(description="Fine-tune a Llama-style model, stock and on rlx.")
    parser.add_argument("model", nargs="?", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file to train on")
    parser.add_argument("--length", type=int, default=512, help="tokens in a passage")
    parser.add_argument("--batch", type=int, default=1, help="passages in a step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, default=Path("finetune.png"))
    options = parser.parse_args()

    folder = llama.locate(options.model)
    tokens = llama.load_tokenizer(folder).encode(options.text.read_text("utf-8")).ids
    try:
        batches = draw_batches(list(tokens), options.steps, options.batch, options.length)
    except ValueError as error:
        parser.error(str(error))
    runs = fine_tune(llama.load(folder), batches, options.learning_rate)
    print(summary(runs, batches))
    plot(runs).savefig(options.plot, dpi=150)
    print(f"The plot is in {options.plot}.")
    # Accelerators multiply float32 in fewer bits, and the two runs round differently.
    return 0 if loss_gap(runs) < (1e-3 if jax.default_backend() == "cpu" else 2e-2) else 1


if __name__ == "__main__":
    sys.exit(main())
