"""What `fuse` raises and what it leaves, with values and gradients against the original."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import CAUSAL, LABELS, LEFT_ALONE, MASK, RAISED, K, Q, V, X, attend, integer_loss
from support import assert_same_function, kinds_of, primitives_of, run_once

import rlx_jax as rlx
from rlx_jax.ir.walk import walk

fuse = functools.partial(rlx.fuse, save_memory=True)  # These logits are too small to go unasked.


@pytest.mark.parametrize("name", RAISED)
def test_raised(name):
    kinds, f, args = RAISED[name]
    report = rlx.explain(fuse(f), *args)
    assert [entry.kind for entry in report] == kinds.split()
    assert [fusion.kind for fusion in report.fusions] == kinds.split()
    assert not report.near_misses
    # As the manual says, an infinite scale after a bias gives NaN for some of the infinities.
    assert_same_function(fuse(f), f, *args, spoil=20 * (name != "weights and modulation"))


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    words, f, args = LEFT_ALONE[name]
    report = rlx.explain(fuse(f), *args)
    assert not report
    assert [words in miss.reason for miss in report.near_misses] == [True] * bool(words)
    assert all("programs.py" in miss.source for miss in report.near_misses)
    assert_same_function(fuse(f), f, *args)


@pytest.mark.parametrize(
    "name", ["rms, rsqrt", "layer", "Linen, bfloat16", "Linen GroupNorm", "group, gelu", "epilogue"]
)
def test_nothing_is_left_beside_the_kernel(name):
    _, f, args = RAISED[name]
    assert len(primitives_of(fuse(f), *args) - {"reshape"}) == 1


@pytest.mark.parametrize(
    ("mask", "window"),
    [
        (CAUSAL, (None, 0)),
        (np.tril(np.ones((6, 6), bool), 2), (None, 2)),
        (CAUSAL & ~np.tril(CAUSAL, -3), (2, 0)),
        (CAUSAL.T, (0, 5)),
        (np.tril(CAUSAL, -1), None),  # The first query sees nothing.
        (CAUSAL & ~np.eye(6, k=-2, dtype=bool), None),
    ],
)
def test_a_constant_band_needs_no_mask(mask, window):
    def f(q, k, v):
        return attend(q, k, v, lambda scores: jnp.where(mask, scores, -1e9))

    (call,) = (
        v.eqn.params["call"]
        for v in walk(jax.make_jaxpr(fuse(f))(Q, K, V))
        if "call" in v.eqn.params
    )
    options = call.attrs["options"]
    assert (options.before, options.after) == (window or (None, None))
    assert sum(call.given_operands) == (3 if window else 4)
    assert_same_function(fuse(f), f, Q, K, V)


def test_a_row_filled_with_minus_infinity_stays_nan():
    def f(q, k, v, mask):
        return attend(q, k, v, lambda scores: jnp.where(mask & CAUSAL, scores, -jnp.inf))

    assert kinds_of(fuse(f), Q, K, V, MASK) == ["attention"]
    got, want = (run_once(g, Q, K, V, MASK) for g in (fuse(f), f))
    assert np.isnan(want).any()
    np.testing.assert_allclose(got, want, atol=1e-5)
    got, want = (
        run_once(jax.grad(lambda q, g=g: jnp.nansum(g(q, K, V, MASK))), Q) for g in (fuse(f), f)
    )
    np.testing.assert_allclose(got, want, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("label", [-100, -16, -1, 16])
def test_labels_out_of_range_behave_as_in_optax(label):
    labels = np.where(LABELS == 3, label, LABELS)
    got, want = (run_once(g, X, labels) for g in (fuse(integer_loss), integer_loss))
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert_same_function(
        *(
            lambda x, g=g: jnp.where(labels == label, 0, g(x, labels))
            for g in (fuse(integer_loss), integer_loss)
        ),
        X,
    )


def test_logits_that_are_read_again_are_kept():
    def f(x, w):
        logits = x @ w
        return integer_loss(logits, LABELS), logits.argmax(-1)

    report = rlx.explain(fuse(f), X, X[0].T.repeat(2, 1))
    assert [entry.kind for entry in report] == ["softmax_cross_entropy_with_logits"]
    assert [(m.kind, "used elsewhere" in m.reason) for m in report.near_misses] == [
        ("linear_cross_entropy", True)
    ]


def test_the_products_keep_their_precision():
    def f(q, k, v):
        with jax.default_matmul_precision("highest"):
            return attend(q, k, v)

    eqns = jax.make_jaxpr(fuse(f))(Q, K, V).eqns
    assert [e.params["call"].precision for e in eqns if "call" in e.params] == ["highest"]


@pytest.mark.parametrize("name", ["layer", "pre-norm block", "einsum", "projection", "epilogue"])
def test_float64_stays_float64(name):
    kinds, f, args = RAISED[name]
    with jax.enable_x64(True):
        args = [arg.astype(np.float64) for arg in args]
        assert kinds_of(fuse(f), *args) == kinds.split()
        assert_same_function(fuse(f), f, *args, tolerance=1e-11)


@pytest.mark.parametrize(("tokens", "is_traded"), [(1023, False), (1024, True)])
def test_logits_are_traded_for_time_only_to_save_256_mib(tokens, is_traded):
    def f(hidden, head):
        return integer_loss(hidden @ head, jnp.zeros(tokens, int))

    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((tokens, 8), (8, 2**15))]
    report = rlx.explain(rlx.fuse(f), *args)
    assert ("linear_cross_entropy" in [entry.kind for entry in report]) == is_traded
    assert ["save_memory=True" in miss.reason for miss in report.near_misses] == [True][is_traded:]
    assert kinds_of(fuse(f), *args) == ["linear_cross_entropy"]
