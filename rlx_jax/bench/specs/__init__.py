"""The spec of every op, in a module for each family of `rlx_jax.primitives`.

Each module here is found by itself, and lists its specs as `SPECS`. It may also have `BENCHMARKS`,
for whole models that are measured beside the ops. `rlx_jax.bench.spec` shows how to write a spec.
"""

import importlib
import pkgutil
from typing import TypeVar

from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Benchmark

Value = TypeVar("Value")

# Reports list these first, so that they line up with earlier ones. A new op need not be added.
_ORDER = """
    rms_norm layer_norm group_norm resize_nearest_2x residual_rms_norm residual_layer_norm
    ada_layer_norm swiglu rope softmax_cross_entropy softmax_cross_entropy_with_integer_labels
    linear_cross_entropy dot_product_attention fused_matmul_bias_act fused_matmul_residual
    lora_matmul grouped_matmul gated_residual fused_attention_block fused_transformer_layer
    fused_conv_bias_act vae_block partitioned_conv selective_scan mamba2 gated_delta_net lstm gru
    rnn reduce fft gaussian_splat_render gaussian_splat_prepare gaussian_splat_rasterize
"""


def _put_in_order(found: dict[str, Value]) -> dict[str, Value]:
    return {name: found[name] for name in _ORDER.split() if name in found} | found


_FAMILIES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]

SPECS: dict[str, Spec] = _put_in_order(
    {spec.name: spec for family in _FAMILIES for spec in family.SPECS}
)
"""This holds every spec, by the name of its op."""

DIFFERENTIABLE = {name: spec for name, spec in SPECS.items() if spec.is_differentiable}
"""This holds the specs of the ops that have gradients."""

BENCHMARKS: dict[str, Benchmark] = _put_in_order(
    {name: spec.benchmark for name, spec in DIFFERENTIABLE.items()}
    | {name: b for family in _FAMILIES for name, b in getattr(family, "BENCHMARKS", {}).items()}
)
"""This holds what `compare`, `compile` and `tune` can run, by the name that they take."""
