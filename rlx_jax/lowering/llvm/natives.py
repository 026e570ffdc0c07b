"""The natives of the `llvm` backend, each of which is imported on first use."""

from rlx_jax.lowering.contract import Lowering, lazy


@lazy("llvm")
def adaptive_norm() -> Lowering:
    from rlx_jax.lowering.llvm.row_norm import ADAPTIVE

    return ADAPTIVE


@lazy("llvm")
def attention() -> Lowering:
    from rlx_jax.lowering.llvm.attention import LOWERING

    return LOWERING


@lazy("llvm")
def convolution() -> Lowering:
    from rlx_jax.lowering.llvm.convolution import LOWERING

    return LOWERING


@lazy("llvm")
def cross_entropy() -> Lowering:
    from rlx_jax.lowering.llvm.cross_entropy import LOWERING

    return LOWERING


@lazy("llvm")
def gate() -> Lowering:
    from rlx_jax.lowering.llvm.rows import GATE

    return GATE


@lazy("llvm")
def group_norm() -> Lowering:
    from rlx_jax.lowering.llvm.group_norm import LOWERING

    return LOWERING


@lazy("llvm")
def linear_cross_entropy() -> Lowering:
    from rlx_jax.lowering.llvm.linear_cross_entropy import LOWERING

    return LOWERING


@lazy("llvm")
def matmul() -> Lowering:
    from rlx_jax.lowering.llvm.matmul import LOWERING

    return LOWERING


@lazy("llvm")
def residual_norm() -> Lowering:
    from rlx_jax.lowering.llvm.row_norm import RESIDUAL

    return RESIDUAL


@lazy("llvm")
def rope() -> Lowering:
    from rlx_jax.lowering.llvm.rope import LOWERING

    return LOWERING


@lazy("llvm")
def rotation() -> Lowering:
    from rlx_jax.lowering.llvm.rope import ROTATION

    return ROTATION


@lazy("llvm")
def row_norm() -> Lowering:
    from rlx_jax.lowering.llvm.row_norm import LOWERING

    return LOWERING


@lazy("llvm")
def selective_scan() -> Lowering:
    from rlx_jax.lowering.llvm.selective_scan import LOWERING

    return LOWERING


@lazy("llvm")
def swiglu() -> Lowering:
    from rlx_jax.lowering.llvm.rows import SWIGLU

    return SWIGLU


@lazy("llvm")
def dequant_matmul() -> Lowering:
    from rlx_jax.lowering.llvm.quant.matmul import LOWERING

    return LOWERING


@lazy("llvm")
def dequant_grouped_matmul() -> Lowering:
    from rlx_jax.lowering.llvm.quant.matmul import GROUPED

    return GROUPED


@lazy("llvm")
def grouped_matmul() -> Lowering:
    from rlx_jax.lowering.llvm.grouped_matmul import LOWERING

    return LOWERING


@lazy("llvm")
def mamba2() -> Lowering:
    from rlx_jax.lowering.llvm.linear_attention import MAMBA2

    return MAMBA2


@lazy("llvm")
def gated_delta_net() -> Lowering:
    from rlx_jax.lowering.llvm.linear_attention import DELTA_NET

    return DELTA_NET


@lazy("llvm")
def causal_conv() -> Lowering:
    from rlx_jax.lowering.llvm.causal_conv import LOWERING

    return LOWERING


@lazy("llvm")
def spline() -> Lowering:
    from rlx_jax.lowering.llvm.spline import LOWERING

    return LOWERING


@lazy("llvm", roles=("forward",))
def eigh() -> Lowering:
    from rlx_jax.lowering.llvm.eigh import LOWERING

    return LOWERING
