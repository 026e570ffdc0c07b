"""The losses' options, against optax."""

import jax
import numpy as np
import optax
import pytest
from support import assert_close, like, normal, with_gradients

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
