"""Writes the Llama of `llama.py` as a GGUF file, and reads one back as packed weights.

python examples/llama_gguf.py smollm2-f16.gguf       # From SmolLM2-135M-Instruct
llama-quantize smollm2-f16.gguf smollm2-q4_0.gguf Q4_0
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import gguf
import jax
import llama
import numpy as np
from flax import nnx
from jax import Array

import rlx_jax as rlx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}


def tensor_name(path: Any) -> str:
    """Returns GGUF's name for the parameter at a path of the model's state."""
    *modules, _, _ = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    parts = (_NAMES.get(part, part) for part in modules if part not in ("self_attn", "mlp"))
    return ".".join([*parts, "weight"])


def interleaved_rope(x: Array, positions: Array, *, theta: float) -> Array:
    """Is `llama.rope` for GGUF's queries and keys, in which neighbouring features are the pairs."""
    return rlx.rope(x, positions, theta=theta, interleaved=True)


def write(folder: Path, path: Path) -> None:
    """Converts the Hugging Face model in a folder, with its matrices in float16."""
    model, writer = llama.load(folder), gguf.GGUFWriter(path, "llama")
    config, hub = model.config, json.loads((folder / "config.json").read_text())
    for field, key in _KEYS.items():
        value = getattr(config, field)
        (writer.add_float32 if field in ("rms_norm_eps", "rope_theta") else writer.add_uint32)(
            f"llama.{key}", value
        )
    writer.add_context_length(hub["max_position_embeddings"])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
    special = {token["content"] for token in vocabulary["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in vocabulary["model"]["merges"]]
    )
    writer.add_bos_token_id(hub["bos_token_id"])
    writer.add_eos_token_id(hub["eos_token_id"])
    writer.add_add_bos_token(False)
    for keys, array in jax.tree.leaves_with_path(nnx.state(model)):
        name, array = tensor_name(keys), np.asarray(array)
        array = array if name == "token_embd.weight" else array.T
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            halves = array.reshape(-1, 2, config.head_size // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(name, np.ascontiguousarray(array, "f2" if array.ndim > 1 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(path: Path) -> tuple[llama.Llama, dict[str, Any]]:
    """Returns the accelerated model in a GGUF file, and the file's metadata."""
    tensors, metadata = rlx.quant.load_gguf(path)
    if (architecture := metadata.get("general.architecture")) != "llama":
        raise ValueError(
            f"This example runs the llama architecture, but {path} has {architecture}."
        )
    config = llama.Config(
        vocab_size=tensors["token_embd.weight"].shape[1],
        tie_word_embeddings="output.weight" not in tensors,
        **{field: metadata[f"llama.{key}"] for field, key in _KEYS.items()},
    )

    def read(keys: Any, _: object) -> Any:
        name = tensor_name(keys)
        tensor = tensors.pop(name)
        return tensor.T if name == "token_embd.weight" else tensor

    graph, state = nnx.split(nnx.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0))))
    model = nnx.merge(graph, jax.tree.map_with_path(read, state))
    if tensors:
        raise ValueError(f"This example's model has no use for {', '.join(tensors)} of {path}.")
    for layer in model.layers:
        layer.self_attn.rope = interleaved_rope
    return rlx.accelerate(model), metadata


def with_activations(model: llama.Llama, activations: str | None) -> llama.Llama:
    """Returns the model with that option of `rlx.dequant_matmul` for all its packed weights."""

    def is_packed(leaf: object) -> bool:
        return isinstance(leaf, rlx.quant.Packed)

    def change(leaf: Any) -> Any:
        return leaf.with_activations(activations) if is_packed(leaf) else leaf

    return jax.tree.map(change, model, is_leaf=is_packed)


def load_tokenizer(metadata: dict[str, Any]) -> Any:
    """Returns SmolLM2's byte-level tokenizer, built from a GGUF file's own vocabulary."""
    if (kind := metadata.get("tokenizer.ggml.pre")) != "smollm":
        raise ValueError(f"This example knows SmolLM2's tokenizer, but the file has {kind}.")
    tokens, types = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytes_ = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": True, **exact}
            for i, kind in enumerate(types)
            if kind == gguf.TokenType.CONTROL
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, bytes_],
        },
        "decoder": bytes_,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": metadata["tokenizer.ggml.merges"],
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(description))
        return llama.load_tokenizer(Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a Llama as a float16 GGUF file.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    options = parser.parse_args()
    write(llama.locate(options.model), options.output)
