"""A Llama-style language model in plain Flax NNX, which loads Hugging Face checkpoints."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

WINDOW = 512
"""The tokens in each window of text over which the perplexity is measured."""


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of `config.json` that the model uses, under the same names."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @classmethod
    def read(cls, path: Path) -> "Config":
        fields = json.loads(path.read_text())
        fields |= fields.get("rope_parameters") or {}
        config = cls(
            **{f.name: fields[f.name] for f in dataclasses.fields(cls) if f.name in fields}
        )
        implemented = {
            "model_type": "llama",
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
            "rope_scaling": None,
            "rope_type": "default",
            "head_dim": config.head_size,
        }
        for name, value in implemented.items():
            if fields.get(name, value) != value:
                raise ValueError(
                    f"This model needs {name}={value!r}, but {path} has {fields[name]!r}."
                )
        return config


class Cache(NamedTuple):
    """One layer's keys and values so far, each `[batch, capacity, key heads, size]`."""

    keys: Array
    values: Array


def rope(x: Array, positions: Array, *, theta: float) -> Array:
    """Rotary position embedding of `[batch, length, heads, size]`, pairing the two halves."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def swiglu(gate: Array, up: Array) -> Array:
    return nnx.silu(gate) * up


def linear_cross_entropy(hidden: Array, kernel: Array, labels: Array) -> Array:
    log_probabilities = jax.nn.log_softmax(hidden @ kernel)
    return -jnp.take_along_axis(log_probabilities, labels[..., None], -1)[..., 0]


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config, self.rope, self.attend = config, rope, jax.nn.dot_product_attention
        width, shared = config.hidden_size, config.num_key_value_heads * config.head_size
        self.q_proj, self.o_proj = linear(width, width, rngs), linear(width, width, rngs)
        self.k_proj, self.v_proj = linear(width, shared, rngs), linear(width, shared, rngs)

    def __call__(self, x: Array) -> Array:
        q, k, v = self._heads(x, jnp.arange(x.shape[1]))
        return self.o_proj(self.attend(q, k, v, is_causal=True).reshape(x.shape))

    def extend(self, x: Array, cache: Cache, start: Array) -> tuple[Array, Cache]:
        """Attends from the tokens at `start` onwards to the cache, which they join."""
        positions = start + jnp.arange(x.shape[1])
        q, k, v = self._heads(x, positions)
        cache = Cache(
            jax.lax.dynamic_update_slice_in_dim(cache.keys, k, start, 1),
            jax.lax.dynamic_update_slice_in_dim(cache.values, v, start, 1),
        )
        seen = jnp.arange(cache.keys.shape[1]) <= positions[:, None]
        return self.o_proj(self.attend(q, *cache, mask=seen).reshape(x.shape)), cache

    def _heads(self, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        heads = (*x.shape[:2], -1, self.config.head_size)
        q, k, v = (project(x).reshape(heads) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = (self.rope(array, positions, theta=self.config.rope_theta) for array in (q, k))
        return q, k, v


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = linear(width, inner, rngs), linear(width, inner, rngs)
        self.down_proj, self.swiglu = linear(inner, width, rngs), swiglu

    def __call__(self, x: Array) -> Array:
        return self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))


def norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = norm(config, rngs), Attention(config, rngs)
        self.post_attention_layernorm, self.mlp = norm(config, rngs), MLP(config, rngs)

    def __call__(self, x: Array) -> Array:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))

    def extend(self, x: Array, cache: Cache, start: Array) -> tuple[Array, Cache]:
        attended, cache = self.self_attn.extend(self.input_layernorm(x), cache, start)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    """From tokens `[batch, length]` to logits `[batch, length, vocabulary]`."""

    def __init__(self, config: Config, rngs: nnx.Rngs, dtype: str = "float32") -> None:
        """The embeddings are given in `dtype`. Every later layer follows its input and weights."""
        self.config = config
        width, vocabulary = config.hidden_size, config.vocab_size
        self.embed_tokens = nnx.Embed(vocabulary, width, dtype=dtype, rngs=rngs)
        self.layers = nnx.List([Block(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = norm(config, rngs)
        self.lm_head = None if config.tie_word_embeddings else linear(width, vocabulary, rngs)
        self.cross_entropy = linear_cross_entropy

    def __call__(self, tokens: Array) -> Array:
        return self.hidden(tokens) @ self.output_kernel()

    def hidden(self, tokens: Array) -> Array:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)

    def extend(self, tokens: Array, caches: list[Cache], start: Array) -> tuple[Array, list[Cache]]:
        """Reads the tokens at `start` onwards, and gives the logits that follow the last."""
        x, updated = self.embed_tokens(tokens), []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer.extend(x, cache, start)
            updated.append(cache)
        return self.norm(x[:, -1]) @ self.output_kernel(), updated

    def output_kernel(self) -> Array:
        return self.lm_head.kernel[...] if self.lm_head else self.embed_tokens.embedding[...].T


def locate(name: str) -> Path:
    """The folder of a model: `name` itself if it is one, or else a download from the Hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            name, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"]
        )
    )


def load(folder: Path, dtype: str = "float32") -> Llama:
    """The model in a folder of `config.json` and safetensors files."""
    from safetensors.numpy import load_file

    config = Config.read(folder / "config.json")
    tensors: dict[str, Any] = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {name.removeprefix("model."): array for name, array in load_file(path).items()}

    def read(path: Any, expected: jax.ShapeDtypeStruct) -> Array:
        *module, parameter, _ = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        name = ".".join([*module, "weight"])
        if name not in tensors:
            raise ValueError(f"The safetensors files in {folder} have no {name}.")
        array = tensors[name].T if parameter == "kernel" else tensors[name]
        if array.shape != expected.shape:
            raise ValueError(
                f"{name} has shape {array.shape}, but config.json implies {expected.shape}."
            )
        return jnp.asarray(array, dtype)

    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0), dtype)))
    return nnx.merge(graph, jax.tree.map_with_path(read, state))


def load_tokenizer(folder: Path) -> Any:
    """An object with `encode(text).ids` and `decode(ids)`."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Since 1.0.


def loss(model: Llama, tokens: Array) -> Array:
    """The mean cross-entropy of each next token."""
    hidden = model.hidden(tokens[:, :-1])
    return model.cross_entropy(hidden, model.output_kernel(), tokens[:, 1:]).mean()


@jax.jit
def _later_losses(model: Llama, window: Array) -> Array:
    half = len(window) // 2
    logits = jax.nn.log_softmax(model(window[None])[0, half:-1])
    return -jnp.take_along_axis(logits, window[half + 1 :, None], 1).mean()


def perplexity(model: Llama, tokens: list[int]) -> float:
    """The perplexity as llama.cpp measures it: over the second half of each window of the text."""
    windows = jnp.array(tokens[: len(tokens) // WINDOW * WINDOW]).reshape(-1, WINDOW)
    return float(jnp.exp(jnp.stack([_later_losses(model, window) for window in windows]).mean()))


class Generation(NamedTuple):
    """How far the continuation of some prompts has come."""

    tokens: Array
    """`[batch, capacity]`: the prompts, what has been added to them, and then zeros."""
    length: Array
    caches: list[Cache]
    """They hold all but the last token."""


def _advance(model: Llama, state: Generation, count: int) -> Generation:
    """Reads the last `count` tokens, and adds the likeliest next one."""
    start = state.length - count
    latest = jax.lax.dynamic_slice_in_dim(state.tokens, start, count, 1)
    logits, caches = model.extend(latest, state.caches, start)
    tokens = state.tokens.at[:, state.length].set(logits.argmax(-1).astype(state.tokens.dtype))
    return Generation(tokens, state.length + 1, caches)


@functools.partial(jax.jit, static_argnames="limit")
def prefill(model: Llama, prompts: Array, limit: int) -> Generation:
    """Reads prompts `[batch, length]`, and adds the first of at most `limit` tokens."""
    (batch, length), config = prompts.shape, model.config
    shape = batch, length + limit, config.num_key_value_heads, config.head_size
    empty = jnp.zeros(shape, model.embed_tokens.dtype)
    caches = [Cache(empty, empty)] * config.num_hidden_layers
    tokens = jnp.pad(prompts, [(0, 0), (0, limit)])
    return _advance(model, Generation(tokens, jnp.int32(length), caches), length)


@jax.jit
def decode(model: Llama, state: Generation, stop: int = -1) -> Generation:
    """Adds a token at a time, until there is no room or every sequence ends with `stop`."""

    def goes_on(state: Generation) -> Array:
        has_stopped = (state.tokens[:, state.length - 1] == stop).all()
        return (state.length < state.tokens.shape[1]) & ~has_stopped

    return jax.lax.while_loop(goes_on, lambda state: _advance(model, state, 1), state)


def generate(model: Llama, prompt: list[int], limit: int, stop: int = -1) -> list[int]:
    """The greedy continuation of a prompt, without the token `stop`."""
    state = decode(model, prefill(model, jnp.array([prompt]), limit), stop)
    return [
        token for token in state.tokens[0, len(prompt) : state.length].tolist() if token != stop
    ]
