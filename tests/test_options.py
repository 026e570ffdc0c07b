"""Every option of every public function refuses a value of the wrong type."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import normal

import rlx_jax as rlx

FUNCTIONS = [
    f
    for module in (rlx, rlx.quant, rlx.signal, rlx.spd, rlx.splat)
    for name in module.__all__
    if inspect.isfunction(f := getattr(module, name)) and name != "dispatch"
]
X = normal(2, 3, 1, 4)


def options_of(*types):
    return [
        (f, name)
        for f in FUNCTIONS
        for name, parameter in inspect.signature(f).parameters.items()
        if type(parameter.default) in types
    ]


def call(f, **options):
    """Options are checked first, so the arrays need not be right."""
    required = [p for p in inspect.signature(f).parameters.values() if p.default is p.empty]
    positional = [1 for p in required if p.kind is p.POSITIONAL_ONLY]
    named = {p.name: 1 for p in required if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return f(*positional, **named | options)


@pytest.mark.parametrize("value", ["no", "False", "", 2, 0.5, [False], np.array([True])])
def test_a_flag_is_true_or_false(value):
    assert len(options_of(bool)) >= 15
    for f, name in options_of(bool):
        with pytest.raises(TypeError, match=f"{f.__name__}: {name} must be True or False, but got"):
            call(f, **{name: value})
    with pytest.raises(TypeError, match="exportable"), rlx.dispatch(exportable=value):
        pass


def test_text_is_no_number():
    others = [(rlx.softmax_cross_entropy, "where"), (rlx.dot_product_attention, "scale")]
    for f, name in options_of(int, float) + others:
        with pytest.raises(TypeError, match=f"{f.__name__}: {name} must be .* but got '1'"):
            call(f, **{name: "1"})


def test_a_flag_cannot_be_traced():
    with pytest.raises(TypeError, match=r"is_causal .* static_argnames"):
        jax.jit(rlx.dot_product_attention)(X, X, X, is_causal=True)


@pytest.mark.parametrize("value", [1, np.True_, jnp.array(True), 0, None])
def test_what_stands_for_a_flag(value):
    got = rlx.dot_product_attention(X, X, X, is_causal=value)
    want = jax.nn.dot_product_attention(X, X, X, is_causal=bool(value))
    np.testing.assert_allclose(got, want, atol=1e-6)
    assert rlx.accelerate(nnx.Sequential(jnp.sin), fuse=value)(0.0) == 0


def test_an_ignore_index_of_none_ignores_nothing():
    logits, labels = np.zeros((2, 4), "f4"), np.array([-100, 1])
    for losses in (
        rlx.softmax_cross_entropy_with_integer_labels(logits, labels, ignore_index=None),
        rlx.linear_cross_entropy(logits, np.eye(4, dtype="f4"), labels, ignore_index=None),
    ):
        np.testing.assert_allclose(losses, [np.nan, np.log(4)], 1e-6)
