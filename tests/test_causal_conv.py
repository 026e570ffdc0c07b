"""`causal_conv_1d` against Flax, in decoding and on packed sequences, and where `fuse` finds it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from support import assert_close, assert_same_function, kinds_of, normal, on_backend, run_once

import rlx_jax as rlx

X, KERNEL, BIAS = normal(2, 9, 6), normal(4, 6), normal(6)


def flax_conv(x, kernel, bias, padding="CAUSAL", **options):
    layer = nn.Conv(
        x.shape[-1], kernel.shape[:1], padding=padding, feature_group_count=x.shape[-1], **options
    )
    return layer.apply({"params": {"kernel": kernel[:, None], "bias": bias}}, x)


def test_it_is_flaxs_convolution():
    def ours(*operands):
        return rlx.causal_conv_1d(*operands, activation="silu")[0]

    assert_same_function(ours, lambda *a: nn.silu(flax_conv(*a)), X, KERNEL, BIAS)


@pytest.mark.parametrize("taps", [1, 4])
def test_pieces_of_any_length_through_the_state(taps):
    def in_pieces(x, *weights):
        state, outputs = None, []
        for piece in jnp.split(x, [1, 1, 3, 8], 1):
            y, state = rlx.causal_conv_1d(piece, *weights, initial_state=state)
            outputs.append(y)
        return jnp.concatenate(outputs, 1)

    assert_same_function(in_pieces, flax_conv, X, KERNEL[:taps], BIAS)


@pytest.mark.parametrize("backend", ["common", "llvm"])
def test_a_nan_stays_in_its_segment(backend):
    x, ids = np.array(X), np.tile(np.arange(9) // 7, (2, 1))
    x[:, 6] = np.nan
    with on_backend(backend):
        y, state = run_once(lambda x: rlx.causal_conv_1d(x, KERNEL, BIAS, segment_ids=ids), x)
    assert_close(
        [y[:, :6], y[:, 7:]], [flax_conv(part, KERNEL, BIAS) for part in (X[:, :6], X[:, 7:])]
    )
    np.testing.assert_array_equal(state, np.pad(X[:, 7:], [(0, 0), (1, 0), (0, 0)]))


def channels_first(x, kernel, bias):
    y = lax.conv_general_dilated(x.mT, kernel.T[:, None], (1,), [(3, 3)], feature_group_count=6)
    return y[..., :9] + bias[:, None]


def shifted(x, kernel, bias):
    padded = jnp.pad(x, [(0, 0), (3, 0), (0, 0)])
    return sum(padded[:, j : j + x.shape[1]] * kernel[j] for j in (2, 0, 1, 3)) + bias


@pytest.mark.parametrize(
    ("f", "x", "kind"),
    [
        (lambda *a: nn.silu(flax_conv(*a)), X, "causal_conv_1d"),
        (lambda *a: flax_conv(*a, padding=[(3, 0)]), X, "causal_conv_1d"),
        (lambda *a: nn.silu(flax_conv(*a, padding=3)[:, :9]), X, "causal_conv_1d"),
        (channels_first, X, "causal_conv_1d"),
        (shifted, normal(2, 2800, 6), "causal_conv_1d"),
        (lambda *a: flax_conv(*a, padding=3)[:, 1:10], X, "fused_conv_bias_act"),
        (lambda *a: flax_conv(*a, padding="SAME"), X, "fused_conv_bias_act"),
        (lambda *a: flax_conv(*a, kernel_dilation=2), X, "fused_conv_bias_act"),
    ],
)
def test_raised(f, x, kind):
    assert kinds_of(rlx.fuse(f), x, KERNEL, BIAS) == [kind]
    assert_same_function(rlx.fuse(f), f, x, KERNEL, BIAS)
    spoilt = np.array(x)
    spoilt[0, 4, 1] = np.nan
    got, want = (np.isnan(jax.jit(g)(spoilt, KERNEL, BIAS)) for g in (rlx.fuse(f), f))
    np.testing.assert_array_equal(got, want)
