"""Raised code against its source, where a kernel would do otherwise.

Every program here and in `test_patterns.py` also gets NaN, infinities and rows of zeros.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from programs import attend, dpa
from support import (
    COMMON_ON_GPU,
    assert_close,
    assert_same_even_if_not_finite,
    assert_same_function,
    kinds_of,
    like,
    normal,
    on_backend,
    param,
    quick_jit,
    spoilt,
    with_gradients,
)

import rlx_jax as rlx

T, LOWEST, KEY = 37, np.finfo(np.float32).min, jax.random.key(3)
QKV = tuple(normal(2, T, 2, 8, seed=seed) for seed in range(3))
BIAS, CAUSAL = normal(2, 1, T, T), np.tri(T, dtype=bool)
PADDED = np.arange(T) < np.array([0, 20])[:, None, None, None]
"""On the left, as for generation."""


def with_bias(adjust, **options):
    return lambda q, k, v, bias: attend(q, k, v, lambda s: adjust(s, bias), **options)


def padding(bias, fill=LOWEST):
    return jnp.where(PADDED, fill, bias)


ATTENTION = {
    "left padding": lambda q, k, v, b: dpa(q, k, v, padding(b), is_causal=True),
    "left padding of -inf": lambda q, k, v, b: dpa(q, k, v, padding(b, -jnp.inf), is_causal=True),
    "as low as the fill": lambda *a: nn.dot_product_attention(*a[:3], padding(a[3]), CAUSAL),
    "padding after the fill": with_bias(lambda s, b: jnp.where(CAUSAL, s, LOWEST) + padding(b)),
    "a bias alone": with_bias(jnp.add),
    "added triangle": with_bias(lambda s, b: s + jnp.where(CAUSAL, 0, -jnp.inf)),
    "added, finite": with_bias(lambda s, b: jnp.tanh(s) + jnp.where(CAUSAL, 0, -1e9)),
    "empty rows": with_bias(lambda s, b: jnp.where(CAUSAL & (b > 0), s, -1e9)),
    "empty rows of -inf": with_bias(lambda s, b: jnp.where(CAUSAL & (b > 0), s + b, -jnp.inf)),
    "empty rows of where": lambda q, k, v, b: attend(
        q, k, v, softmax=lambda s: jax.nn.softmax(s, where=CAUSAL & (b > 0))
    ),
    "a bias as low as the fill": with_bias(
        lambda s, b: jnp.where(CAUSAL, s, -1e4) + jnp.where(PADDED, -1e4, 0.0 * b) + b
    ),
    "a bias that outweighs the fill": with_bias(
        lambda s, b: jnp.where(CAUSAL, s, -1e4) + jnp.where(b > 2, 2e4, 0)
    ),
    "a bias on empty rows": with_bias(lambda s, b: jnp.where(b > 1.5, s, -1e38) + b),
    "added left padding": with_bias(lambda s, b: s + jnp.where(CAUSAL & (b > 0), 0, LOWEST)),
    "added beside a bias": with_bias(lambda s, b: s + (b + jnp.where(CAUSAL & ~PADDED, 0, LOWEST))),
    "dropout on empty rows": lambda q, k, v, b: nn.dot_product_attention(
        q, k, v, mask=CAUSAL & (b > 0), dropout_rng=KEY, dropout_rate=0.3, broadcast_dropout=False
    ),
    "shared dropout, a bias": lambda q, k, v, b: nn.dot_product_attention(
        q, k, v, b, b > 1.5, dropout_rng=KEY, dropout_rate=0.3
    ),
    "no shift": lambda q, k, v, b: attend(
        q, k, v, softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1, keepdims=True)
    ),
    "a window": lambda q, k, v, b: dpa(q, k[:, :, :1], v[:, :, :1], local_window_size=(3, 1)),
    "one query": lambda q, k, v, b: dpa(q[:, :1], k, v, mask=b[:, :, :1] > 0),
}


def assert_same_on_a_gpu(got, want, tolerance, note, arrays):
    """Gradients that are spoilt in both may be so in other places. So may the output be, if a
    query or a key is infinite. These are the GPU's differences that docs/fusion.md lists."""
    if any(np.isinf(array).any() for array in arrays[1:3]):
        finite = np.isfinite(got[0]) & np.isfinite(want[0])
        got, want = ((np.where(finite, side[0], 0), []) for side in (got, want))
    spoilt_in = [[~np.isfinite(array) for array in jax.tree.leaves(side)] for side in (got, want)]
    assert any(map(np.any, spoilt_in[0])) == any(map(np.any, spoilt_in[1])), note
    either = list(map(np.logical_or, *spoilt_in))[1:]
    got, want = (
        (result, [np.where(bad, 0, g) for bad, g in zip(either, gradients, strict=True)])
        for result, gradients in (got, want)
    )
    assert_same_even_if_not_finite(got, want, tolerance, note)


def compare(f, args, rounds=15, is_gpu=False):
    """Unlike `assert_same_function`, it takes a function that has NaNs for any input."""
    arrays = [like(jax.eval_shape(f, *args)), *args]
    fused = rlx.fuse(f, save_memory=True)
    run = quick_jit(lambda *a: [with_gradients(g)(*a) for g in (fused, f)])
    assert_same_even_if_not_finite(*run(*arrays), 1e-4)
    for seed in range(rounds * len(arrays)):
        inputs, note = spoilt(arrays, seed), f"with seed {seed}"
        if is_gpu:
            assert_same_on_a_gpu(*run(*inputs), 1e-4, note, inputs)
        else:
            assert_same_even_if_not_finite(*run(*inputs), 1e-4, note)


# The backend that a CPU gets takes every program. The others take the rest as extended tests.
USUAL_ATTENTION = {
    "llvm": list(ATTENTION),
    "common": ["left padding", "dropout on empty rows"],
    "xla_cpu": ["a bias alone"],
    "triton": ["added, finite"],
    "mosaic_tpu": ["empty rows of -inf"],
    "mosaic_gpu": [],
    COMMON_ON_GPU: ["left padding", "empty rows"],
}
SLOWLY_INTERPRETED = ["padding after the fill", "empty rows"]
ROUNDS = {"llvm": 15, "common": 15, COMMON_ON_GPU: 15, "mosaic_gpu": 1}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        param(name, backend, extended=name not in USUAL_ATTENTION[backend])
        for backend in USUAL_ATTENTION
        for name in (SLOWLY_INTERPRETED if backend == "mosaic_gpu" else ATTENTION)
    ],
)
@pytest.mark.tensor_cores
def test_attention(name, backend):
    with on_backend(backend):
        assert kinds_of(rlx.fuse(ATTENTION[name]), *QKV, BIAS) == ["attention"]
        is_gpu = backend in ("triton", "mosaic_gpu", COMMON_ON_GPU)
        compare(ATTENTION[name], (*QKV, BIAS), ROUNDS.get(backend, 4), is_gpu)


def test_a_row_whose_bias_is_all_minus_infinity_is_nan():
    bias = np.where(np.arange(T)[:, None] == 20, -np.inf, BIAS)
    output = rlx.jit(ATTENTION["a bias alone"])(*QKV, bias)
    np.testing.assert_array_equal(np.isnan(output).any((0, 2, 3)), np.arange(T) == 20)


TRANSFORMS = {
    "vmap": lambda f: lambda q, *a: jax.vmap(lambda q: f(q, *a))(jnp.stack([q, -q])),
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a[::-1][1:] + a[3:])[1],
    "grad": lambda f: jax.grad(lambda *a: jnp.sin(f(*a)).sum(), 2),
    "decomposed": lambda f: rlx.rewrite_for_backend(f, []),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_keys_that_leak_do_so_under_transforms(transform):
    f, wrap = ATTENTION["left padding"], TRANSFORMS[transform]
    with rlx.dispatch("force_common" if transform == "decomposed" else None):
        assert_same_function(wrap(rlx.fuse(f)), wrap(f), *QKV, BIAS)


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_flax_layers_keep_their_nans_and_leaks(api):
    if api == "nnx":
        layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        calls = rlx.accelerate(layer), layer
    else:
        layer = nn.MultiHeadAttention(2)
        variables = layer.init(jax.random.key(0), normal(1, 8))
        calls = [jax.tree_util.Partial(m.apply, variables) for m in (rlx.accelerate(layer), layer)]
    x, y = normal(2, T, 8), normal(2, T, 8, seed=1)
    mask = CAUSAL & (np.arange(T)[:, None] != 5)
    got, want = (lambda x, y, f=f: f(x, x, y, mask=mask) for f in calls)
    assert_same_function(got, want, x, y, spoil=10)


ROWS, LABELS = np.arange(6), np.array([1, 9, -1, -9, -10, 2**31 - 1], np.int32)
READS = {
    "index": lambda x: x[ROWS, LABELS],
    "fill": lambda x: jnp.take_along_axis(x, LABELS[:, None], -1)[:, 0],
    "clip": lambda x: x.at[ROWS, LABELS].get(mode="clip"),
}
LOSSES = {
    "log_softmax": lambda read, x: read(jax.nn.log_softmax(x)),
    "logsumexp": lambda read, x: jax.nn.logsumexp(x, -1) - read(x),
    "unshifted": lambda read, x: read(x) - jnp.log(jnp.exp(x).sum(-1)),
}
# Each CPU backend gets every loss and every way to read, but not every pair of them.
USUAL_PAIRS = {
    "llvm": [("log_softmax", "index"), ("logsumexp", "clip"), ("unshifted", "fill")],
    "common": [("log_softmax", "fill"), ("logsumexp", "index"), ("unshifted", "clip")],
}


@pytest.mark.parametrize("projects", [False, True])
@pytest.mark.parametrize(
    ("loss", "read", "backend"),
    [
        param(loss, read, backend, extended=(loss, read) not in USUAL_PAIRS.get(backend, []))
        for loss in LOSSES
        for read in READS
        for backend in ("llvm", "common", "triton", "mosaic_tpu")
    ],
)
def test_labels_out_of_range(loss, read, backend, projects):
    def f(x, *weights):
        losses = LOSSES[loss](READS[read], x @ weights[0] + weights[1] if weights else x)
        return jnp.where(ROWS == 2, 0, losses)  # One row has a cotangent of 0.

    args = (normal(6, 9), normal(9, 9), normal(9))[: 3 if projects else 1]
    with on_backend(backend):
        assert kinds_of(rlx.fuse(f, save_memory=True), *args) == [
            "linear_cross_entropy" if projects else "softmax_cross_entropy_with_logits"
        ]
        compare(f, args, 25)


def test_an_index_past_the_end_has_no_gradient():
    def f(x):
        return -jax.nn.log_softmax(x)[jnp.arange(3), jnp.array([1, 9, 2])].sum()

    gradient = jax.jit(jax.grad(rlx.fuse(f)))(x := normal(3, 7))
    np.testing.assert_array_equal(gradient[1], np.zeros(7))
    assert_close(gradient, jax.grad(f)(x))


def test_an_impossible_class_with_a_soft_label_of_zero_is_nan():
    logits, labels = np.float32([[-np.inf, 0], [1, 0]]), np.float32([[0, 1], [0, 1]])
    losses = rlx.jit(optax.softmax_cross_entropy)(logits, labels)
    np.testing.assert_allclose(losses, [np.nan, np.log1p(np.e)], 1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32"])
def test_one_hot_labels_pass_over_an_impossible_class(dtype):
    def f(logits, labels):
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 3))

    args = np.float32([[0, 1, -np.inf], [0, 1, 2]]), np.array([1, 200], dtype)
    np.testing.assert_allclose(rlx.jit(f)(*args), jax.jit(f)(*args), 1e-6, equal_nan=False)


def test_the_lowest_float_is_a_possible_logit():
    def f(logits):
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.array([0]))

    assert rlx.jit(f)(np.float32([[LOWEST, -np.inf]])).tolist() == [0]


def convolve(x, kernel, stride=1):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=numbers)


def mamba(x, dt, a, b, c):
    def step(state, inputs):
        x, dt, b, c = inputs
        state = jnp.exp(dt[:, None] * a) * state + (dt * x)[:, None] * b
        return state, state @ c

    return lax.scan(step, jnp.zeros(a.shape), (x, dt, b, c))[1]


IMAGE, FILTERS = normal(1, 16, 16, 48), normal(3, 3, 48, 48) / 20
RATES, STEPS = -abs(normal(5, 4)), abs(normal(T, 5))
OTHERS = {
    "convolution": (lambda x, w: jax.nn.relu(convolve(x, w)), IMAGE, FILTERS),
    # The weights stay finite here. The last test has those that are not.
    "strides": (lambda x, w: convolve(x, jnp.nan_to_num(w, posinf=0, neginf=0), 2), IMAGE, FILTERS),
    "matmul": (lambda x, w: jax.nn.gelu(x @ w + w[0]), normal(19, 200), normal(200, 170) / 14),
    "few rows": (lambda x, w: jnp.tanh(x @ w.T), normal(3, 200), normal(170, 200) / 14),
    "scan": (
        lambda x, dt, b, c: mamba(x, dt, RATES, b, c),
        *(normal(T, 5), STEPS, normal(T, 4), normal(T, 4, seed=1)),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_products_and_scans(name):
    f, *args = OTHERS[name]
    assert len(rlx.explain(rlx.fuse(f), *args).fusions) == 1
    compare(f, args, 10)


@pytest.mark.parametrize("name", ["convolution", "strides"])
def test_convolutions_where_no_code_is_generated(name):
    f, *args = OTHERS[name]
    with on_backend("xla_cpu"):
        compare(f, args, 10)


def test_a_nan_weight_with_strides_spreads_further_only_at_the_border():
    """XLA skips the padding in this one gradient, where our kernel multiplies by it."""
    filters = np.array(FILTERS)
    filters[2, 0, 5, 7] = np.nan

    def f(x):
        return convolve(x, filters, 2)

    cotangent = like(jax.eval_shape(f, IMAGE))
    run = quick_jit(lambda *a: [with_gradients(g)(*a)[1][0] for g in (rlx.fuse(f), f)])
    got, want = map(np.array, run(cotangent, IMAGE))
    assert np.isnan(got[np.isnan(want)]).all()
    assert np.isnan(want[:, 1:-1, 1:-1]).any()
    np.testing.assert_allclose(got[:, 1:-1, 1:-1], want[:, 1:-1, 1:-1], atol=1e-4)


def zeroed(fill, shown, adds=False):
    """The idiom that gives 0 to a query with no key, where its softmax would be NaN."""
    seen = CAUSAL & ~PADDED

    def softmax(scores, seen):
        scores = scores + jnp.where(seen, 0, fill) if adds else jnp.where(seen, scores, fill)
        return jnp.where(shown(seen), jax.nn.softmax(scores), 0)

    return lambda q, k, v, b: attend(q, k, v, softmax=lambda s: softmax(s, seen & (b < 2)))


ZEROED = {
    "by the mask": zeroed(-jnp.inf, lambda seen: seen),
    "by the mask, after a finite fill": zeroed(-1e9, lambda seen: seen),
    "by rows": zeroed(-jnp.inf, lambda seen: seen.any(-1, keepdims=True)),
    "after an added mask": zeroed(-jnp.inf, lambda seen: seen, adds=True),
}


@pytest.mark.parametrize("backend", ["llvm", "common"])
@pytest.mark.parametrize("name", ZEROED)
def test_weights_that_are_zeroed_after_the_softmax(name, backend):
    f, args = ZEROED[name], (*QKV, BIAS)
    assert kinds_of(rlx.fuse(f, save_memory=True), *args) == ["attention"]
    assert np.isfinite(f(*args)).all()
    with on_backend(backend):
        compare(f, args, rounds=0)
