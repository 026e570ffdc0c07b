"""The natives of the `triton` backend, each of which is imported on first use."""

from rlx_jax.lowering.contract import Lowering, lazy


@lazy("triton")
def adaptive_norm() -> Lowering:
    from rlx_jax.lowering.triton.row_norm import ADAPTIVE

    return ADAPTIVE


@lazy("triton")
def attention() -> Lowering:
    from rlx_jax.lowering.triton.attention import LOWERING

    return LOWERING


@lazy("triton")
def cross_entropy() -> Lowering:
    from rlx_jax.lowering.triton.rows import CROSS_ENTROPY

    return CROSS_ENTROPY


@lazy("triton")
def gate() -> Lowering:
    from rlx_jax.lowering.triton.rows import GATE

    return GATE


@lazy("triton")
def group_norm() -> Lowering:
    from rlx_jax.lowering.triton.group_norm import LOWERING

    return LOWERING


@lazy("triton")
def linear_cross_entropy() -> Lowering:
    from rlx_jax.lowering.triton.linear_cross_entropy import LOWERING

    return LOWERING


@lazy("triton", roles=("forward",))
def matmul() -> Lowering:
    from rlx_jax.lowering.triton.matmul import LOWERING

    return LOWERING


@lazy("triton")
def reduce() -> Lowering:
    from rlx_jax.lowering.triton.rows import REDUCE

    return REDUCE


@lazy("triton")
def residual_norm() -> Lowering:
    from rlx_jax.lowering.triton.row_norm import RESIDUAL

    return RESIDUAL


@lazy("triton")
def resize() -> Lowering:
    from rlx_jax.lowering.triton.resize import LOWERING

    return LOWERING


@lazy("triton")
def rope() -> Lowering:
    from rlx_jax.lowering.triton.rope import LOWERING

    return LOWERING


@lazy("triton")
def row_norm() -> Lowering:
    from rlx_jax.lowering.triton.row_norm import LOWERING

    return LOWERING


@lazy("triton")
def selective_scan() -> Lowering:
    from rlx_jax.lowering.triton.selective_scan import LOWERING

    return LOWERING


@lazy("triton")
def splat_rasterize() -> Lowering:
    from rlx_jax.lowering.triton.splats import RASTERIZE

    return RASTERIZE


@lazy("triton")
def splat_render() -> Lowering:
    from rlx_jax.lowering.triton.splats import RENDER

    return RENDER


@lazy("triton")
def swiglu() -> Lowering:
    from rlx_jax.lowering.triton.rows import SWIGLU

    return SWIGLU
