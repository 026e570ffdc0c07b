"""Fast, drop-in ops for JAX and Flax.

Only the names that `rlx_jax` and its `nnx`, `linen`, `quant`, `signal`, `spd` and `splat` modules
export are public.
"""

import importlib
import inspect
import types
import typing

from rlx_jax import released_paths
from rlx_jax import signal as signal
from rlx_jax import spd as spd
from rlx_jax.api.accelerate import accelerate
from rlx_jax.api.compare import compare
from rlx_jax.api.fuse import fuse, jit, rewrite_for_backend
from rlx_jax.ir.kinds import OpCaps, OpKind, fused_kinds
from rlx_jax.passes.explanation import explain
from rlx_jax.passes.legalize.check import legalize
from rlx_jax.policy.claims import (
    logical_kinds_in_graph,
    registered_logical_kernels,
    should_lower_to_common,
)
from rlx_jax.policy.config import DispatchConfig, dispatch
from rlx_jax.policy.errors import LegalizeError
from rlx_jax.primitives.activations import complex_norm_sq, spline_activation
from rlx_jax.primitives.attention import dot_product_attention
from rlx_jax.primitives.blocks import fused_attention_block, fused_transformer_layer
from rlx_jax.primitives.causal_conv import causal_conv_1d
from rlx_jax.primitives.convolutions import fused_conv_bias_act, partitioned_conv
from rlx_jax.primitives.custom.kernel import Native
from rlx_jax.primitives.custom.registry import custom_op, custom_op_packed, register_op
from rlx_jax.primitives.fourier import fft
from rlx_jax.primitives.gating import gated_residual, swiglu
from rlx_jax.primitives.image_norms import batch_norm_inference, layer_norm_2d
from rlx_jax.primitives.losses import (
    linear_cross_entropy,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from rlx_jax.primitives.matmuls import (
    fused_matmul_bias_act,
    fused_matmul_residual,
    grouped_matmul,
    lora_matmul,
)
from rlx_jax.primitives.norm_variants import ada_layer_norm, residual_layer_norm, residual_rms_norm
from rlx_jax.primitives.norms import group_norm, layer_norm, rms_norm
from rlx_jax.primitives.positions import axial_rope_2d, rope
from rlx_jax.primitives.quant.matmuls import dequant_grouped_matmul, dequant_matmul
from rlx_jax.primitives.recurrent import gru, lstm, rnn
from rlx_jax.primitives.reductions import reduce
from rlx_jax.primitives.resize import interpolate_3d, resize_nearest_2x
from rlx_jax.primitives.sampling import sample
from rlx_jax.primitives.splats import (
    gaussian_splat_prepare,
    gaussian_splat_rasterize,
    gaussian_splat_render,
)
from rlx_jax.primitives.state_spaces import gated_delta_net, mamba2, selective_scan
from rlx_jax.tuning.tune import tune

if typing.TYPE_CHECKING:
    from rlx_jax import linen as linen
    from rlx_jax import nnx as nnx
    from rlx_jax import quant as quant
    from rlx_jax import splat as splat

__version__ = "0.1.0"

__all__ = [
    "DispatchConfig",
    "LegalizeError",
    "Native",
    "OpCaps",
    "OpKind",
    "accelerate",
    "ada_layer_norm",
    "axial_rope_2d",
    "batch_norm_inference",
    "causal_conv_1d",
    "compare",
    "complex_norm_sq",
    "custom_op",
    "custom_op_packed",
    "dequant_grouped_matmul",
    "dequant_matmul",
    "dispatch",
    "dot_product_attention",
    "explain",
    "fft",
    "fuse",
    "fused_attention_block",
    "fused_conv_bias_act",
    "fused_kinds",
    "fused_matmul_bias_act",
    "fused_matmul_residual",
    "fused_transformer_layer",
    "gated_delta_net",
    "gated_residual",
    "gaussian_splat_prepare",
    "gaussian_splat_rasterize",
    "gaussian_splat_render",
    "group_norm",
    "grouped_matmul",
    "gru",
    "interpolate_3d",
    "jit",
    "layer_norm",
    "layer_norm_2d",
    "legalize",
    "linear_cross_entropy",
    "logical_kinds_in_graph",
    "lora_matmul",
    "lstm",
    "mamba2",
    "partitioned_conv",
    "reduce",
    "register_op",
    "registered_logical_kernels",
    "residual_layer_norm",
    "residual_rms_norm",
    "resize_nearest_2x",
    "rewrite_for_backend",
    "rms_norm",
    "rnn",
    "rope",
    "sample",
    "selective_scan",
    "should_lower_to_common",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "spline_activation",
    "swiglu",
    "tune",
]


# `rlx_jax.quant` loads on first use, but policies and reports must know its kernels from the start.
for _family in ("codebooks", "integer_products", "scaled", "uniform"):
    importlib.import_module(f"{__name__}.primitives.quant.{_family}")

released_paths.install()
# A new pickle then names the public path of a function, which no move of its file can break.
for _function in filter(inspect.isfunction, map(globals().get, __all__)):
    _function.__module__ = __name__
for _module in (signal, spd):
    for _name in _module.__all__:
        getattr(_module, _name).__module__ = _module.__name__


def __getattr__(name: str) -> types.ModuleType:
    if name in ("nnx", "linen", "quant", "splat"):  # These, and so Flax, load on first use.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
