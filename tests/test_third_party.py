"""`accelerate` on the models of transformers, diffusers and Equinox, against their stock forms."""

import copy
import functools
import gc
import io
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from support import assert_close, normal

import rlx_jax as rlx
from rlx_jax.api.contenders import compile_both
from rlx_jax.third_party import transformers as wrappers

# These libraries have stopped following JAX's deprecations, and deprecate their own Flax models.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IDS = np.array([[5, 9, 3, 7], [1, 2, 8, 4]], np.int32)
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 31}


@functools.cache
def stock_model(family):
    t = pytest.importorskip("transformers")
    if family == "gpt2":
        config = t.GPT2Config(**SMALL, **TOKENS, n_positions=16, initializer_range=0.5)
        return t.FlaxGPT2LMHeadModel(config)
    if family == "llama":
        config = t.LlamaConfig(**SMALL, **TOKENS, intermediate_size=16, max_position_embeddings=16)
        return t.FlaxLlamaForCausalLM(config)
    if family == "bart":
        config = t.BartConfig(32, 16, 1, 16, 2, 1, 16, 2, d_model=16, init_std=0.5)
        return t.FlaxBartForConditionalGeneration(config)
    if family == "bert":
        return t.FlaxBertModel(t.BertConfig(**SMALL, intermediate_size=16))
    text = SMALL | TOKENS | {"intermediate_size": 16}
    vision = SMALL | {"intermediate_size": 16, "image_size": 8, "patch_size": 4}
    return t.FlaxCLIPModel(t.CLIPConfig(text, vision, projection_dim=8))


def both(family):
    return stock_model(family), rlx.accelerate(stock_model(family))


def assert_trees_close(got, want):
    """Unlike `assert_close`, this takes integers, and gradients that are all rounding error."""
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-3), got, want)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def traces(monkeypatch):
    """Gains an item whenever a method of a transformers model is traced and fused."""
    calls, stage = [], wrappers.stage_call
    monkeypatch.setattr(wrappers, "stage_call", lambda *a: calls.append(1) or stage(*a))
    return calls


def test_an_eager_call_is_compiled_once_and_follows_the_model(traces):
    stock, fast = both("gpt2")
    got, want = fast(IDS), stock(IDS)
    assert type(got) is type(want)
    assert_close(got.logits, want.logits)
    fast.params = jax.tree.map(lambda p: p / 2, fast.params)
    assert_close(fast(IDS[::-1]).logits, stock(IDS[::-1], params=fast.params).logits)
    assert len(traces) <= 2  # Mapping over the parameters sorted them.
    count = len(traces)
    fast(IDS)
    assert len(traces) == count
    fast.config.output_hidden_states = True
    assert len(fast(IDS).hidden_states) == 2
    assert stock(IDS).hidden_states is None
    assert_close(stock(IDS).logits, want.logits)


def test_calls_of_many_shapes_stop_being_compiled(traces, monkeypatch):
    monkeypatch.setattr(wrappers, "_MOST_PROGRAMS", 1)
    stock, fast = both("gpt2")
    fast(IDS[:1])
    assert_close(fast(IDS).logits, stock(IDS).logits)
    assert len(traces) == 1


def test_programs_do_not_keep_their_model_alive():
    fast = both("gpt2")[1]
    fast(IDS)
    reference = weakref.ref(fast)
    del fast
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_gradients_with_dropout(transform):
    def loss(model, params):
        result = model(IDS, IDS > 3, params=params, train=True, dropout_rng=jax.random.key(1))
        return jnp.vdot(result.last_hidden_state, normal(2, 4, 16))

    stock, fast = both("bert")
    want = jax.jit(jax.grad(functools.partial(loss, stock)))(stock.params)
    got = transform(jax.grad(functools.partial(loss, fast)))(fast.params)
    assert_trees_close(got, want)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"do_sample": True, "top_k": 8, "prng_key": np.array([0, 3], np.uint32)}),
        ("gpt2", {"num_beams": 2}),
        ("llama", {}),
        ("bart", {"num_beams": 2}),
    ],
)
def test_generate_gives_the_same_tokens_from_one_program(family, options, traces):
    stock, fast = both(family)
    options = options | {"max_new_tokens": 4}
    generate = jax.jit(lambda ids: stock.generate(ids, **options).sequences)
    for ids in (IDS, IDS + 1):
        np.testing.assert_array_equal(fast.generate(ids, **options).sequences, generate(ids))
    assert len(traces) == 1


def test_generate_under_jit_and_with_a_users_own_processor():
    t, (stock, fast) = pytest.importorskip("transformers"), both("gpt2")

    class Ban(t.FlaxLogitsProcessor):
        token = 0

        def __call__(self, input_ids, scores, cur_len):
            return scores.at[:, self.token].set(-jnp.inf)

    def tokens(model, ids, **options):
        return model.generate(ids, max_new_tokens=2, **options).sequences

    want = jax.jit(functools.partial(tokens, stock))(IDS)
    np.testing.assert_array_equal(jax.jit(functools.partial(tokens, fast))(IDS), want)
    processors = t.FlaxLogitsProcessorList([Ban()])
    tokens(fast, IDS, logits_processor=processors)
    Ban.token = int(want[0, 4])
    assert tokens(fast, IDS, logits_processor=processors)[0, 4] != Ban.token


def test_an_output_keeps_a_cache_for_which_it_has_no_field():
    positions, mask = np.tile(np.arange(4), (2, 1)), np.ones((2, 6), np.int32)
    want, got = (
        model(IDS, mask, positions, past_key_values=model.init_cache(2, 6))
        for model in both("llama")
    )
    assert list(got) == list(want)
    assert_trees_close(got.past_key_values, want.past_key_values)


def test_every_entry_point_is_fused():
    llama, bart, clip = (both(family)[1] for family in ("llama", "bart", "clip"))
    encoded = bart.encode(IDS)
    assert_close(bart.decode(IDS, encoded).logits, stock_model("bart")(IDS, None, IDS).logits)
    assert_close(clip.get_text_features(IDS), stock_model("clip").get_text_features(IDS))
    for report in (
        rlx.explain(llama, IDS),
        rlx.explain(llama.generate, IDS, max_new_tokens=2),
        rlx.explain(llama.module.apply, {"params": llama.params}, IDS, IDS, IDS),
        rlx.explain(bart.encode, IDS),
        rlx.explain(bart.decode, IDS, encoded),
        rlx.explain(clip.get_image_features, normal(1, 3, 8, 8)),
    ):
        assert report.fusions
        assert all(miss.kind for miss in report.near_misses), report
    assert not rlx.explain(rlx.accelerate(llama, fuse=False), IDS).fusions


def test_it_saves_what_stock_saves(tmp_path):
    stock, fast = both("gpt2")
    fast.save_pretrained(tmp_path / "fast")
    stock.save_pretrained(tmp_path / "stock")
    assert files(tmp_path / "fast") == files(tmp_path / "stock")
    assert_close(type(stock).from_pretrained(tmp_path / "fast")(IDS).logits, stock(IDS).logits)


def test_copies_casts_and_a_new_module_stay_accelerated():
    stock, fast = both("bert")
    fast.enable_gradient_checkpointing()
    for other in (copy.copy(fast), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(other) is type(fast)
        assert rlx.explain(other, IDS).fusions
    fast.params = fast.to_bf16(fast.params)
    assert {str(p.dtype) for p in jax.tree.leaves(stock.params)} == {"float32"}
    assert_close(fast(IDS)[0], stock(IDS, params=fast.params)[0])


def test_compare_takes_the_parameters_of_a_wrapper_as_arguments():
    stock, fast = both("gpt2")
    sides = compile_both(fast, (IDS,), {}, grad=True)
    assert not sides.stock.explain()
    assert len(sides.fused.results().gradients) == len(jax.tree.leaves(stock.params))
    assert rlx.compare(stock.generate, IDS, max_new_tokens=2, seconds=0).matches


def test_a_model_of_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    stock = diffusers.FlaxAutoencoderKL(block_out_channels=(32,), sample_size=4)
    fast, key = rlx.accelerate(stock), jax.random.key(0)
    assert dict(fast.config) == dict(stock.config)
    params = jax.jit(stock.init_weights)(key)
    assert jax.tree.structure(jax.eval_shape(fast.init_weights, key)) == jax.tree.structure(params)
    for name, model in (("stock", stock), ("fast", fast)):
        model.save_pretrained(tmp_path / name, params)
    assert files(tmp_path / "fast") == files(tmp_path / "stock")
    assert pickle.loads(pickle.dumps(fast)).config == stock.config
    for method in (fast.decode, "decode"):
        assert rlx.explain(
            fast.apply, {"params": params}, normal(1, 4, 4, 4), method=method
        ).fusions
    image = normal(1, 3, 4, 4)

    def encode(model, params):
        return model.apply({"params": params}, image, method="encode").latent_dist.sample(key)

    assert rlx.explain(encode, fast, params).summary["attention"] == (1, 1)
    c = rlx.compare(fast, {"params": params}, normal(1, 4, 4, 4), method="decode", seconds=0)
    assert c.matches


@pytest.fixture
def eqx():
    return pytest.importorskip("equinox")


@pytest.fixture
def block(eqx):
    from equinox_models import Block

    return eqx.nn.make_with_state(Block)(jax.random.key(0))


def run_block(model, state):
    call = functools.partial(model, key=jax.random.key(1))
    return jax.vmap(call, (0, None), (0, None), axis_name="batch")(normal(3, 4, 8), state)


def test_an_equinox_training_step(eqx, block):
    @eqx.filter_jit
    def step(model, state):
        def loss(model):
            y, new_state = run_block(model, state)
            return jnp.vdot(y, normal(3, 4, 8)), new_state

        grads, state = eqx.filter_grad(loss, has_aux=True)(model)
        return eqx.apply_updates(model, grads), state

    stock, state = block
    fast = rlx.accelerate(stock)
    got, want = step(fast, state), step(stock, state)
    assert type(got[0]) is type(fast)
    assert_trees_close(*(jax.tree.leaves(eqx.filter(each, eqx.is_array)) for each in (got, want)))
    for report in (rlx.explain(run_block, fast, state), rlx.explain(fast.encode, normal(4, 8))):
        assert report.fusions
        assert all(miss.kind for miss in report.near_misses), report
    assert not rlx.explain(run_block, stock, state)
    assert not rlx.explain(run_block, rlx.accelerate(fast, fuse=False), state)


def test_equinox_surgery_and_files(eqx, block):
    stock, state = block
    fast = rlx.accelerate(stock)
    assert isinstance(fast, type(stock))
    assert repr(fast) == repr(stock)
    for other in (
        eqx.combine(*eqx.partition(fast, eqx.is_array)),
        eqx.tree_at(lambda m: m.linear.bias, fast, jnp.zeros(8)),
        pickle.loads(pickle.dumps(fast)),
        copy.deepcopy(fast),
    ):
        assert type(other) is type(fast)
    run = eqx.filter_jit(lambda model: run_block(eqx.nn.inference_mode(model), state)[0])
    assert_close(run(fast), run(stock))
    for source, like in ((fast, stock), (stock, fast)):
        file = io.BytesIO()
        eqx.tree_serialise_leaves(file, source)
        file.seek(0)
        blank = jax.tree.map(lambda a: a * 0 if eqx.is_inexact_array(a) else a, like)
        assert eqx.tree_equal(eqx.tree_deserialise_leaves(file, blank), like)


def test_compare_takes_equinox_modules_and_their_methods(eqx, block):
    mlp = eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0))
    assert rlx.compare(mlp, normal(8), grad=True, seconds=0).matches
    stock, fused, _ = compile_both(rlx.accelerate(block[0]).encode, (normal(4, 8),), {})
    assert (bool(stock.explain()), bool(fused.explain())) == (False, True)


class Transformed:
    """What Haiku's `transform` returns."""

    init = apply = staticmethod(jnp.sin)


@pytest.mark.parametrize(
    ("value", "line"),
    [
        (lambda x: x, "f = rlx.fuse(f)"),
        (jax.jit(jnp.sin), "f = rlx.fuse(f)"),
        (Transformed(), "apply = rlx.fuse(model.apply)"),
        (functools.partial(jnp.add, 1), "call = rlx.fuse(model)"),
        (nn.Dense(2).apply, "rlx.fuse(model.apply)"),
        (nn.Dense, "rlx.accelerate(Dense(...))"),
        ({"params": {}}, "apply = rlx.fuse(apply)"),
    ],
)
def test_the_error_shows_the_line_that_works(value, line):
    with pytest.raises(TypeError) as error:
        rlx.accelerate(value)
    assert str(error.value).endswith(line)


def test_a_torch_module_is_told_that_nothing_works():
    module = pytest.importorskip("torch").nn.Linear(2, 2)
    for f in (rlx.accelerate, rlx.compare):
        with pytest.raises(TypeError, match="PyTorch"):
            f(module)


def unpacked(tree):
    def is_packed(leaf):
        return isinstance(leaf, rlx.quant.Packed)

    assert any(map(is_packed, jax.tree.leaves(tree, is_leaf=is_packed)))
    return jax.tree.map(lambda a: jnp.asarray(a) if is_packed(a) else a, tree, is_leaf=is_packed)


def test_packed_weights_in_transformers():
    t = pytest.importorskip("transformers")
    config = t.GPT2Config(**SMALL | {"hidden_size": 64, "vocab_size": 128}, n_positions=16)
    stock = t.FlaxGPT2LMHeadModel(config)
    packed = rlx.quant.pack_weights(stock, "q8_0", verbose=False)
    assert_trees_close(packed(IDS).logits, stock(IDS, params=unpacked(packed.params)).logits)
    assert "dequant_matmul" in str(rlx.explain(lambda ids: packed(ids).logits, IDS))


def test_packed_weights_in_equinox(eqx):
    stock = eqx.nn.MLP(64, 64, 128, 1, key=jax.random.key(0))
    packed, x = rlx.quant.pack_weights(stock, "q4_0", verbose=False), normal(5, 64)
    run = eqx.filter_jit(lambda model: jax.vmap(model)(x))
    assert_trees_close(run(packed), run(unpacked(packed)))
    assert "dequant_matmul" in str(rlx.explain(jax.vmap(packed), x))


def test_log_mel_gives_whispers_features():
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(chunk_length=1)
    # One clip is far quieter than the other, and both end in silence.
    clips = normal(2, 16000) * np.float32([[1], [1e-3]]) * (np.arange(16000) < 9000)
    want = extractor(list(clips), sampling_rate=16000, return_tensors="np").input_features
    padded = np.pad(clips, [(0, 0), (200, 200)], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400, -1)[:, ::160][:, :-1]
    frames = (frames * np.hanning(401)[:-1]).astype("f4")
    spectrum = rlx.fft(np.concatenate([frames, 0 * frames], -1))
    got = rlx.signal.log_mel(spectrum, extractor.mel_filters.T, per_clip=True)
    np.testing.assert_allclose(got.mT, want, atol=1e-4)
