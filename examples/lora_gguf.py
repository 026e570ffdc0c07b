"""Fine-tunes LoRA adapters on the packed weights of a GGUF file, which are never made dense.

pip install ".[examples]"
python examples/lora_gguf.py smollm2-q4_0.gguf [--text FILE] [--steps 30]

`llama_gguf.py` says how to make the file.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama
import llama_gguf
import numpy as np
import optax
from flax import nnx
from generate_llama import positive
from jax import Array

import rlx_jax as rlx

TEXT = Path(__file__).with_name("data") / "alice.txt"


def add_adapters(model: llama.Llama, rank: int) -> None:
    """Wraps each query and value projection in Flax's own LoRA layer."""
    rngs = nnx.Rngs(0)
    for layer in model.layers:
        for name in ("q_proj", "v_proj"):
            base = getattr(layer.self_attn, name)
            adapted = nnx.LoRA(
                base.in_features, rank, base.out_features, base_module=base, rngs=rngs
            )
            setattr(layer.self_attn, name, adapted)


def main() -> int:
    parser = argparse.ArgumentParser(description="Fine-tune LoRA on a quantised SmolLM2.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file to learn")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--length", type=positive, default=256, help="tokens in a step")
    parser.add_argument("--rank", type=positive, default=8)
    options = parser.parse_args()
    try:
        model, metadata = llama_gguf.load(options.file)
        text = options.text.read_text("utf-8-sig")
        tokens, size = (
            np.array(llama_gguf.load_tokenizer(metadata).encode(text).ids),
            options.length + 1,
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(tokens) < 2 * size:
        parser.error(f"{options.text} has {len(tokens)} tokens, and --length needs {2 * size}")
    add_adapters(model, options.rank)
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    optimizer = optax.adam(1e-3)

    @rlx.fuse
    def loss(adapters: Any, frozen: Any, window: Array) -> Array:
        return llama.loss(nnx.merge(graph, adapters, frozen), window[None])

    @jax.jit
    def step(adapters: Any, state: Any, frozen: Any, window: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(adapters, frozen, window)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    held_out, state = jnp.asarray(tokens[-size:]), optimizer.init(adapters)
    compiled = step.lower(adapters, state, frozen, held_out).compile()
    weights, memory = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(frozen)),
        getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0),
    )
    print(f"The weights take {weights / 2**20:.0f} MiB, and a step {memory / 2**20:.0f} more.")
    before = float(compiled(adapters, state, frozen, held_out)[2])
    starts = np.random.default_rng(0).integers(len(tokens) - 2 * size + 1, size=options.steps)
    for number, start in enumerate(starts, 1):
        begin, window = time.perf_counter(), jnp.asarray(tokens[start : start + size])
        adapters, state, value = jax.block_until_ready(compiled(adapters, state, frozen, window))
        rate = options.length / (time.perf_counter() - begin)
        print(f"step {number}: loss {value:.3f}, {rate:.0f} tokens a second")
    after = float(compiled(adapters, state, frozen, held_out)[2])
    print(f"On text that it did not train on, the loss went from {before:.3f} to {after:.3f}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
