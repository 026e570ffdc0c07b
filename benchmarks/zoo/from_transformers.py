"""The zoo's models from `transformers`. Each has two layers, at the width of a published model."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
import optax
import transformers  # pyright: ignore[reportMissingImports]

from zoo.entry import Entry, Work, integers, normal, random_like

Inputs = dict[str, np.ndarray]
VOCABULARY = 1024
"""With only two layers, a real vocabulary would be most of the work."""
_NEW_TOKENS = 64


def _load(name: str, options: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the Flax model of this name, and random parameters for it."""
    cls = getattr(transformers, f"Flax{name}")
    model = cls(cls.config_class(**options), _do_init=False)
    return model, random_like(model.params_shape_tree)


def _in_pytorch(torch: ModuleType, name: str, config: Any, inputs: Inputs) -> tuple[Any, Any]:
    tensors = {key: torch.from_numpy(array) for key, array in inputs.items()}
    tensors = {key: t if t.is_floating_point() else t.long() for key, t in tensors.items()}
    return getattr(transformers, name)(type(config).from_dict(config.to_dict())), tensors


def _training(
    name: str, options: dict[str, Any], inputs: Inputs, label: str, *, train: bool = False
) -> Work:
    """Returns the cross-entropy of a model's logits. `train` turns on dropout and BatchNorm."""
    model, params = _load(name, options)
    has_statistics = "batch_stats" in params
    random = {"dropout_rng": jax.random.key(0)} if train and not has_statistics else {}

    def logits_of(params: Any, inputs: dict[str, Any]) -> tuple[jax.Array, object]:
        outputs = model(**inputs, params=params, train=train)
        outputs, statistics = outputs if has_statistics else (outputs, None)
        return outputs.logits, statistics

    shape = jax.eval_shape(logits_of, params, inputs | random)[0].shape
    labels = integers(shape[-1], *shape[:-1])

    def loss(params: Any, inputs: dict[str, Any], labels: jax.Array) -> tuple[jax.Array, object]:
        logits, statistics = logits_of(params, inputs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), jax.lax.stop_gradient(statistics)

    def pytorch(torch: ModuleType) -> Callable[[], object]:
        twin, tensors = _in_pytorch(torch, name, model.config, inputs)
        twin.train(train)
        targets = torch.from_numpy(labels).long().flatten()

        def step() -> None:
            twin.zero_grad()
            logits = twin(**tensors).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets).backward()

        return step

    return Work(loss, (params, inputs | random, labels), label, pytorch=pytorch)


def _tokens(options: dict[str, Any], batch: int, length: int) -> Inputs:
    """Returns a tokenizer's output. In a batch, the last quarter of one sequence is padding."""
    mask = np.ones((batch, length), np.int32)
    mask[1:2, length * 3 // 4 :] = 0
    return {"input_ids": integers(options["vocab_size"], batch, length), "attention_mask": mask}


Options = Callable[[bool], dict[str, Any]]


def _text(name: str, options: Options, batch: int, length: int, tiny: bool, **how: bool) -> Work:
    config, length = {"vocab_size": VOCABULARY} | options(tiny), 24 if tiny else length
    inputs = _tokens(config, batch, length)
    if name.endswith("ForConditionalGeneration"):
        inputs["decoder_input_ids"] = inputs["input_ids"][:, : length // 2].copy()
    return _training(name, config, inputs, f"{batch} × {length}", **how)


def _images(name: str, options: Options, batch: int, tiny: bool, **how: bool) -> Work:
    side = 32 if tiny else 224
    config = {"image_size": side, "num_labels": 1000} | options(tiny)
    inputs = {"pixel_values": normal(batch, 3, side, side)}
    return _training(name, config, inputs, f"{batch} × {side}²", **how)


def _whisper(tiny: bool) -> Work:
    frames, length = (48, 8) if tiny else (3000, 128)
    config = _seq2seq(tiny, 384, 6) | {
        "vocab_size": VOCABULARY,
        "max_source_positions": frames // 2,
    }
    config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)
    inputs = {"input_features": normal(1, 80, frames)}
    inputs["decoder_input_ids"] = integers(VOCABULARY, 1, length)
    return _training("WhisperForConditionalGeneration", config, inputs, f"1 × {frames} frames")


def _wav2vec2(tiny: bool) -> Work:
    config = _encoder(tiny) | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
    if tiny:
        config |= {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
        config |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    inputs = {"input_values": normal(1, 1024 if tiny else 80000)}
    return _training("Wav2Vec2ForCTC", config, inputs, "1 × 5 s")


def _generation(name: str, options: Options, tiny: bool) -> Work:
    # No token has this id, so every side generates the same number of them.
    config = options(tiny) | {"pad_token_id": 0, "eos_token_id": 10**6}
    model, params = _load(name, config | ({"vocab_size": VOCABULARY} if tiny else {}))
    inputs = _tokens({"vocab_size": VOCABULARY}, 1, 8 if tiny else 64)
    how = {"max_new_tokens": 4 if tiny else _NEW_TOKENS, "do_sample": False}

    def generate(params: Any, inputs: Inputs) -> jax.Array:
        return model.generate(**inputs, params=params, **how).sequences

    def pytorch(torch: ModuleType) -> Callable[[], object]:
        twin, tensors = _in_pytorch(torch, name, model.config, inputs)
        return functools.partial(twin.eval().generate, **tensors, **how)

    return Work(generate, (params, inputs), f"64 + {_NEW_TOKENS} tokens", False, pytorch)


def _encoder(tiny: bool, width: int = 768, heads: int = 12) -> dict[str, Any]:
    width, heads = (32, 2) if tiny else (width, heads)
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": 4 * width}
    return sizes | {"num_hidden_layers": 1 if tiny else 2}


def _seq2seq(tiny: bool, width: int = 768, heads: int = 12) -> dict[str, Any]:
    width, heads = (32, 2) if tiny else (width, heads)
    sizes = {"layers": 1 if tiny else 2, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    return both | {"d_model": width}


def _gpt(tiny: bool) -> dict[str, Any]:
    return {"n_embd": 32, "n_head": 2, "n_layer": 1} if tiny else {"n_layer": 2}


def _whole_gpt(tiny: bool) -> dict[str, Any]:
    return _gpt(tiny) | {"vocab_size": VOCABULARY if tiny else 50257}


def _llama(tiny: bool) -> dict[str, Any]:
    """Returns the sizes of SmolLM2-135M."""
    sizes = {"num_key_value_heads": 1 if tiny else 3, "intermediate_size": 48 if tiny else 1536}
    return _encoder(tiny, 576, 9) | sizes


def _whole_llama(tiny: bool) -> dict[str, Any]:
    return _llama(tiny) | {"vocab_size": 49152}


def _mistral(tiny: bool) -> dict[str, Any]:
    return _llama(tiny) | {"sliding_window": 8 if tiny else 512, "max_position_embeddings": 2048}


def _gemma(tiny: bool) -> dict[str, Any]:
    """Returns the sizes of Gemma 3 270M."""
    sizes = {"num_key_value_heads": 1, "head_dim": 16 if tiny else 256}
    return _encoder(tiny, 640, 4) | sizes | {"intermediate_size": 48 if tiny else 2048}


def _gptj(tiny: bool) -> dict[str, Any]:
    """Returns the sizes of CodeGen 350M, which is a GPT-J."""
    return ({"n_embd": 1024, "n_head": 16} | _gpt(tiny)) | {"rotary_dim": 8 if tiny else 32}


def _bloom(tiny: bool) -> dict[str, Any]:
    return {"hidden_size": 32 if tiny else 1024, "n_head": 2 if tiny else 16, "n_layer": 2 - tiny}


def _neo(tiny: bool) -> dict[str, Any]:
    """Returns the sizes of GPT-Neo 125M, whose layers take turns to have a window."""
    sizes = {"hidden_size": 32 if tiny else 768, "num_heads": 2 if tiny else 12, "num_layers": 2}
    return sizes | {
        "attention_types": [[["global", "local"], 1]],
        "window_size": 8 if tiny else 256,
    }


def _distilbert(tiny: bool) -> dict[str, Any]:
    return {"dim": 32, "hidden_dim": 48, "n_heads": 2, "n_layers": 1} if tiny else {"n_layers": 2}


def _resnet(tiny: bool) -> dict[str, Any]:
    """Returns ResNet-18, which has two blocks in each stage."""
    sizes = [16, 32] if tiny else [64, 128, 256, 512]
    stages = {"depths": [2 - tiny] * len(sizes), "hidden_sizes": sizes, "embedding_size": sizes[0]}
    return stages | {"layer_type": "basic"}


def _regnet(tiny: bool) -> dict[str, Any]:
    """Returns the widths of RegNetY-400MF, whose convolutions are grouped."""
    sizes = [16, 32] if tiny else [48, 104, 208, 440]
    return {"depths": [2 - tiny] * len(sizes), "hidden_sizes": sizes, "groups_width": 8}


def _entry(
    name: str, build: Callable[..., Work], *args: object, summary: str, **how: bool
) -> Entry:
    return Entry(name, functools.partial(build, *args, **how), summary)


_MASKED, _CAUSAL = "attention 1 of 1, norms 4 of 4", "attention 1 of 1, norms 3 of 3"
ENTRIES = [
    _entry("BERT", _text, "BertForMaskedLM", _encoder, 2, 512, summary=_MASKED),
    _entry(
        "BERT, dropout", _text, "BertForMaskedLM", _encoder, 2, 512, summary=_MASKED, train=True
    ),
    _entry("DistilBERT", _text, "DistilBertForMaskedLM", _distilbert, 8, 128, summary=_MASKED),
    _entry("GPT-2", _text, "GPT2LMHeadModel", _gpt, 1, 1024, summary=_CAUSAL),
    _entry("GPT-2, vocabulary", _text, "GPT2LMHeadModel", _whole_gpt, 1, 512, summary=_CAUSAL),
    _entry(
        "GPT-J", _text, "GPTJForCausalLM", _gptj, 1, 1024, summary="attention 1 of 1, norms 2 of 2"
    ),
    _entry("Llama", _text, "LlamaForCausalLM", _llama, 1, 2048, summary=_CAUSAL),
    _entry("Mistral", _text, "MistralForCausalLM", _mistral, 1, 2048, summary=_CAUSAL),
    _entry("Gemma", _text, "GemmaForCausalLM", _gemma, 1, 1024, summary=_CAUSAL),
    _entry("BLOOM", _text, "BloomForCausalLM", _bloom, 1, 1024, summary=_MASKED),
    _entry(
        "GPT-Neo",
        _text,
        "GPTNeoForCausalLM",
        _neo,
        1,
        1024,
        summary="attention 2 of 2, norms 5 of 5",
    ),
    _entry(
        "BART, dropout",
        _text,
        "BartForConditionalGeneration",
        lambda tiny: _seq2seq(tiny) | {"attention_dropout": 0.1},
        2,
        256,
        summary="attention 3 of 3, norms 7 of 7",
        train=True,
    ),
    _entry("ViT", _images, "ViTForImageClassification", _encoder, 4, summary=_CAUSAL),
    _entry("Whisper", _whisper, summary="attention 3 of 3, norms 7 of 7, convolutions 2 of 2"),
    # The seventh is a weight norm, whose axes are not rows.
    _entry("Wav2Vec2", _wav2vec2, summary="attention 1 of 1, norms 6 of 7, convolutions 3 of 3"),
    _entry(
        "ResNet",
        _images,
        "ResNetForImageClassification",
        _resnet,
        4,
        summary="norms 6 of 6, convolutions 6 of 6",
        train=True,
    ),
    # transformers leaves its other BatchNorms in inference mode, where they reduce nothing.
    _entry(
        "RegNet",
        _images,
        "RegNetForImageClassification",
        _regnet,
        4,
        summary="norms 3 of 3, convolutions 13 of 13",
        train=True,
    ),
    # The prompt and the loop each have the model's layers.
    _entry(
        "GPT-2, generate", _generation, "GPT2LMHeadModel", _whole_gpt, summary="attention 2 of 2"
    ),
    _entry(
        "Llama, generate", _generation, "LlamaForCausalLM", _whole_llama, summary="attention 2 of 2"
    ),
]
