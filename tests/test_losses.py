"""The losses' options, against optax."""

import functools

import jax
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_function,
    like,
    normal,
    on_backend,
    run_once,
    with_gradients,
)

import rlx_jax as rlx

LOGITS = normal(3, 4, 5)
CLASSES = normal(3, 4, 5, seed=1) > -0.3
CLASSES[0, 0] = False
EXAMPLES = normal(3, 4, seed=2) > 0


def check(name, labels, **options):
    ours, stock = (lambda x, m=m: getattr(m, name)(x, labels, **options) for m in (rlx, optax))
    cotangent = like(jax.eval_shape(stock, LOGITS))
    got, want = (jax.jit(with_gradients(f))(cotangent, LOGITS) for f in (ours, stock))
    assert_close(got, jax.tree.map(np.nan_to_num, want))  # optax has NaN where all is masked.


@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 1}, {"axis": (2, 0)}, {"axis": None}, {"where": CLASSES}, {"where": EXAMPLES}],
)
def test_soft_labels(options):
    check("softmax_cross_entropy", abs(normal(4, 5)), **options)


@pytest.mark.parametrize(
    ("shape", "classes", "options"),
    [
        ((3, 5), 4, {"axis": 1}),
        ((4,), 15, {"axis": (2, 0)}),
        ((3, 4), 5, {"where": CLASSES}),
        ((3, 4), 5, {"where": EXAMPLES}),
    ],
)
def test_integer_labels(shape, classes, options):
    labels = np.random.default_rng(0).integers(classes, size=shape)
    check("softmax_cross_entropy_with_integer_labels", labels, **options)


def test_labels_never_wrap_around():
    f, logits = rlx.softmax_cross_entropy_with_integer_labels, normal(1, 200)
    assert f(logits, np.uint8([156])) == f(logits, [156]) > 0
    assert np.isnan(f(logits, np.uint32([2**32 - 2])))
    with jax.enable_x64(True):
        assert np.isnan(f(logits, np.int64([2**32])))


def test_smoothing_and_a_z_loss_are_optaxs():
    logits, labels, where = normal(5, 7), np.array([0, 6, -100, 2, 3]), normal(5, 7, seed=1) > -0.8
    where[np.arange(5), labels % 7] = True

    def ours(logits):
        options = {"label_smoothing": 0.2, "z_loss": 0.1}
        loss = functools.partial(rlx.softmax_cross_entropy_with_integer_labels, **options)
        return loss(logits, labels), loss(logits, labels, where=where)

    def stock(logits):
        def loss(where):
            targets = 0.8 * jax.nn.one_hot(labels, 7) + 0.2 * where / where.sum(-1, keepdims=True)
            plain = optax.softmax_cross_entropy(logits, targets, where=where)
            return (plain + 0.1 * jax.nn.logsumexp(logits, -1, where=where) ** 2) * (labels >= 0)

        return loss(np.ones_like(where)), loss(where)

    assert_same_function(ours, stock, logits)


@pytest.mark.parametrize("backend", ["common", "llvm"])
def test_a_token_that_is_not_used_adds_no_z_loss(backend):
    hidden, labels = np.float32([[0, 0], [np.nan, 0], [np.inf, 0]]), np.array([3, -100, 1])

    def first(hidden, kernel):
        return rlx.linear_cross_entropy(hidden, kernel, labels, z_loss=0.1, label_smoothing=0.5)[
            :2
        ].sum()

    with on_backend(backend):
        loss, gradients = run_once(jax.value_and_grad(first, (0, 1)), hidden, normal(2, 8))
    assert loss == pytest.approx(2.5119, abs=1e-4)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def from_logits(kernel, hidden, bias, labels, **options):
    logits = hidden @ kernel + bias
    return rlx.softmax_cross_entropy_with_integer_labels(logits, labels, **options)


def from_hidden(kernel, hidden, bias, labels, **options):
    return rlx.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)


@pytest.mark.parametrize("loss", [from_logits, from_hidden])
def test_an_ignored_label_adds_nothing_to_a_second_derivative(loss):
    hidden, kernel, labels = normal(2, 4), normal(4, 16), np.array([1, -100])

    def curvature(f):
        gradient = jax.grad(lambda kernel: f(kernel).sum())
        return run_once(lambda kernel: jax.jvp(gradient, (kernel,), (kernel**2,))[1], kernel)

    got = curvature(lambda kernel: loss(kernel, hidden, normal(16), labels))
    want = curvature(
        lambda kernel: optax.softmax_cross_entropy_with_integer_labels(
            hidden[:1] @ kernel + normal(16), labels[:1]
        )
    )
    assert_close(got, want)


@pytest.mark.parametrize("policy", ["force_native", "force_common"])
@pytest.mark.parametrize("loss", [from_logits, from_hidden])
def test_smoothing_over_classes_masked_with_the_lowest_float(loss, policy):
    bias = np.where(np.arange(16) < 12, 0, np.finfo("f4").min).astype("f4")
    with rlx.dispatch(policy):
        smoothed = functools.partial(loss, label_smoothing=0.1)
        got = run_once(smoothed, normal(4, 16), normal(2, 4), bias, np.array([1, 2]))
    np.testing.assert_allclose(got, -0.1 * bias.mean(dtype="f8"), rtol=1e-5)


def test_smoothing_over_lowest_floats_that_a_mask_lets_in():
    logits = np.float32([0, 1, np.finfo("f4").min, np.finfo("f4").min, np.nan])
    loss = functools.partial(rlx.softmax_cross_entropy_with_integer_labels, label_smoothing=0.1)
    got = run_once(lambda logits: loss(logits, np.array(1), where=np.arange(5) < 4), logits)
    np.testing.assert_allclose(got, -0.1 * logits[:4].mean(dtype="f8"), rtol=1e-5)
