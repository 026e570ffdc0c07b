import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import kinds_of, normal, run_once, two_devices

import rlx_jax as rlx

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 3}, CHANCES * [0, 1, 0, 1, 1]),
        ({"top_p": 0.6}, CHANCES * [0, 1, 0, 1, 0]),
        ({"top_k": 3, "top_p": 0.8}, CHANCES * [0, 1, 0, 1, 0]),
    ],
)
def test_frequencies(options, weights):
    logits = np.broadcast_to(np.log(CHANCES), (4, 2500, 5))
    drawn = run_once(functools.partial(rlx.sample, **options), KEY, logits)
    assert (drawn.shape, drawn.dtype) == ((4, 2500), np.int32)
    counts, kept = np.bincount(drawn.ravel(), minlength=5), weights > 0
    assert not counts[~kept].any()
    assert scipy.stats.chisquare(counts[kept], drawn.size * weights[kept] / weights.sum())[1] > 1e-3


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}])
def test_greedy_settings(options):
    logits = normal(50, 9)
    drawn = run_once(functools.partial(rlx.sample, **options), jax.random.PRNGKey(0), logits)
    np.testing.assert_array_equal(drawn, logits.argmax(-1))


def test_ties_are_even_at_a_low_temperature():
    drawn = rlx.sample(KEY, np.tile([200.0, 200, 200, 0], (3000, 1)), temperature=1e-9)
    assert scipy.stats.chisquare(np.bincount(drawn))[1] > 1e-3


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}])
def test_greedy_settings_take_the_first_of_equal_logits(options):
    logits = np.tile([1.0, 5, 5, 0], (50, 1))
    np.testing.assert_array_equal(rlx.sample(KEY, logits, **options), 1)
    if "top_k" not in options:
        np.testing.assert_array_equal(jax.jit(rlx.sample)(KEY, logits, **options), 1)


def test_an_infinite_temperature_draws_evenly_among_the_possible():
    drawn = rlx.sample(KEY, np.tile([0, -9, -np.inf], (200, 1)), temperature=np.inf)
    assert set(drawn.tolist()) == {0, 1}


def test_a_traced_top_p_draws_as_a_static_one():
    logits, shares = normal(60, 9), [0.3, 0.9, 1.0]
    want = [rlx.sample(KEY, logits, top_p=share) for share in shares]
    for share, drawn in zip(shares, want, strict=True):
        np.testing.assert_array_equal(jax.jit(rlx.sample)(KEY, logits, top_p=share), drawn)
    each = jax.jit(rlx.sample)(KEY, logits, top_p=np.resize(shares, 60))
    np.testing.assert_array_equal(each, np.choose(np.arange(60) % 3, want))
    np.testing.assert_array_equal(rlx.sample(KEY, logits, top_k=None, top_p=None), want[-1])


@pytest.mark.parametrize("name", ["temperature", "top_p"])
@pytest.mark.parametrize("value", [-1.0, np.nan, [0.5, -0.5]])
def test_a_negative_option_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be at least 0"):
        rlx.sample(KEY, normal(2, 9), **{name: value})


def test_transforms_keep_the_draws():
    logits, keys = normal(2, 40, 9), jax.random.split(KEY)
    want = np.stack([rlx.sample(*pair) for pair in zip(keys, logits, strict=True)])
    np.testing.assert_array_equal(jax.vmap(rlx.sample)(keys, logits), want)
    gradient = jax.grad(lambda x: jnp.take_along_axis(x, rlx.sample(keys[0], x)[:, None], 1).sum())
    np.testing.assert_array_equal(gradient(logits[0]), np.eye(9)[want[0]])
    with jax.set_mesh(two_devices()):
        sharded = jax.device_put(logits[0], jax.P("data"))
        np.testing.assert_array_equal(jax.jit(rlx.sample)(keys[0], sharded), want[0])


def test_fuse_neither_merges_nor_drops_a_draw():
    def f(key, logits):
        rlx.sample(key, logits)
        return rlx.sample(key, logits), rlx.sample(key, logits)

    assert kinds_of(rlx.fuse(f), KEY, normal(3, 9)) == ["sample"] * 3
