"""Scans that `fuse` raises to `mamba2` and `gated_delta_net`, and restarts of any scan's state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_same_function, normal, primitives_of

import rlx_jax as rlx

B, T, H, P, N = 2, 5, 3, 3, 3  # With even sizes, a wrong axis still gives valid shapes.
X, KEYS, QUERIES = (normal(T, B, H, P, seed=seed) / 2 for seed in range(3))
DT, A, STATE = abs(normal(T, B, H)), -abs(normal(H)), normal(B, H, P, N)
RESETS = np.array([[0, 0, 1, 0, 1], [1, 0, 0, 1, 0]], bool).T


def clear(state, reset):
    return jnp.where(reset[:, None, None, None], 0, state)


def keep(state, reset):
    return state


def mamba2(clear=keep, groups=H, rates=lambda a: a[:, None, None]):
    def f(x, dt, a, b, c, state):
        def step(s, inputs):
            x, dt, b, c, reset = inputs
            s = jnp.exp(dt[..., None, None] * rates(a)) * clear(s, reset)
            s += (dt[..., None] * x)[..., None] * b[:, :, None]
            return s, (s * c[:, :, None]).sum(-1)

        return lax.scan(step, state, (x, dt, b[:, :, :groups], c[:, :, :groups], RESETS))

    return f, (X, DT, A, KEYS, QUERIES, STATE)


def delta(clear=keep, gate=lambda g: jnp.exp(g)[..., None, None], predict="bhne,bhn->bhe", g=-DT):
    def f(query, key, value, g, beta, state):
        def step(s, inputs):
            q, k, v, g, beta, reset = inputs
            s = clear(s if gate is None else s * gate(g), reset)
            error = (v - jnp.einsum(predict, s, k)) * beta[..., None]
            s += k[..., None] * error[..., None, :]
            return s, jnp.einsum("bhne,bhn->bhe", s, q) * 0.3

        return lax.scan(step, state, (query, key, value, g, beta, RESETS))

    return f, (QUERIES, KEYS, X, g, np.cos(DT) ** 2, STATE)


RAISED = {
    "Mamba-2": ("mamba2", *mamba2()),
    "Mamba-2, packed, one group": ("mamba2", *mamba2(clear, groups=1)),
    "Mamba, packed": ("selective_scan", *mamba2(clear, 1, lambda a: a[:, None, None] * DT[0, 0])),
    "delta rule": ("gated_delta_net", *delta()),
    "delta rule, packed": ("gated_delta_net", *delta(clear)),
    "no gate": ("gated_delta_net", *delta(gate=None)),
    "a gate for each row": (
        "gated_delta_net",
        *delta(gate=lambda g: jnp.exp(g)[..., None], g=-abs(X)),
    ),
}
LEFT_ALONE = {
    "a factor of 0": ("more than exp", *mamba2(lambda s, reset: s * ~reset[:, None, None, None])),
    "a gate for each column": (
        "do not vary",
        *delta(gate=lambda g: jnp.exp(g)[..., None, :], g=-abs(X)),
    ),
    "no logarithm": ("more than exp", *delta(gate=lambda g: g[..., None, None])),
    "predicts by rows": (None, *delta(predict="bhen,bhn->bhe")),
    "predicts another head": (None, *delta(predict="bhne,bhn->beh")),
}


@pytest.mark.parametrize("name", RAISED)
def test_raised(name):
    kind, f, args = RAISED[name]
    report = rlx.explain(rlx.fuse(f), *args)
    assert ([entry.kind for entry in report], report.near_misses) == ([kind], [])
    assert "scan" not in primitives_of(rlx.fuse(f), *args)
    assert_same_function(rlx.fuse(f), f, *args)
    # A NaN reaches what it does in the plain code, and nothing else.
    spoilt = np.array(args[0])
    spoilt[1, 0, 1, 2] = np.nan
    got, want = (jax.jit(g)(spoilt, *args[1:]) for g in (rlx.fuse(f), f))
    jax.tree.map(np.testing.assert_array_equal, *jax.tree.map(np.isnan, (got, want)))


@pytest.mark.parametrize("gate", [np.nan, 100.0])
def test_a_gate_that_a_restart_discards(gate):
    f, args = delta(clear, g=np.where(RESETS[..., None], np.float32(gate), -DT))
    assert_close(*(jax.jit(g)(*args) for g in (rlx.fuse(f), f)))


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    words, f, args = LEFT_ALONE[name]
    report = rlx.explain(rlx.fuse(f), *args)
    assert not report
    assert [words in miss.reason for miss in report.near_misses] == [True] * bool(words)


def test_an_accelerator_keeps_its_scan():
    for kind, f, args in (RAISED["Mamba-2"], RAISED["delta rule"]):
        report = rlx.explain(rlx.fuse(f), *args, device="h100")
        assert not report, kind
        assert ["only a CPU" in miss.reason for miss in report.near_misses] == [True]
