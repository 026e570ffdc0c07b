"""Checks the plain Flax model in `llama.py` against the `transformers` PyTorch model.

pip install ".[examples]" torch transformers
python examples/check_llama.py [MODEL]
"""

import importlib
import sys

import jax
import jax.numpy as jnp
import llama
from accelerate_llama import TEXT, TOLERANCE, difference


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> int:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    folder = llama.locate(name)
    tokens = [llama.load_tokenizer(folder).encode(TEXT).ids]
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = original(torch.tensor(tokens)).logits.numpy()
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(lambda model: model(jnp.array(tokens)))(llama.load(folder))
    error = difference(logits, expected)
    print(f"The logits differ from those of transformers by {error:.1e}")
    return 0 if error < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
