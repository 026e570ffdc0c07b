"""Has a pretrained language model answer a prompt, as it is and after `rlx.accelerate`.

pip install ".[examples]"
python examples/generate_llama.py ["PROMPT"] [--dtype bfloat16] [--batch 4]
"""

import argparse
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import llama
from rich.progress import track

import rlx_jax as rlx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description="Generate text with and without rlx.")
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--batch", type=positive, default=1, help="copies of the prompt")
    parser.add_argument("--tokens", type=positive, default=64, help="the most to generate")
    parser.add_argument("--rounds", type=positive, default=3, help="times that each is timed")
    options = parser.parse_args()
    # Accelerators otherwise multiply float32 in fewer bits, and the two texts would drift apart.
    jax.config.update("jax_default_matmul_precision", "highest")

    folder = llama.locate(options.model)
    tokenizer, stock = llama.load_tokenizer(folder), llama.load(folder, options.dtype)
    models = {"stock": stock, "rlx": rlx.accelerate(stock)}  # The one line.

    chat = f"<|im_start|>user\n{options.prompt}<|im_end|>\n<|im_start|>assistant\n"
    prompt, stop = list(tokenizer.encode(chat).ids), tokenizer.encode("<|im_end|>").ids[-1]
    prompts, starts, decoders = jnp.array([prompt] * options.batch), {}, {}
    for name, model in track(models.items(), "Compiling", transient=True):
        starts[name] = jax.block_until_ready(llama.prefill(model, prompts, options.tokens))
        decoders[name] = llama.decode.lower(model, starts[name], stop).compile()

    texts, rates = {}, {name: [] for name in models}
    for _ in track(range(options.rounds), "Decoding", transient=True):
        for name, model in models.items():  # They take turns, so that both meet the same machine.
            begin = time.perf_counter()
            state = jax.block_until_ready(decoders[name](model, starts[name], stop))
            steps = int(state.length - starts[name].length)
            rates[name].append(options.batch * steps / (time.perf_counter() - begin))
            answer = state.tokens[0, len(prompt) : state.length].tolist()
            texts[name] = tokenizer.decode([token for token in answer if token != stop])

    print(rlx.explain(llama.decode, models["rlx"], starts["rlx"], stop))
    print(f"\n{options.prompt}")
    for name, text in texts.items():
        print(f"\n{name}, {statistics.median(rates[name]):.1f} tokens a second:\n{text}")
    gains = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True) if theirs]
    if gains:  # An answer of one token comes with the prompt, and so has no step to time.
        print(f"\nrlx decodes at {statistics.median(gains):.2f}× the speed.")
    if texts["rlx"] == texts["stock"]:
        print("The two texts are the same.")
        return 0
    if options.dtype != "float32":
        print(f"The two texts differ, as they may in {options.dtype}: stock rounds more often.")
        return 0
    print("The two texts DIFFER.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
