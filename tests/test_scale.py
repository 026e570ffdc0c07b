"""The passes on long programs and large constants. Work is counted in calls, and never timed."""

import inspect
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from programs import MASK, K, Q, V, W, X, attend, rms

import rlx_jax as rlx
from rlx_jax.ir.walk import walk
from rlx_jax.passes.pipeline import fuse_program


def repeated(step, x, count):
    for _ in range(count):
        x = step(x)
    return x


def cast(x):
    return x.astype(jnp.bfloat16).astype(jnp.float32)


def masked(mask):
    return attend(Q, K, V, lambda scores: jnp.where(mask, scores, -1e9))


def read_at_each_step(x, count):
    total = 0
    for _ in range(count):
        x = cast(x).swapaxes(0, 1)
        total += (x * x).sum()
    return rms(x) + total


CHAINS = {
    "casts before a norm": lambda x, n: rms(repeated(cast, x, n)),
    "casts after a norm": lambda x, n: repeated(cast, rms(x), n),
    "weights after a norm": lambda x, n: repeated(lambda y: y * W + W, rms(x), n),
    "reshapes": lambda x, n: rms(repeated(lambda y: y.reshape(2, 4, 6, 4).reshape(x.shape), x, n)),
    "stops": lambda x, n: rms(repeated(jax.lax.stop_gradient, x, n)),
    "views that are read": lambda x, n: read_at_each_step(x, n // 2),
    "a constant": lambda x, n: (
        x / jnp.sqrt((x * x).mean(-1)[..., None] + repeated(jnp.abs, 1.0, n))
    ),
    "a mask": lambda x, n: masked(repeated(lambda m: ~~m & m, MASK & (x[0, 0, 0] > 0), n // 2)),
    "a constant mask": lambda x, n: masked(repeated(lambda m: m | m, jnp.tri(6, dtype=bool), n)),
}


def calls_to_fuse(jaxpr):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        fuse_program(jaxpr)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", CHAINS)
def test_long_chains_need_no_deep_stack_and_linear_work(name):
    short, long = (jax.make_jaxpr(lambda x, n=n: CHAINS[name](x, n))(X) for n in (100, 400))
    assert any("call" in visit.eqn.params for visit in walk(fuse_program(short)))
    limit, depth = sys.getrecursionlimit(), len(inspect.stack(0))
    sys.setrecursionlimit(depth + 150)
    try:
        assert calls_to_fuse(long) < 4.6 * calls_to_fuse(short)
    finally:
        sys.setrecursionlimit(limit)


N = 8192
BANDS = {
    "tril": (lambda: jnp.tril(jnp.ones((N, N), bool)), (None, 0)),
    "tril of floats": (lambda: jnp.tril(jnp.ones((N, N)))[None, None] != 0, (None, 0)),
    "triu": (lambda: ~jnp.triu(jnp.ones((N, N), bool), 3), (None, 2)),
    "Flax": (lambda: nn.make_causal_mask(jnp.ones((1, N))) > 0, (None, 0)),
    "distance": (lambda: abs(jnp.arange(N)[:, None] - jnp.arange(N)) <= 9, (9, 9)),
    "blocks": (lambda: jnp.arange(N)[:, None] // 64 == jnp.arange(N) // 64, (None, None)),
}


def fused_with_peak(f, length):
    jaxpr = jax.make_jaxpr(f)(jax.ShapeDtypeStruct((1, length, 1, 8), "f4"))
    tracemalloc.start()
    try:
        return fuse_program(jaxpr), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", [*BANDS, "stored"])
def test_a_large_mask_is_read_from_its_formula(name):
    stored = np.tri(N, dtype=bool) if name == "stored" else None
    make, window = BANDS.get(name, (lambda: stored, (None, 0)))

    def f(q):
        return attend(q, q, q, lambda scores: jnp.where(make(), scores, -1e9))

    fused, peak = fused_with_peak(f, N)
    (call,) = (visit.eqn.params["call"] for visit in walk(fused) if "call" in visit.eqn.params)
    assert (call.attrs["options"].before, call.attrs["options"].after) == window
    assert peak < 16 * 2**20


@pytest.mark.parametrize(
    "make",
    [
        lambda i, j: (2 * i - 4 * j + 1) * 0.5,
        lambda i, j: (i.astype("u1") - j.astype("u1")).T.reshape(2, 3, 5),
        lambda i, j: jnp.where(i + j >= 4, i - j, 7).reshape(5, 6),
        lambda i, j: (i.astype("bfloat16") * 99 + j.astype("bfloat16"))[None] * j,
        lambda i, j: (i - j).astype("f4") + np.tri(6, 5, dtype="f4") + (i > 2 * j),
    ],
)
def test_tables_hold_what_jax_computes(make):
    def f():
        return make(jnp.arange(6)[:, None], jnp.arange(5))

    np.testing.assert_array_equal(rlx.jit(f)(), f(), strict=True)


def test_large_tables_are_given_up():
    def f(q):
        table = repeated(lambda t: t + 1, jnp.arange(2048)[:, None] * jnp.arange(2048), 40)
        return attend(q, q, q, lambda scores: jnp.where(table > 5, scores, -1e9))

    assert fused_with_peak(f, 2048)[1] < 100 * 2**20
