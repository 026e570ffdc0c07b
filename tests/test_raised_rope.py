"""Rotary embeddings under `fuse`, in the forms in which people write them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    CPU_NATIVE,
    assert_close,
    assert_same_function,
    backends_used,
    in_float64,
    like,
    normal,
    on_backend,
    param,
    primitives_of,
    two_devices,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common import rotation

X = normal(2, 5, 3, 20)
FLOOR = rotation.FEWEST_ELEMENTS


@pytest.fixture(autouse=True)
def no_floor(monkeypatch):
    monkeypatch.setattr(rotation, "FEWEST_ELEMENTS", 0)


def tables(*shape):
    """Random tables, so that the two entries of a pair differ."""
    return normal(*shape, seed=1), normal(*shape, seed=2)


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def swap_neighbours(x):
    return jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)


def every_two(x, cos, sin):
    return x * cos.repeat(2, -1) + swap_neighbours(x) * sin.repeat(2, -1)


def by_einsum(x, cos, sin):
    formula = "bshd,sd->bshd"
    return jnp.einsum(formula, x, cos) + jnp.einsum(formula, swap_neighbours(x), sin)


def halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def stacked(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([cos * a - sin * b, sin * a + cos * b], -1).reshape(x.shape)


def backwards(x, angles, _):
    a, b = x[..., :10], x[..., 10:]
    first = a * jnp.cos(angles) + b * jnp.sin(angles)
    return jnp.concatenate([first, -a * jnp.sin(angles) + b * jnp.cos(angles)], -1)


def three_parts(x, cos, sin):
    a, b, rest = x[..., :6], x[..., 6:12], x[..., 12:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def partial(f):
    return lambda x, *tables: jnp.concatenate([f(x[..., :12], *tables), x[..., 12:]], -1)


def transposed(x, *tables):
    return rotate_half(x.swapaxes(1, 2), *tables)


RAISED = {
    "rotate_half": (rotate_half, X, *tables(2, 5, 1, 20)),
    "every two": (every_two, X, *tables(5, 1, 10)),
    "einsum": (by_einsum, X, *tables(5, 20)),
    "halves": (halves, X, *tables(5, 1, 10)),
    "stacked": (stacked, X, *tables(5, 1, 10)),
    "backwards": (backwards, X, *tables(5, 1, 10)),
    "three parts": (three_parts, X, *tables(5, 1, 6)),
    "partial, every two": (partial(every_two), X, *tables(2, 5, 1, 6)),
    "partial, stacked": (partial(stacked), X, *tables(5, 1, 6)),
    "heads first": (rotate_half, X, *tables(2, 1, 3, 20)),
    "transposed": (transposed, X, *tables(5, 20)),
    "vmap": (jax.vmap(rotate_half, (1, None, None), 1), X[0], *tables(5, 20)),
    "vmap of halves": (jax.vmap(halves, (1, None, None), 1), X[0], *tables(5, 10)),
    "bfloat16": (halves, X.astype(jnp.bfloat16), *tables(5, 1, 10)),
    "bfloat16, widened": (rotate_half, X.astype(jnp.bfloat16), *tables(5, 1, 20)),
}


@pytest.mark.parametrize("name", RAISED)
def test_raised(name):
    f, *args = RAISED[name]
    assert rlx.explain(rlx.fuse(f), *args).summary == {"rotary": (1, 1)}
    assert not primitives_of(rlx.fuse(f), *args) & {"mul", "slice", "concatenate", "dot_general"}
    eqns = [visit.eqn for visit in walk(jax.make_jaxpr(rlx.fuse(f))(*args))]
    x, cos, _ = next(eqn for eqn in eqns if "call" in eqn.params).invars
    # The array is read as it is stored, and the tables keep their own rows.
    assert x.aval.shape == args[0].shape
    assert np.prod(cos.aval.shape[:-1]) == np.prod(args[1].shape[:-1])


COMPARED_ALWAYS = ("backwards", "partial, every two", "transposed", "vmap", "bfloat16")


@pytest.mark.parametrize("name", [param(n, extended=n not in COMPARED_ALWAYS) for n in RAISED])
def test_values_and_gradients(name):
    f, *args = RAISED[name]
    assert_same_function(rlx.fuse(f), f, *args, spoil=10)


@pytest.mark.parametrize("name", ["rotate_half", "three parts", "einsum"])
@pytest.mark.parametrize("backend", ["common", "llvm"])
def test_each_backend_against_float64(backend, name):
    f, *args = RAISED[name]
    args = like(jax.eval_shape(f, *args)), *args
    with on_backend(backend):
        assert backends_used(rlx.fuse(f), *args[1:]) == [("forward", backend)]
        got = jax.jit(with_gradients(rlx.fuse(f)))(*args)
    assert_close(got, in_float64(with_gradients(f), *args))


def test_vmap_and_a_sharded_batch():
    f, x, cos, sin = RAISED["halves"]
    mapped = [jax.vmap(g, (0, None, None)) for g in (rlx.fuse(f), f)]
    assert_same_function(*mapped, x, cos, sin)
    with jax.set_mesh(two_devices()):
        args = jax.device_put(x, jax.P("data")), cos, sin
        assert rlx.explain(rlx.fuse(f), *args).summary == {"rotary": (1, 1)}
        got = jax.jit(with_gradients(rlx.fuse(f)))(args[0], *args)
    assert_close(got, with_gradients(f)(x, x, cos, sin))


def test_one_token_is_left_to_xla(monkeypatch):
    monkeypatch.setattr(rotation, "FEWEST_ELEMENTS", FLOOR)

    def report(length):
        x = jax.ShapeDtypeStruct((1, length, 32, 128), "float32")
        return rlx.explain(rlx.fuse(halves), x, *tables(length, 1, 64))

    assert report(1).summary == {"rotary": (0, 1)}
    assert "as fast" in report(1).near_misses[0].reason
    assert report(64)[0].backend == ("llvm" if CPU_NATIVE == "llvm" else "common")


def joined(formula, join=jnp.concatenate):
    return lambda x, cos, sin: join(formula(x[..., :10], x[..., 10:20], cos, sin), -1)


def turned(a, b, cos, sin):
    return a * cos - b * sin, b * cos + a * sin


def stopped(a, b, cos, sin):
    return a * cos - lax.stop_gradient(b * sin), b * cos + a * sin


# Name: (words of the near miss, or None if there is to be none; the function).
LEFT_ALONE = {
    "a stop": ("stop_gradient", joined(stopped)),
    "no rest": ("the rest", lambda x, *t: joined(turned)(jnp.tile(x, 2), *t)),
    "no minus": (None, joined(lambda a, b, c, s: (a * c + b * s, b * c + a * s))),
    "other tables": (None, joined(lambda a, b, c, s: (a * c - b * s, b * s + a * c))),
    "another array": (None, joined(lambda a, b, c, s: (a * c - b * s, b * c + a[::-1] * s))),
    "halves, stacked": (None, joined(turned, jnp.stack)),
    "two arrays": (
        None,
        lambda x, c, s: x[::-1] * c.repeat(2, -1) + swap_neighbours(x) * s.repeat(2, -1),
    ),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    (words, f), args = LEFT_ALONE[name], (X, *tables(5, 1, 10))
    report = rlx.explain(rlx.fuse(f), *args)
    assert "rope" not in [entry.kind for entry in report]
    assert [words in miss.reason for miss in report.near_misses] == [True] * bool(words)
