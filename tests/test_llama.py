"""The example, on a small model."""

import dataclasses
import json

import finetune_llama
import jax
import llama
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file
from support import assert_close

import rlx_jax as rlx

CONFIG = llama.Config(50, 16, 24, 2, 4, 2)
TOKENS = np.random.default_rng(0).integers(50, size=(2, 9))


def test_the_accelerated_model_is_the_same_model():
    stock = llama.Llama(CONFIG, nnx.Rngs(0))
    fast = rlx.accelerate(stock)
    step = jax.jit(jax.value_and_grad(llama.loss))
    assert_close(jax.tree.leaves(step(fast, TOKENS)), jax.tree.leaves(step(stock, TOKENS)), 1e-4)
    assert llama.generate(fast, [1, 2], 6) == llama.generate(stock, [1, 2], 6)
    report = rlx.explain(step, fast, TOKENS)
    block = ["attention", "fused_residual_rms_norm", "fused_swiglu", "fused_residual_rms_norm"]
    assert [fusion.kind for fusion in report.fusions] == block * 2
    assert [entry.kind for entry in report if entry.role == "forward"] == ["rms_norm", *block * 2]
    assert {miss.kind for miss in report.near_misses} == {"rope"}  # These heads are too small.
    assert {entry.backend for entry in rlx.explain(step, fast, TOKENS, device="t4")} == {"common"}


def test_the_cache_gives_what_reading_the_whole_text_gives():
    model = llama.Llama(CONFIG, nnx.Rngs(0))
    state = llama.decode(model, llama.prefill(model, TOKENS[:, :3], 6))
    likeliest = jax.jit(llama.Llama.__call__)(model, state.tokens).argmax(-1)
    np.testing.assert_array_equal(state.tokens[:, :3], TOKENS[:, :3])
    np.testing.assert_array_equal(state.tokens[:, 3:], likeliest[:, 2:-1])


def test_loading_a_folder(tmp_path):
    model = llama.Llama(CONFIG, nnx.Rngs(0))
    tensors = {}
    for (*path, name), variable in nnx.to_flat_state(nnx.state(model)):
        array = variable[...].T if name == "kernel" else variable[...]
        tensors[f"model.{'.'.join(map(str, path))}.weight"] = np.ascontiguousarray(array)
    save_file(tensors, tmp_path / "model.safetensors")

    def load(**changes):
        (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(CONFIG) | changes))
        return llama.load(llama.locate(str(tmp_path)))

    assert_close(nnx.state(load()), nnx.state(model))
    with pytest.raises(ValueError, match="rope_scaling"):
        load(rope_scaling={"factor": 8})
    with pytest.raises(ValueError, match=r"no layers\.2"):
        load(num_hidden_layers=3)


def test_fine_tuning_gives_the_same_losses_in_less_memory(tmp_path):
    config = dataclasses.replace(
        CONFIG, vocab_size=256, num_hidden_layers=1, tie_word_embeddings=True
    )
    tokens = list(finetune_llama.TEXT.read_bytes())
    batches = finetune_llama.draw_batches(tokens, steps=6, batch=1, length=1024)
    runs = finetune_llama.fine_tune(llama.Llama(config, nnx.Rngs(0)), batches, learning_rate=0.03)
    np.testing.assert_allclose(runs["rlx"].losses, runs["stock"].losses, 1e-4)
    assert runs["rlx"].losses[-1] < 0.8 * runs["rlx"].losses[0]
    assert runs["rlx"].temporary_bytes < 0.4 * runs["stock"].temporary_bytes
    assert "tokens a second" in finetune_llama.summary(runs, batches)
    finetune_llama.plot(runs).savefig(tmp_path / "losses.png")
