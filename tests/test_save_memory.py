"""`save_memory` reaches the passes from `jit`, `compare` and every kind of accelerated model."""

import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
from released_models import LinenModel, NnxModel
from support import normal

import rlx_jax as rlx
from rlx_jax.api.contenders import compile_both
from rlx_jax.passes import costs, pipeline

X = normal(3, 4)


@pytest.fixture
def seen(monkeypatch):
    """Gains, whenever the passes run, whether they take every trade."""
    flags, fold = set(), pipeline.fold_constants

    def spy(*args, **kwargs):
        flags.add(costs.is_saving_memory())
        return fold(*args, **kwargs)

    monkeypatch.setattr(pipeline, "fold_constants", spy)
    return flags


def build(library):
    """Returns a model, and a function that calls one like it."""
    if library == "nnx":
        return NnxModel(), lambda model, x: model(x)
    if library == "linen":
        variables = LinenModel(0.5).init(jax.random.key(0), X)
        return LinenModel(0.5), lambda model, x: model.apply(variables, x)
    if library == "equinox":
        return pytest.importorskip("equinox").nn.RMSNorm(4), lambda model, x: model(x[0])
    t = pytest.importorskip("transformers")
    config = t.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    return t.FlaxGPT2Model(config), lambda model, x: model(x.astype(int))[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("library", ["nnx", "linen", "equinox", "transformers"])
def test_a_model_and_its_pickle(library, seen):
    model, call = build(library)
    for save_memory in (True, False):  # The second round accelerates an accelerated model.
        model = pickle.loads(pickle.dumps(rlx.accelerate(model, save_memory=save_memory)))
        jax.eval_shape(functools.partial(call, model), X)
        assert seen == {save_memory}
        seen.clear()


def test_jit(seen):
    rlx.jit(save_memory=True, static_argnums=1)(jnp.sum)(X, 0)
    assert seen == {True}


def test_compare(seen):
    compile_both(jnp.sin, (X,), {})
    assert seen == {False}
    compile_both(rlx.accelerate(NnxModel()), (X,), {}, save_memory=True)
    assert seen == {False, True}


def test_it_needs_fusion():
    with pytest.raises(ValueError, match="save_memory=True with fuse=False"):
        rlx.accelerate(NnxModel(), fuse=False, save_memory=True)
