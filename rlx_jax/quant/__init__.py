"""Quantisation: packed weights and GGUF files, int8, small floating-point formats and codebooks."""

from flax.core.meta import AxisMetadata

from rlx_jax.primitives.quant.codebooks import synth_matmul, synth_reconstruct
from rlx_jax.primitives.quant.integer_products import q_conv_2d, q_matmul
from rlx_jax.primitives.quant.matmuls import dequant_grouped_matmul_mlx
from rlx_jax.primitives.quant.packed import Packed, dequant_moe_weights, pack, unpack
from rlx_jax.primitives.quant.scaled import (
    scaled_dequantize,
    scaled_grouped_matmul,
    scaled_quant_scale,
    scaled_quantize,
)
from rlx_jax.primitives.quant.uniform import dequantize, fake_quantize, fake_quantize_lsq, quantize
from rlx_jax.quant.gguf_files import load_gguf
from rlx_jax.quant.models import pack_weights

__all__ = [
    "Packed",
    "dequant_grouped_matmul_mlx",
    "dequant_moe_weights",
    "dequantize",
    "fake_quantize",
    "fake_quantize_lsq",
    "load_gguf",
    "pack",
    "pack_weights",
    "q_conv_2d",
    "q_matmul",
    "quantize",
    "scaled_dequantize",
    "scaled_grouped_matmul",
    "scaled_quant_scale",
    "scaled_quantize",
    "synth_matmul",
    "synth_reconstruct",
    "unpack",
]

AxisMetadata.register(Packed)  # See `Packed.unbox`.
