"""Fusion under `accelerate`, and of functions that take NNX modules."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from programs import X, rms
from support import assert_close, kinds_of, run_once

import rlx_jax as rlx


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(16, 16, use_bias=False, rngs=rngs)
        self.statistics = nnx.BatchNorm(16, rngs=rngs)
        self.dropout, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
        self.tied = self.linear

    def __call__(self, x, *, gain=1.0):
        return gain * self.norm(x + self.dropout(self.statistics(self.embed(x))))

    def embed(self, x):
        return self.tied(rms(self.linear(x)))


def loss(model, x):
    return jnp.sin(model(x, gain=2.0)).mean()


def floats(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


STEPS = {
    "accelerate": lambda model: (rlx.accelerate(model), nnx.jit(nnx.value_and_grad(loss))),
    "no jit": lambda model: (rlx.accelerate(model), nnx.value_and_grad(loss)),
    "grad of fuse": lambda model: (model, nnx.jit(nnx.value_and_grad(rlx.fuse(loss)))),
    "fuse of grad": lambda model: (model, nnx.jit(rlx.fuse(nnx.value_and_grad(loss)))),
}


@pytest.mark.parametrize("way", STEPS)
def test_state_is_updated_as_without_fusion(way):
    stock = Stateful(nnx.Rngs(0))
    (model, step), stock_step = STEPS[way](Stateful(nnx.Rngs(0))), nnx.jit(nnx.value_and_grad(loss))
    for _ in range(2):
        assert_close(
            *(jax.tree.leaves(f(m, X)) for f, m in ((step, model), (stock_step, stock))), 1e-4
        )
    assert_close(floats(model), floats(stock), 1e-4)
    assert model.dropout.rngs.count[...] == 2


def test_a_fused_module_or_method_updates_itself():
    stock, model = Stateful(nnx.Rngs(0)), Stateful(nnx.Rngs(0))
    for f in (model, model.__call__, lambda x: model(x)):  # The last cannot be traced.
        assert_close(rlx.fuse(f)(X), stock(X), 1e-4)
    assert_close(floats(model), floats(stock), 1e-4)


def test_methods_are_fused_unless_that_is_turned_off():
    model = rlx.accelerate(Stateful(nnx.Rngs(0)))
    assert isinstance(model, Stateful)
    assert kinds_of(model, X) == ["rms_norm", "group_norm", "fused_residual_ln"]
    assert kinds_of(model.embed, X) == ["rms_norm"]
    assert kinds_of(pickle.loads(pickle.dumps(model)).embed, X) == ["rms_norm"]
    assert kinds_of(rlx.accelerate(model, fuse=False), X) == ["layer_norm"]


def test_a_model_that_is_closed_over_is_fused():
    model = nnx.view(
        rlx.accelerate(Stateful(nnx.Rngs(0))), deterministic=True, use_running_average=True
    )
    assert kinds_of(jax.grad(lambda x: model(x).sum()), X)[:2] == ["rms_norm", "fused_residual_ln"]
    assert_close(run_once(lambda x: model(x), X), model(X), 1e-4)


class Awkward(nnx.Module):
    def __init__(self):
        self.norm, self.calls = nnx.RMSNorm(16, rngs=nnx.Rngs(0)), 0

    def branches(self, x):
        return self.norm(x) if x.sum() < 1e9 else x

    def sows(self, x):
        self.sow(nnx.Intermediate, "seen", x)
        return self.norm(x)

    def stores(self, x):
        self.seen = nnx.Intermediate(x)
        return self.norm(x)

    def counts(self, x):
        self.calls += 1
        return self.norm(x)

    def layer(self, x):
        return self.norm


@pytest.mark.parametrize("method", ["branches", "stores", "counts"])
def test_what_cannot_be_traced_still_works(method):
    def gradient(model):
        return nnx.grad(lambda m, x: jnp.sin(getattr(m, method)(x)).sum(), argnums=1)(model, X)

    stock, model = Awkward(), rlx.accelerate(Awkward())
    assert_close(gradient(model), gradient(stock), 1e-4)
    assert model.calls == stock.calls
    assert_close(floats(model), floats(stock))


def test_sown_values_are_captured():
    sown = jax.jit(lambda model, x: nnx.capture(model.sows, nnx.Intermediate)(x))
    assert_close(*(jax.tree.leaves(sown(m, X)) for m in (rlx.accelerate(Awkward()), Awkward())))


def test_the_reason_is_reported():
    model = rlx.accelerate(Awkward())
    (miss,) = rlx.explain(model.stores, X).near_misses
    assert "changes a module's attributes" in miss.reason
    assert kinds_of(lambda m, x: m.layer(x)(x), model, X) == ["rms_norm"]


class LinenStateful(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.BatchNorm(use_running_average=not train)(rms(x))
        self.sow("intermediates", "y", y)
        return nn.LayerNorm()(x + nn.Dropout(0.5, deterministic=not train)(y))


def test_linen():
    stock = LinenStateful()
    variables = stock.init(jax.random.key(0), X, False)

    def step(model):
        return lambda variables, x, key: model.apply(variables, x, True, rngs=key, mutable=True)

    args, model = (variables, X, jax.random.key(1)), rlx.accelerate(stock)
    assert kinds_of(step(model), *args) == ["rms_norm", "group_norm", "fused_residual_ln"]
    assert kinds_of(step(rlx.accelerate(model, fuse=False)), *args) == ["layer_norm"]
    assert_close(run_once(step(model), *args), run_once(step(stock), *args), 1e-4)


class Hooked(nnx.Module):
    def __call__(self, x, hook):
        return hook(rms(x))


def test_an_argument_may_keep_what_it_is_given():
    def step(x):
        seen = []
        rlx.accelerate(Hooked())(x, seen.append)
        rlx.accelerate(Hooked())(x, lambda y: seen.append(2 * y))
        return sum(seen)

    assert_close(run_once(step, X), 3 * rms(X))
    assert {"may hold state" in miss.reason for miss in rlx.explain(step, X).near_misses} == {True}
    for hook in (jax.nn.relu, jax.nn.gelu, jnp.tanh, lambda y: y + 1):
        assert kinds_of(lambda x, hook=hook: rlx.accelerate(Hooked())(x, hook), X) == ["rms_norm"]


def test_an_interceptor_may_keep_what_it_sees():
    variables = LinenStateful().init(jax.random.key(0), X, False)

    def outputs(model, x):
        seen = []

        def keep(method, args, kwargs, context):
            seen.append(method(*args, **kwargs))
            return seen[-1]

        with nn.intercept_methods(keep):
            model.apply(variables, x, False)
        return seen[-1]

    models = rlx.accelerate(LinenStateful()), LinenStateful()
    assert_close(*(run_once(lambda x, m=m: outputs(m, x), X) for m in models), 1e-4)
