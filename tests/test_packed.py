"""Packed weights: decoding against the `gguf` package, packing, and the matmuls."""

import pickle
from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import (
    COMMON_ON_GPU,
    assert_close,
    like,
    normal,
    on_backend,
    param,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs.packed import Blocks
from rlx_jax.lowering.common.quant.foreign import GGUF_BLOCKS
from rlx_jax.lowering.common.quant.schemes import SCHEMES
from rlx_jax.quant import Packed, pack, unpack

TYPES = gguf.GGMLQuantizationType


def from_hex(text, scheme):
    return unpack(Packed.from_gguf(np.frombuffer(bytes.fromhex(text), "u1")[None], scheme))[:, 0]


@pytest.mark.parametrize("scheme", GGUF_BLOCKS)
def test_any_bytes_decode_bit_for_bit(scheme):
    size = 2 * GGUF_BLOCKS[scheme][0]
    blocks = np.random.default_rng(0).integers(256, size=(2, 70, size), dtype="u1")
    blocks[0, :2, 0] = 0, 1  # These are MXFP4's subnormal scales.
    with np.errstate(all="ignore"):
        want = gguf.dequantize(blocks, TYPES[scheme.upper()]).mT
    got = np.asarray(unpack(Packed.from_gguf(blocks, scheme)))
    np.testing.assert_array_equal(got, want, strict=True)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


def test_blocks_by_hand():
    np.testing.assert_array_equal(
        from_hex("0038 F0" + "88" * 15, "q4_0"), [-4] + [0] * 15 + [3.5] + [0] * 15
    )
    q4_k = from_hex("003C 003C 4182C304 450687C8 192A3B4C" + "21" * 128, "q4_k")
    np.testing.assert_array_equal(q4_k, np.repeat([-4, -2, -4, 0, 8, 82, 24, -28], 32))
    subnormal = from_hex("0100 7F80" + "00" * 30, "q8_0")
    np.testing.assert_array_equal(subnormal[:2], np.array([127, -128]) * 2.0**-24)


def test_mlx_by_hand():
    words, ones = np.full((33, 8), 0x76543210, "u4"), np.ones((33, 1), "f4")
    packed = Packed.from_mlx(words, ones / 2, -ones)
    np.testing.assert_array_equal(rlx.dequant_matmul(np.arange(64.0) % 8, packed), [336] * 33)


@pytest.mark.parametrize("block", [param(b, extended=b != 16) for b in (16, 10, 80)])
def test_block_int8(block):
    random = np.random.default_rng(0)
    codes, zero = (random.integers(-128, 128, (n, 70), dtype="i1") for n in (80, 80 // block))
    scale, x = normal(80 // block, 70), normal(3, 80)
    want = (codes.astype("f4") - zero.repeat(block, 0)) * scale.repeat(block, 0)
    packed = Packed.from_int8(codes, scale, zero)
    np.testing.assert_array_equal(unpack(packed), want)
    assert_close(rlx.dequant_matmul(x, packed), widen(x) @ want)


def error(got, want):
    return np.linalg.norm(widen(got) - want) / np.linalg.norm(want)


HEAVY_TAILED = np.float32(np.random.default_rng(0).standard_t(5, (512, 70)) / 50)


@pytest.mark.parametrize(
    "scheme",
    [param(s, extended=s != "q4_0") for s in ("q4_0", "q8_0", "q4_1", "q5_0", "q5_1", "mxfp4")],
)
def test_packing_errs_no_more_than_the_gguf_package(scheme):
    kind = TYPES[scheme.upper()]
    theirs = gguf.dequantize(gguf.quantize(HEAVY_TAILED.T.copy(), kind), kind).T
    assert error(unpack(pack(HEAVY_TAILED, scheme)), HEAVY_TAILED) <= error(theirs, HEAVY_TAILED)


# The `gguf` package cannot write these. The bounds are the errors of ggml 0.12's own quantiser.
GGML_ERRORS = {
    "q2_k": 0.329,
    "q3_k": 0.176,
    "q4_k": 0.0824,
    "q5_k": 0.0415,
    "q6_k": 0.0213,
    "iq4_nl": 0.088,
    "iq4_xs": 0.0888,
}


@pytest.mark.parametrize("scheme", [param(s, extended=s != "q4_k") for s in GGML_ERRORS])
def test_packing_errs_no_more_than_llama_cpp(scheme):
    assert error(unpack(pack(HEAVY_TAILED, scheme)), HEAVY_TAILED) <= GGML_ERRORS[scheme]


@pytest.mark.extended
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_keeps_zeros_and_is_near(scheme):
    weights = np.concatenate([HEAVY_TAILED[:256, :35], np.zeros((256, 35), "f4")], 1)
    got = unpack(pack(weights, scheme))
    assert not got[:, 35:].any()
    bound = 2.2 * 2.0 ** -SCHEMES[scheme].bits
    if scheme == "int8":  # Its long blocks hold more outliers, so the bound is plain rounding.
        blocks = weights[:, :35].reshape(-1, 128, 35)
        step = abs(blocks).max(1, keepdims=True) / 127
        bound = error(np.round(blocks / step) * step, blocks)
    assert error(got, weights) <= bound


@pytest.mark.extended
def test_nvfp4_holds_only_its_own_numbers():
    """Each weight is an e2m1 value, times an e4m3 scale for every 16, times one for its column."""
    values = np.float32(normal(64, 3) * 2).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f4")
    values[::16] = 6
    weights = values * np.float32([448, 1.5, 0.25, 26]).repeat(16)[:, None] / 1024
    np.testing.assert_allclose(unpack(pack(weights, "nvfp4")), weights, rtol=1e-6)


@pytest.mark.parametrize("scheme", GGUF_BLOCKS)
def test_it_takes_within_5_percent_of_the_file(scheme):
    blocks = Blocks(scheme, (576 if scheme[-2:] not in ("_k", "xs") else 768, 64))
    assert blocks.packed.nbytes <= 1.05 * blocks.data.nbytes


USUAL = {("q6_k", 1, "llvm"), ("iq4_nl", 3, "llvm"), ("q5_1", 30, "llvm"), ("q2_k", 30, "common")}


@pytest.mark.parametrize(
    ("scheme", "rows", "backend"),
    [
        param(scheme, rows, backend, extended=(scheme, rows, backend) not in USUAL)
        for scheme in GGUF_BLOCKS
        for rows, backend in ((1, "llvm"), (3, "llvm"), (30, "llvm"), (30, "common"))
    ]
    + [("q4_0", 3, COMMON_ON_GPU)],
)
def test_matmuls_and_their_gradients(scheme, rows, backend):
    blocks, x = Blocks(scheme, (512, 130)), normal(rows, 512)
    cotangent = normal(rows, 130, seed=1)
    with on_backend(backend):
        got = jax.jit(with_gradients(lambda x: rlx.dequant_matmul(x, blocks.packed)))(cotangent, x)
    dense = widen(blocks.dense)
    assert_close(got, (x @ dense, (cotangent @ dense.T,)), 2e-5)


@pytest.mark.parametrize(
    ("scheme", "rows", "backend"),
    [
        param(scheme, rows, backend, extended=(scheme, rows) != ("q8_0", 7))
        for scheme in ("q8_0", "q4_k", "q6_k", "mxfp4")
        for rows, backend in ((1, "llvm"), (7, "llvm"), (100, "llvm"), (7, "common"))
    ],
)
def test_int8_inputs(scheme, rows, backend):
    blocks, x, cotangent = Blocks(scheme, (256, 70)), normal(rows, 256), normal(rows, 70)
    x[0, :32] = 0
    runs = x.reshape(rows, -1, 32)
    top = np.maximum(abs(runs).max(-1, keepdims=True), 1e-30)
    rounded = (np.round(runs * (127 / top)) * widen(top) / 127).reshape(x.shape)
    f = jax.jit(with_gradients(lambda x: rlx.dequant_matmul(x, blocks.packed, activations="int8")))
    with on_backend(backend):
        assert_close(
            f(cotangent, x), (rounded @ blocks.dense, (widen(cotangent) @ blocks.dense.T,)), 2e-5
        )
        x[0, 40] = np.nan
        assert np.isnan(f(cotangent, x)[0]).all(1).tolist() == [True] + [False] * (rows - 1)


@pytest.mark.parametrize("backend", ["llvm", "common"])
def test_a_row_with_no_expert_spoils_nothing_else(backend):
    blocks, x = Blocks("q4_0", (3, 32, 5)), normal(8, 32)
    experts, x[1] = np.int32([2, -1, 0, 0, 0, 0, 0, 3]), np.nan
    has_expert = np.isin(experts, (0, 2))[:, None]
    f = with_gradients(lambda x: rlx.dequant_grouped_matmul(x, blocks.packed, experts))
    with on_backend(backend):
        y, (dx,) = jax.jit(f)(cotangent := normal(8, 5), x)
    own = blocks.dense[experts.clip(0, 2)]
    want = np.where(has_expert, np.einsum("mk,mkn->mn", x, own), np.nan)
    np.testing.assert_allclose(y, want, atol=1e-5)
    assert_close(dx, has_expert * np.einsum("mn,mkn->mk", cotangent, own))


@pytest.mark.parametrize("backend", ["llvm", "common"])
def test_the_dense_matrix_is_never_stored(backend):
    packed = jax.eval_shape(lambda w: pack(w, "q4_0"), jax.ShapeDtypeStruct((2048, 8192), "f4"))
    x, step = normal(32, 2048), jax.grad(lambda x, w: jnp.square(rlx.dequant_matmul(x, w)).sum())
    with on_backend(backend):
        memory = jax.jit(step).lower(x, packed).compile().memory_analysis()
    assert memory.temp_size_in_bytes < packed.size  # That is a quarter of the dense matrix.


@pytest.mark.parametrize("scheme", SCHEMES)
def test_format_1_keeps_its_names_and_its_meaning(scheme):
    """The file holds each leaf as a checkpoint does, and the matrix that it stood for."""
    saved = np.load(Path(__file__).with_name("data") / "packed_1.npz")
    target = jax.eval_shape(lambda: pack(jnp.zeros(saved[scheme].shape), scheme))
    restored = jax.tree.map_with_path(
        lambda path, _: saved[jax.tree_util.keystr(path, simple=True)], target
    )
    np.testing.assert_array_equal(unpack(restored), saved[scheme])


def test_it_pickles():
    packed = Blocks("q4_0", (32, 3)).packed
    assert_close(unpack(pickle.loads(pickle.dumps(packed))), unpack(packed), 1e-9)


PACKED = Blocks("q4_0", (32, 3))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pack(normal(48, 4), "q4_k"), "256 divides, but got 48. Use int8"),
        (lambda: pack(normal(32, 4), "q4_k_m"), "must be one of q4_0"),
        (lambda: pack(np.full((32, 4), np.nan), "q8_0"), "NaN or inf"),
        (lambda: pack(np.full((32, 4), 1e6), "q8_0"), "up to 65504"),
        (lambda: pack(normal(0, 4), "q8_0"), "must not be empty"),
        (lambda: Packed.from_gguf(np.zeros((2, 17), "u1"), "q4_0"), "multiple of 18 bytes"),
        (lambda: Packed.from_int8(normal(32, 4), normal(1, 4)), "must be int8"),
        (lambda: Packed.from_mlx(np.zeros((2, 8), "u4"), *like([normal(2, 3)] * 2)), "groups"),
        (lambda: rlx.dequant_matmul(normal(2, 32), normal(32, 3)), "must be a Packed"),
        (lambda: rlx.dequant_matmul(normal(2, 64), PACKED.packed), "K = 64"),
        (lambda: rlx.dequant_matmul(normal(32), PACKED.packed, activations="i4"), "None or 'int8'"),
        (lambda: unpack(jax.tree.map(lambda a: a.astype("f4"), PACKED.packed)), "is_leaf="),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
