"""Every kernel against float64 at each vector width, with its buffers between guard pages.

No size is a multiple of a vector or a tile. `RLX_STRESS=N` draws N random calls of each kernel too.
"""

import os
import zlib

import jax
import numpy as np
import pytest
from guarded import WIDTHS, guard_pages, needs_llvm, on_lanes
from support import (
    TOLERANCES,
    assert_close,
    assert_close_overall,
    assert_same_even_if_not_finite,
    in_float64,
    like,
    normal,
    on_backend,
    param,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS, packed
from rlx_jax.bench.specs.activations import spline_case
from rlx_jax.bench.specs.attention import attention_case
from rlx_jax.bench.specs.causal_conv import conv_case
from rlx_jax.bench.specs.losses import integer_labels_case, linear_loss_case
from rlx_jax.bench.specs.norm_variants import residual_case
from rlx_jax.bench.specs.norms import norm_case
from rlx_jax.bench.specs.state_spaces import delta_case, mamba_case

pytestmark = needs_llvm
DTYPES = ("float32", "bfloat16", "float16")
ROUNDS = int(os.environ.get("RLX_STRESS", "0"))
ATTENTION, BIAS_ACT = "dot_product_attention", "fused_matmul_bias_act"


def product(name, rows, depth, columns, activation=None):
    weights = [(depth, columns), (columns,)]
    return BIAS_ACT, name, layer_case([(rows, depth)], weights, {"activation": activation})


HOLES = normal(2, 1, 1, 701) > np.where(np.arange(701) // 256 == 1, 9, -1)
RAGGED = [
    ("rms_norm", "37 wide", norm_case((35, 37), bias=False)),
    ("residual_layer_norm", "75 wide", residual_case((1801, 75))),
    ("ada_layer_norm", "19 wide", Case(((3, 5, 19), (3, 1, 19), (3, 1, 19)))),
    ("group_norm", "75 channels", norm_case((2, 37, 31, 75), num_groups=5, activation="gelu")),
    ("rope", "19 pairs", Case(((2, 7, 3, 43),), {"rotary_dim": 38})),
    ("rope", "19 interleaved", Case(((2, 7, 3, 38),), {"interleaved": True})),
    ("softmax_cross_entropy", "83 classes", Case(((7, 83), (7, 83)))),
    ("softmax_cross_entropy_with_integer_labels", "83 classes", integer_labels_case((7, 83))),
    (
        "linear_cross_entropy",
        "three rounds",
        linear_loss_case((4099, 19), 1101, logit_softcap=3.0, label_smoothing=0.1),
    ),
    ("selective_scan", "67 wide", mamba_case((2, 37, 67), (2, 37, 19), (2, 67, 19))),
    ("mamba2", "67 wide", mamba_case((1, 77, 2, 67), (1, 77, 1, 99), (1, 2, 67, 99))),
    ("gated_delta_net", "67 wide", delta_case((1, 37, 2, 83), 67, per_channel=True)),
    ("causal_conv_1d", "531 wide", conv_case((2, 131, 531), 3, activation="gelu")),
    ("spline_activation", "37 wide", spline_case((35, 37), 7)),
    ("dequant_matmul", "3 rows", packed.matmul_case((3, 96), 75, "q5_1")),
    ("dequant_matmul", "two slabs", packed.matmul_case((7, 1120), 75, "iq4_nl")),
    ("dequant_grouped_matmul", "75 wide", packed.grouped_case((19, 96), 4, 75, "q8_0")),
    ("grouped_matmul", "ragged", SPECS["grouped_matmul"].cases["ragged"]),
    product("3 rows", 3, 1031, 203, "gelu_exact"),
    product("two slabs", 101, 1031, 75, "silu"),
    product("transposed once", 275, 301, 261),
    (
        ATTENTION,
        "a window in a batch of lengths",
        attention_case(
            (2, 101, 4, 21),
            (2, 299, 2, 21),
            35,
            (4, 101, 299),
            local_window_size=(90, 3),
            query_offset=np.array([190, -7]),
            key_value_seq_lengths=np.array([299, 70]),
            query_seq_lengths=np.array([101, 53]),
        ),
    ),
    (ATTENTION, "a cache with holes", attention_case((2, 1, 6, 64), (2, 701, 2, 64), mask=HOLES)),
]
MORE = [
    product("one row, wide", 1, 37, 9001),
    product("16 rows", 16, 301, 1043, "relu"),
    product("one column", 5, 77, 1),
    product("one column of many", 50, 77, 1),
    product("depth 1", 19, 1, 77, "tanh"),
    product("tall", 2203, 35, 21),
    (ATTENTION, "one key", attention_case((1, 30, 1, 3), (1, 1, 1, 3), 1)),
    (ATTENTION, "one query", attention_case((1, 1, 1, 1), (1, 9, 1, 1))),
    (ATTENTION, "size 600", attention_case((1, 5, 2, 600), (1, 300, 1, 600), 530, (300,))),
    (
        ATTENTION,
        "16 queries at the end of a cache",
        attention_case(
            (2, 16, 8, 40),
            (2, 1100, 1, 40),
            is_causal=True,
            query_offset=np.array([1084, 200]),
            logit_softcap=5.0,
        ),
    ),
    *((ATTENTION, n, SPECS[ATTENTION].cases[n]) for n in ("ragged", "packed, with a window")),
    *(("selective_scan", n, SPECS["selective_scan"].cases[n]) for n in ("ragged", "wide")),
]


def check(kind, case, lanes, dtype):
    ours, reference = SPECS[kind].functions(case)
    operands = case.operands(dtype)
    args = like(jax.eval_shape(ours, *operands)), *operands
    with on_backend("llvm"), on_lanes(lanes), guard_pages():
        got = jax.jit(with_gradients(ours))(*args)
    return got, in_float64(with_gradients(reference), *args)


# The lanes and the dtype with which each case of `RAGGED` is in the default tier.
USUAL = {
    "rms_norm-37 wide": (4, "float32"),
    "residual_layer_norm-75 wide": (8, "float16"),
    "ada_layer_norm-19 wide": (16, "bfloat16"),
    "group_norm-75 channels": (4, "bfloat16"),
    "softmax_cross_entropy-83 classes": (8, "float32"),
    "softmax_cross_entropy_with_integer_labels-83 classes": (16, "float16"),
    "linear_cross_entropy-three rounds": (4, "float16"),
    "selective_scan-67 wide": (8, "bfloat16"),
    "fused_matmul_bias_act-3 rows": (16, "float32"),
    "fused_matmul_bias_act-two slabs": (4, "float32"),
    "fused_matmul_bias_act-transposed once": (8, "float16"),
    "dot_product_attention-a window in a batch of lengths": (16, "bfloat16"),
    "dot_product_attention-a cache with holes": (4, "bfloat16"),
}


def combinations():
    """Yields each case at every width, with another dtype at each."""
    ragged = {f"{kind}-{label}" for kind, label, _ in RAGGED}
    assert ragged >= set(USUAL), "USUAL names a case that RAGGED lacks"
    for kind, label, case in RAGGED + MORE:
        name = f"{kind}-{label}"
        usual_lanes, usual_dtype = USUAL.get(
            name, (8, "float32") if name in ragged else (None, None)
        )
        if usual_lanes:
            shift = DTYPES.index(usual_dtype) - WIDTHS.index(usual_lanes)
        else:
            shift = zlib.crc32(name.encode())
        for turn, lanes in enumerate(WIDTHS):
            dtype = DTYPES[(shift + turn) % len(DTYPES)]
            yield param(
                kind, case, lanes, dtype, extended=lanes != usual_lanes, id=f"{name}-{lanes}"
            )


@pytest.mark.parametrize(("kind", "case", "lanes", "dtype"), list(combinations()))
def test_ragged_sizes(kind, case, lanes, dtype):
    got, want = check(kind, case, lanes, dtype)
    if kind == ATTENTION and dtype != "float32":
        # On every backend the backward reads a rounded output, whose error a score's gradient
        # takes on whatever its own size.
        assert_close_overall(got, want, TOLERANCES[dtype])
    else:
        assert_close(got, want, case.tolerances.get(dtype))


@pytest.mark.parametrize("lanes", [param(n, extended=n != 8) for n in WIDTHS])
def test_the_dense_formula_of_raised_attention(lanes):
    def f(query, key, value):
        return jax.nn.dot_product_attention(query, key, value, mask=HOLES[..., :83])

    args = [normal(2, 7, 4, 21), normal(2, 7, 4, 21, seed=1), *normal(2, 2, 83, 2, 21)]
    args[3][:, -1, :, -1] = args[2][0, 5, 0, 3] = np.nan
    with on_backend("llvm"), on_lanes(lanes), guard_pages():
        got = jax.jit(with_gradients(rlx.fuse(f)))(*args)
    assert_same_even_if_not_finite(got, in_float64(with_gradients(f), *args), 1e-5)


def test_a_bias_that_is_the_same_for_every_key_has_no_gradient():
    case = attention_case((1, 5, 2, 4), (1, 9, 2, 4), bias=(2, 5, 1))
    (y, gradients), (want, want_gradients) = check(ATTENTION, case, 8, "float32")
    assert_close((y, gradients[:3]), (want, want_gradients[:3]))
    np.testing.assert_array_equal(gradients[3], np.zeros((2, 5, 1), "f4"), strict=True)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        param(kind, seed, extended=not ROUNDS)
        for kind, spec in DIFFERENTIABLE.items()
        for seed in range(max(ROUNDS, 1))
        if "llvm" in spec.kernel.backends()
    ],
)
def test_random_sizes(kind, seed):
    draw = Draw(seed, zlib.crc32(kind.encode()))
    case, lanes, dtype = SPECS[kind].random_case(draw), draw.one_of(WIDTHS), draw.one_of(DTYPES)
    flat = [
        np.concatenate([np.ravel(leaf).astype("f8") for leaf in jax.tree.leaves(results)])
        for results in check(kind, case, lanes, dtype)
    ]
    assert_close_overall(*flat, {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}[dtype])
