"""`load_gguf`, on files that the `gguf` package writes."""

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

from rlx_jax.bench.specs.packed import Blocks
from rlx_jax.quant import Packed, load_gguf, unpack

TYPES = gguf.GGMLQuantizationType
MATRIX, EXPERTS, PLAIN = Blocks("q4_k", (256, 5)), Blocks("mxfp4", (2, 32, 3)), normal(3, 32)


def write(path, extra=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    writer.add_token_list(["a", "é"])
    writer.add_tensor("matrix", MATRIX.data, raw_dtype=TYPES.Q4_K)
    writer.add_tensor("experts", EXPERTS.data, raw_dtype=TYPES.MXFP4)
    writer.add_tensor("vector", gguf.quantize(PLAIN[0], TYPES.Q8_0), raw_dtype=TYPES.Q8_0)
    writer.add_tensor("bfloat", gguf.quantize(PLAIN, TYPES.BF16), raw_dtype=TYPES.BF16)
    writer.add_tensor("last", *(extra or [PLAIN]), **{"raw_dtype": TYPES.IQ2_XXS} if extra else {})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("is_split", [False, True])
def test_every_sort_of_tensor(tmp_path, is_split):
    write(tmp_path / "a model.gguf", split_max_tensors=2 * is_split)
    tensors, metadata = load_gguf(str(max(tmp_path.iterdir())))
    assert (metadata["llama.block_count"], metadata["tokenizer.ggml.tokens"]) == (2, ["a", "é"])
    assert [name for name in tensors if isinstance(tensors[name], Packed)] == ["matrix", "experts"]
    np.testing.assert_array_equal(unpack(tensors["matrix"]), MATRIX.dense)
    np.testing.assert_array_equal(unpack(tensors["experts"]), EXPERTS.dense)
    np.testing.assert_allclose(tensors["vector"], PLAIN[0], atol=0.02)
    np.testing.assert_array_equal(tensors["bfloat"], PLAIN.T.astype(jnp.bfloat16), strict=True)
    np.testing.assert_array_equal(tensors["last"], PLAIN.T, strict=True)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-40], "cut short: its tensor last ends at byte"),
        (lambda data: data[:60], "header is cut short"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "not a GGUF file: it starts with b'version"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, spoil, words):
    path = write(tmp_path / "model.gguf")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf: .*{words}"):
        load_gguf(path)


def test_a_type_that_we_lack(tmp_path):
    with pytest.raises(ValueError, match=r"model.gguf: its tensor last has the type IQ2_XXS"):
        load_gguf(write(tmp_path / "model.gguf", [np.zeros((2, 66), "u1")]))
