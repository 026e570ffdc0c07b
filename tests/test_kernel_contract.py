"""A `Kernel` that breaks its own declaration gets an error that says how."""

import jax
import pytest
from support import normal

import rlx_jax as rlx
from rlx_jax.core.kernel import Kernel
from rlx_jax.lowering.contract import LazyLowering, Lowering


def kernel(signature, forward, **fields):
    return Kernel(rlx.OpKind.SOFTMAX, signature, forward=forward, is_public=False, **fields)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: (x, x.sum(-1)), r"softmax has residuals.*lone residual in a tuple"),
        (lambda x: x, r"must return \(outputs, \(residual"),
        (lambda x: (x, (x.sum(-1, keepdims=True),)), r"results of softmax.*\(2, 1\)"),
        (lambda x: (x, ()), "must have the axes that its signature names"),
    ],
)
def test_results_that_do_not_match_the_signature(forward, message):
    f = kernel("... n -> ... n | ...", forward)
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(jax.grad(lambda x: f(x).sum()), normal(2, 3))


def test_an_attribute_that_no_tuning_key_can_hold():
    f = kernel(
        "... n -> ... n",
        lambda x, how: x,
        natives=[LazyLowering("xla_cpu", lambda: Lowering(lambda launch, x, how: x))],
    )
    with pytest.raises(TypeError, match=r"how of softmax is.*public_options"):
        rlx.tune(lambda x: f(x, how=frozenset()), normal(2, 3))
