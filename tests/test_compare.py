"""`compare`: what it takes, what it leaves alone, and when it says that results match."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from programs import rms
from support import assert_close, normal

import rlx_jax as rlx
from rlx_jax.api import pure_calls
from rlx_jax.api.contenders import compile_both

X, W = normal(2, 6, 8), normal(8, 8)
compare = functools.partial(rlx.compare, seconds=0)


def block(w, x, activation="tanh"):
    return getattr(jnp, activation)(rms(x) @ w)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.batch, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.batch(self.norm(self.linear(x))))

    def encode(self, x):
        return rms(self.linear(x))


def test_a_function_with_static_arguments():
    c = compare(block, W, np.asarray(X), activation="sin", grad=True)
    assert c.matches
    assert c.error < 1e-5
    assert min(c.speedup, c.memory_ratio, c.compile_ratio) > 0
    assert "rms_norm" in {entry.kind for entry in c.report}
    assert "results match" in repr(c)
    assert "<td>temporaries</td>" in c._repr_html_()


def test_gradients_are_those_of_the_first_argument_that_is_passed():
    for f, args, plain, wrt in (
        (block, (W, X), lambda w: block(w, X), W),
        (functools.partial(block, W), (X,), lambda x: block(W, x), X),
        (jax.tree_util.Partial(block, W), (X,), lambda x: block(W, x), X),
    ):
        side = compile_both(f, args, {}, grad=True).fused
        assert len(side.arrays) == 2
        assert_close(side.results().gradients, list(jax.vjp(plain, wrt)[1](*side.cotangents)))


@pytest.mark.parametrize("wrap", [lambda model: model, rlx.accelerate])
def test_an_nnx_model_keeps_its_state_and_meets_its_stock_form(wrap):
    model = wrap(Stateful())
    before = jax.tree.leaves(nnx.state(model))
    stock, fused, _ = compile_both(model, (X,), {}, grad=True)
    assert not stock.explain()
    assert fused.explain()
    assert len(stock.arrays) == len(before) + 1
    assert len(stock.results().gradients) == len(jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert_close(fused.results().outputs[0], Stateful()(X))
    assert compare(model, X, grad=True).matches
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))


def test_whatever_is_fused_already_meets_its_stock_form():
    model, linen = rlx.accelerate(Stateful()), rlx.accelerate(nn.LayerNorm())
    variables = linen.init(jax.random.key(0), X)
    for f, *args in (
        (rlx.fuse(block), W, X),
        (rlx.jit(block), W, X),
        (model.encode, X),
        (lambda model, x: model(x).sum(), model, X),
        (linen, variables, X),
        (linen.apply, variables, X),
    ):
        stock, fused, _ = compile_both(f, tuple(args), {})
        assert (bool(stock.explain()), bool(fused.explain())) == (False, True), f


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_key_bias_has_no_gradient_and_still_matches(dtype):
    """The parameters stay float32, so only the program shows how coarse its rounding is."""
    model = nn.Sequential([nn.LayerNorm(dtype=dtype), nn.MultiHeadAttention(2, dtype=dtype)])
    assert compare(model, model.init(jax.random.key(0), X), X, grad=True).matches


def with_fault(monkeypatch, fault):
    monkeypatch.setattr(pure_calls, "fuse", lambda f, **_: lambda *args: fault(f(*args)))


def steeper(y):
    return y + 0.5 * (y - jax.lax.stop_gradient(y))


@pytest.mark.parametrize(
    ("f", "fault", "grad"),
    [
        (jnp.sin, lambda y: y * 1.001, False),
        (lambda x: jnp.sin(x.astype("bfloat16")), lambda y: y * 1.2, False),
        (jnp.sin, steeper, True),
        (jnp.sin, lambda y: y.astype("bfloat16"), False),
        (jnp.log, jnp.nan_to_num, False),
        (jnp.sin, lambda y: y.at[0, 0, 0].set(jnp.nan), False),
        (lambda x: jnp.argmax(x, -1) + 10**6, lambda y: y.at[0, 0].add(1), False),
        (lambda x: jnp.where(x > 0, x, -1e30), lambda y: y + 0.01, False),
        (lambda x: (x, 1e-3 * x), lambda y: (y[0], 1.01 * y[1]), False),
    ],
)
def test_a_fault_is_found(f, fault, grad, monkeypatch):
    assert compare(f, X, grad=grad).matches
    with_fault(monkeypatch, fault)
    c = compare(f, X, grad=grad)
    assert not c.matches
    assert "DIFFER in" in repr(c)


def test_rounding_that_the_program_magnifies_is_no_fault(monkeypatch):
    monkeypatch.setattr(pure_calls, "fuse", lambda f, **_: lambda x: f(x * (1 + 2.0**-22)))
    c = compare(lambda x: jnp.sin(1e4 * x), X)
    assert c.matches
    assert c.error > 1e-4


def test_each_side_traces_afresh_and_the_users_caches_stay():
    traces = []
    inner = jax.jit(lambda x: traces.append(1) or rms(x))
    inner(X)
    compile_both(lambda x: inner(x), (X,), {})
    inner(X)
    assert len(traces) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: compare({"w": W}, X), TypeError, "got dict"),
        (lambda: compare(nn.LayerNorm(), X), TypeError, "variables first"),
        (lambda: compare(jnp.sin, jax.ShapeDtypeStruct((2,), "f4")), TypeError, "real arrays"),
        (lambda: compare(lambda x: None, X), ValueError, "found none"),
        (lambda: compare(jnp.argmax, X, grad=True), ValueError, "float result"),
        (lambda: compare(jnp.sin, jnp.arange(2), grad=True), ValueError, "no float array"),
        (lambda: compare(jnp.sin, X, seconds=math.nan), ValueError, "got nan"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
