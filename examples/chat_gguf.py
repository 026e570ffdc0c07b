"""Chats with SmolLM2 from a GGUF file that llama.cpp has quantised, and prints tokens a second.

pip install ".[examples]"
python examples/chat_gguf.py smollm2-q4_0.gguf ["PROMPT"]

`llama_gguf.py` says how to make the file. With no prompt, it reads one from each line.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import llama
import llama_gguf
import numpy as np
from generate_llama import positive
from jax import Array

CHUNK = 32  # A prompt is read this many tokens at a time, so that one program serves any length.


@jax.jit
def _empty_caches(model: llama.Llama, positions: Array) -> list[llama.Cache]:
    config = model.config
    empty = jnp.zeros((1, len(positions), config.num_key_value_heads, config.head_size))
    return [llama.Cache(empty, empty)] * config.num_hidden_layers


class Conversation:
    """The model, with the keys and values of all that has been said."""

    def __init__(self, model: llama.Llama, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.caches = _empty_caches(model, jnp.arange(capacity + CHUNK))
        # A flat list of arrays is much quicker to pass at every token than a model is.
        self.weights, structure = jax.tree.flatten(model)

        def read(
            weights: list[Array], tokens: Array, caches: list[llama.Cache], start: Array
        ) -> tuple[Array, list[llama.Cache]]:
            logits, caches = structure.unflatten(weights).extend(tokens, caches, start)
            return logits.argmax(), caches

        jitted, state = jax.jit(read, donate_argnums=2), (self.caches, 0)
        self.programs = {
            count: jitted.lower(self.weights, np.zeros((1, count), "i4"), *state).compile()
            for count in (1, CHUNK)
        }

    def read(self, tokens: list[int], count: int) -> int:
        """Reads the tokens, padded to `count`. With no padding, returns the likeliest next."""
        padded = np.array([tokens + [0] * (count - len(tokens))], "i4")
        best, self.caches = self.programs[count](self.weights, padded, self.caches, self.length)
        self.length += len(tokens)  # Later tokens overwrite the padding's keys, and never see them.
        return int(best)

    def answer(self, prompt: list[int], stop: int, limit: int) -> Iterator[int]:
        """Yields the greedy answer to a prompt."""
        *earlier, token = prompt
        for start in range(0, len(earlier), CHUNK):
            self.read(earlier[start : start + CHUNK], CHUNK)
        for _ in range(limit):
            if (token := self.read([token], 1)) == stop:
                return
            yield token
        self.read([token], 1)


def main() -> int:
    parser = argparse.ArgumentParser(description="Chat with a quantised SmolLM2.")
    parser.add_argument("file", type=Path)
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("--tokens", type=positive, default=200, help="the most in an answer")
    parser.add_argument("--context", type=positive, default=1024, help="the most in a conversation")
    parser.add_argument(
        "--int8", action="store_true", help="round the inputs of matmuls, as llama.cpp does"
    )
    options = parser.parse_args()
    try:
        model, metadata = llama_gguf.load(options.file)
        tokenizer = llama_gguf.load_tokenizer(metadata)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print("Compiling...", file=sys.stderr)
    chat = Conversation(
        llama_gguf.with_activations(model, "int8" if options.int8 else None), options.context
    )
    stop = metadata["tokenizer.ggml.eos_token_id"]
    if not options.prompt:
        print("Type a question, or end the input to leave.", file=sys.stderr)
    for line in [options.prompt] if options.prompt else sys.stdin:
        turn = "<|im_end|>\n" * bool(chat.length) + f"<|im_start|>user\n{line.strip()}<|im_end|>\n"
        prompt = list(tokenizer.encode(turn + "<|im_start|>assistant\n").ids)
        room = chat.capacity - chat.length - len(prompt)
        if room < 1:
            print(f"The conversation has passed {chat.capacity} tokens. Pass a larger --context.")
            return 1
        answer, times, shown = [], [], ""
        for token in chat.answer(prompt, stop, min(options.tokens, room)):
            answer.append(token)
            times.append(time.perf_counter())
            text = tokenizer.decode(answer).rstrip("\ufffd")  # A character may span tokens.
            print(text[len(shown) :], end="", flush=True)
            shown = text
        rate = f", {(len(times) - 1) / (times[-1] - times[0]):.0f} a second" if times[1:] else ""
        print(f"\n[{len(answer)} tokens{rate}]")
    return 0


if __name__ == "__main__":
    sys.exit(main())
