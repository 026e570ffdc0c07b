"""The natives of the `mosaic_gpu` backend, each of which is imported on first use."""

from rlx_jax.lowering.contract import Lowering, lazy


@lazy("mosaic_gpu")
def adaptive_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.row_norm import ADAPTIVE

    return ADAPTIVE


@lazy("mosaic_gpu")
def attention() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.attention import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def cross_entropy() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.rows import CROSS_ENTROPY

    return CROSS_ENTROPY


@lazy("mosaic_gpu")
def gate() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.rows import GATE

    return GATE


@lazy("mosaic_gpu")
def group_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.group_norm import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def grouped_matmul() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.grouped_matmul import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def linear_cross_entropy() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.linear_cross_entropy import LOWERING

    return LOWERING


@lazy("mosaic_gpu", roles=("forward",))
def matmul() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.matmul import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def reduce() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.rows import REDUCE

    return REDUCE


@lazy("mosaic_gpu")
def residual_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.row_norm import RESIDUAL

    return RESIDUAL


@lazy("mosaic_gpu")
def resize() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.resize import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def rope() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.rope import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def row_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.row_norm import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def selective_scan() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.selective_scan import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def splat_rasterize() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.splats import RASTERIZE

    return RASTERIZE


@lazy("mosaic_gpu")
def splat_render() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.splats import RENDER

    return RENDER


@lazy("mosaic_gpu")
def swiglu() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.rows import SWIGLU

    return SWIGLU


@lazy("mosaic_gpu", roles=("forward",))
def dequant_matmul() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.dequant_matmul import LOWERING

    return LOWERING
