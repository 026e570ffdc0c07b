"""`accelerate` gives a model that behaves as the original does, on weights of its own."""

import abc
import collections
import copy
import dataclasses
import functools
import logging
import pickle
import types
import typing
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from programs import X, rms
from support import assert_close, kinds_of

import rlx_jax as rlx


class Ordered(nnx.Module):
    def __init__(self, container):
        rngs = nnx.Rngs(0)
        self.zeta, self.alpha = nnx.Linear(16, 16, rngs=rngs), nnx.RMSNorm(16, rngs=rngs)
        self.layers = container(
            {"z": self.zeta, "b": nnx.LayerNorm(16, rngs=rngs), "a": self.alpha}
        )

    def __call__(self, x):
        own = [
            layer for layer in vars(self).values() if isinstance(layer, nnx.Linear | nnx.RMSNorm)
        ]
        for layer in (*self.layers.values(), *own):
            x = layer(x)
        return x


@pytest.mark.parametrize("container", [nnx.Dict, nnx.data])
def test_containers_keep_their_order(container):
    stock = Ordered(container)
    fast, want = rlx.accelerate(stock), stock(X)
    assert list(fast.layers) == ["z", "b", "a"]
    assert fast.layers["z"] is fast.zeta is not stock.zeta
    assert_close(fast(X), want)
    assert_close(jax.jit(lambda x: fast(x))(X), want)
    assert_close(pickle.loads(pickle.dumps(fast))(X), want)
    with rlx.dispatch("force_common"):
        assert_close(rlx.fuse(stock)(X), want)


@dataclasses.dataclass(frozen=True, slots=True)
class Helper:
    owner: object

    def __call__(self, x):
        return self.owner.project(x)


class Wrapper:
    def __init__(self, f):
        self.f = f

    def __call__(self, x):
        return self.f(x)


def recursive(model):
    def step(x, again=True):
        return step(x, False) if again else model.project(x)

    return step


POINTERS = {
    "bound method": lambda m: m.project,
    "method of a layer": lambda m: m.linear.__call__,
    "partial": lambda m: functools.partial(type(m).project, m),
    "closure": lambda m: lambda x: m.project(x),
    "closure over a Variable": lambda m: (lambda kernel: lambda x: x @ kernel[...])(
        m.linear.kernel
    ),
    "default": lambda m: lambda x, *, layer=m.linear: layer(x),
    "recursive": recursive,
    "in containers": lambda m: (lambda table: lambda x: table["a"][0](x))({"a": (m.project,)}),
    "object": Helper,
    "nested objects": lambda m: functools.reduce(lambda f, _: Wrapper(f), range(9), m.project),
    "deque": lambda m: (lambda queue: lambda x: queue[0](x))(collections.deque([m.linear])),
    "namespace": lambda m: Helper(types.SimpleNamespace(project=m.project)),
    "weak reference": lambda m: (lambda ref: lambda x: ref().project(x))(weakref.ref(m)),
    "weak proxy": lambda m: Helper(weakref.proxy(m)),
    "transformed": lambda m: jax.vmap(m.project),
}


class PointsBack(nnx.Module):
    def __init__(self, pointer):
        self.linear = nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0))
        self.step, self.log, self.sizes = pointer(self), logging.getLogger("model"), [16, 16]

    def project(self, x):
        return self.linear(x)

    def __call__(self, x):
        return self.step(rms(x))


@pytest.mark.parametrize("name", POINTERS)
def test_what_points_back_at_the_model_points_at_the_copy(name):
    stock = PointsBack(POINTERS[name])
    fast, want = rlx.accelerate(stock), stock(X)
    assert_close(fast(X), want)
    assert kinds_of(lambda x: fast(x), X) == ["rms_norm"]
    fast.linear.kernel[...] = jnp.zeros((16, 16))
    np.testing.assert_array_equal(fast(X), 0)
    np.testing.assert_array_equal(jax.jit(lambda x: fast(x))(X), 0)
    np.testing.assert_array_equal(stock(X), want)
    assert fast.log is stock.log
    assert fast.sizes is stock.sizes


def test_a_static_tuple_and_a_layers_own_pointer():
    stock = nnx.Sequential(PointsBack(lambda m: m.project))
    stock.steps = (stock.layers[0].project, jnp.tanh)
    fast = rlx.accelerate(stock)
    assert fast.steps[0].__self__ is fast.layers[0].step.__self__ is fast.layers[0]
    assert fast.steps[1] is jnp.tanh


@pytest.mark.parametrize("wrap", [functools.lru_cache, jax.jit, lambda f: Helper({0: f}.values())])
def test_what_cannot_be_copied_is_named(wrap):
    stock = nnx.Sequential(PointsBack(lambda m: wrap(m.project)))
    with pytest.raises(ValueError, match=r"attribute layers\.0\.step, .* Make it a method"):
        rlx.accelerate(stock)


@pytest.mark.parametrize("root", [nnx.Module, nnx.LayerNorm, nn.Module])
def test_class_hooks_do_not_run_again(root):
    seen = []

    class Meta(type(root)):
        def __new__(cls, name, *args, **kwargs):
            seen.append(f"metaclass {name}")
            return super().__new__(cls, name, *args, **kwargs)

    class After:
        def __init_subclass__(cls, **kwargs):
            super().__init_subclass__(**kwargs)
            seen.append(f"mixin {cls.__name__}")

    class Base(root, After, metaclass=Meta):
        def __init_subclass__(cls, *, key, **kwargs):
            super().__init_subclass__(**kwargs)
            cls.key, call = key, cls.__call__
            cls.__call__ = lambda self, x: 2 * call(self, x)
            seen.append(f"base {key}")

    class Model(Base, key="mine"):
        def __call__(self, x):
            return rms(x)

    before = copy.copy(seen)
    fast = rlx.accelerate(Model(16, rngs=nnx.Rngs(0)) if root is nnx.LayerNorm else Model())
    run = functools.partial(fast.apply, {}) if root is nn.Module else lambda x: nnx.clone(fast)(x)
    assert_close(jax.jit(run)(X), 2 * rms(X))
    assert (seen, fast.key, isinstance(type(fast), Meta)) == (before, "mine", True)


class Slotted:
    __slots__ = ("note",)


@pytest.mark.parametrize("root", [nnx.Module, nn.Module])
@pytest.mark.parametrize("mixin", [Wrapper, abc.ABC, typing.Generic[typing.AnyStr], Slotted])
@pytest.mark.parametrize("order", [1, -1])
def test_any_bases(root, mixin, order):
    members = {"__call__": lambda self, x: rms(x), "__slots__": ()}
    cls = types.new_class("Model", (mixin, root)[::order], None, lambda own: own.update(members))
    stock = cls(None) if (root, mixin) == (nnx.Module, Wrapper) else cls()
    fast = rlx.accelerate(rlx.accelerate(stock))
    run = functools.partial(fast.apply, {}) if root is nn.Module else fast
    assert kinds_of(run, X) == ["rms_norm"]
    assert isinstance(fast, cls)
    assert not isinstance(stock, type(fast))
