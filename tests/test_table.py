"""The capability table drives fusion: without a flag, exactly the fusions that rest on it stop."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax import lax
from programs import (
    HEAD,
    IMAGE,
    LABELS,
    B,
    K,
    Q,
    V,
    W,
    X,
    attend,
    doubled,
    integer_loss,
    layer,
    rms,
)
from support import assert_same_function, normal

import rlx_jax as rlx
from rlx_jax import OpCaps, OpKind
from rlx_jax.core.kernel import KERNELS
from rlx_jax.passes import nesting

BLAS, REDUCTION, ELEMENTWISE = OpCaps.BLAS, OpCaps.REDUCTION, OpCaps.ELEMENTWISE
LARGE = normal(256, 128)


def mamba(x, a, b):
    def step(h, inputs):
        x, b = inputs
        h = jnp.exp(x[:, None] * a) * h + x[:, None] * b * x[:, None]
        return h, (h * b).sum(-1)

    return lax.scan(step, jnp.zeros(a.shape), (x, b))[1]


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


# Name: (the flags on which it rests, words of its reason in `explain`, the function, its
# arguments).
FUSIONS = {
    "norm": (REDUCTION, "plain layer norm", layer, (X,)),
    "loss": (REDUCTION, "plain cross-entropy", lambda x: integer_loss(x, LABELS), (X,)),
    "attention": (BLAS | REDUCTION, "softmax", attend, (Q, K, V)),
    "linear loss": (
        BLAS | REDUCTION,
        "makes its logits",
        lambda x, w: integer_loss(x @ w, LABELS),
        (X, HEAD),
    ),
    "linear loss of our own": (
        BLAS,
        "makes its logits",
        lambda x, w: rlx.softmax_cross_entropy_with_integer_labels(x @ w, LABELS),
        (X, HEAD),
    ),
    "large matmul": (BLAS, "raised from a matmul", lambda x, w: x @ w, (LARGE.T, LARGE)),
    "convolution": (BLAS, "a convolution", conv, (IMAGE, normal(3, 3, 8, 4))),
    "bias": (BLAS | ELEMENTWISE, "its bias", lambda x, w, b: x @ w + b, (X, HEAD, B[:10])),
    "activation": (BLAS | ELEMENTWISE, "with gelu", lambda x, w: nn.gelu(x @ w), (X, HEAD)),
    "matmul epilogue": (BLAS | ELEMENTWISE, "epilogue", lambda x, w: nn.elu(x @ w), (X, HEAD)),
    "matmul residual": (BLAS | ELEMENTWISE, "a sum", lambda x, w: x @ w + x, (X, LARGE[:16, :16])),
    "convolution epilogue": (
        BLAS | ELEMENTWISE,
        "epilogue",
        lambda *a: nn.elu(conv(*a)),
        (IMAGE, normal(3, 3, 8, 4)),
    ),
    "swiglu": (ELEMENTWISE, "silu(a) * b", lambda a, b: nn.silu(a) * b, (X, -X)),
    "gate": (ELEMENTWISE, "a gate", lambda a, b: nn.gelu(a) * b, (X, -X)),
    "residual": (ELEMENTWISE, "the sum before", lambda a, b: rlx.rms_norm(a + b), (X, -X)),
    "plain residual": (ELEMENTWISE | REDUCTION, "the sum before", lambda a, b: rms(a + b), (X, -X)),
    "weights": (ELEMENTWISE, "its weights", lambda x, w: rlx.rms_norm(x) * w, (X, W)),
    "norm epilogue": (ELEMENTWISE, "epilogue", lambda x: jnp.tanh(rlx.rms_norm(x)), (X,)),
    "norm prologue": (ELEMENTWISE, "prologue", lambda x: rlx.rms_norm(jnp.tanh(x)), (X,)),
    "group norm": (
        ELEMENTWISE,
        "with silu",
        lambda x: nn.silu(rlx.group_norm(x, num_groups=2)),
        (IMAGE,),
    ),
    "scan": (OpCaps.NESTED_BODY, "a scan", mamba, (X[0], normal(16, 3), normal(6, 3))),
    "resize": (OpCaps.NONE, "each pixel", doubled, (IMAGE,)),
    "two resizes": (OpCaps.TRANSFORM, "fused from", lambda x: doubled(doubled(x)), (IMAGE,)),
}


@pytest.fixture
def edit_table(monkeypatch):
    def edit(change, kinds=OpKind):
        for kind in kinds:
            monkeypatch.setattr(kind, "_caps", change(kind.caps))
        # What the passes made of JAX's own jitted functions is remembered.
        monkeypatch.setattr(nesting, "_results", type(nesting._results)())

    return edit


def is_fused(name):
    _, words, f, args = FUSIONS[name]
    report = rlx.explain(rlx.fuse(f, save_memory=True), *args)
    return any(words in fusion.reason for fusion in report.fusions)


@pytest.mark.parametrize("flag", [OpCaps.NONE, *OpCaps], ids=lambda flag: flag.name)
def test_without_a_flag_exactly_what_rests_on_it_stops(flag, edit_table):
    edit_table(lambda caps: caps & ~flag)
    stopped = {name for name in FUSIONS if not is_fused(name)}
    assert stopped == {name for name, (flags, *_) in FUSIONS.items() if flags & flag}


@pytest.mark.parametrize("flag", [BLAS, REDUCTION, ELEMENTWISE], ids=lambda flag: flag.name)
def test_what_still_fuses_is_the_same_function(flag, edit_table):
    def f(x, w, head):
        return integer_loss(nn.gelu(rms(x + jnp.sin(x)) * w) @ head, LABELS)

    edit_table(lambda caps: caps & ~flag)
    assert_same_function(rlx.fuse(f), f, X, W, HEAD)


@pytest.mark.parametrize(
    ("kind", "name", "step"),
    [
        (OpKind.ACTIVATION, "norm", "square"),
        (OpKind.ACTIVATION, "attention", "exp"),
        (OpKind.ACTIVATION, "swiglu", "logistic"),
        (OpKind.ACTIVATION, "norm epilogue", "tanh"),
        (OpKind.ACTIVATION, "norm prologue", "tanh"),
        (OpKind.BINARY, "bias", "add"),
    ],
)
def test_a_new_boundary_is_left_outside_and_given_as_the_reason(kind, name, step, edit_table):
    edit_table(lambda caps: caps | OpCaps.FUSION_BOUNDARY, [kind])
    _, _, f, args = FUSIONS[name]
    assert not is_fused(name)
    reasons = [miss.reason for miss in rlx.explain(rlx.fuse(f), *args).near_misses]
    assert f"the table marks {step} as FUSION_BOUNDARY, so it is left outside" in reasons


@pytest.mark.parametrize("name", ["residual", "weights", "norm epilogue", "norm prologue"])
def test_a_kernel_takes_in_only_what_it_absorbs(name, monkeypatch):
    monkeypatch.setitem(vars(KERNELS["rms_norm"]), "absorbs", OpCaps.NONE)
    assert not is_fused(name)


def test_no_pattern_asks_the_table_itself():
    passes = Path(rlx.__file__).parent / "passes"
    files = [*(passes / "patterns").rglob("*.py"), *(passes / "fusions").rglob("*.py")]
    asking = {file.name for file in files if re.search(r"caps_of|\.caps\b", file.read_text())}
    assert len(files) > 20
    assert asking == {"chain_steps.py"}  # It asks whether a step keeps shapes, not what may fuse.


def test_the_activations_that_jax_writes_with_a_custom_derivative_are_recognised():
    for f, step in ((jax.nn.relu, "relu"), (jax.nn.relu6, "relu6"), (jax.nn.softplus, "logaddexp")):
        (fusion,) = rlx.explain(rlx.fuse(lambda x, f=f: f(rlx.rms_norm(x))), X).fusions
        assert fusion.reason == f"fused with an epilogue of {step}"
