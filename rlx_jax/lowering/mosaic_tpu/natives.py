"""The natives of the `mosaic_tpu` backend, each of which is imported on first use."""

from rlx_jax.lowering.contract import Lowering, lazy


@lazy("mosaic_tpu")
def adaptive_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.row_norm import ADAPTIVE

    return ADAPTIVE


@lazy("mosaic_tpu")
def attention() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.attention import LOWERING

    return LOWERING


@lazy("mosaic_tpu")
def cross_entropy() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.rows import CROSS_ENTROPY

    return CROSS_ENTROPY


@lazy("mosaic_tpu")
def group_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.group_norm import LOWERING

    return LOWERING


@lazy("mosaic_tpu")
def grouped_matmul() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.grouped_matmul import LOWERING

    return LOWERING


@lazy("mosaic_tpu")
def linear_cross_entropy() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.linear_cross_entropy import LOWERING

    return LOWERING


@lazy("mosaic_tpu")
def reduce() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.rows import REDUCE

    return REDUCE


@lazy("mosaic_tpu")
def residual_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.row_norm import RESIDUAL

    return RESIDUAL


@lazy("mosaic_tpu")
def resize() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.resize import LOWERING

    return LOWERING


@lazy("mosaic_tpu")
def row_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.row_norm import LOWERING

    return LOWERING


@lazy("mosaic_tpu")
def selective_scan() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.selective_scan import LOWERING

    return LOWERING


@lazy("mosaic_tpu")
def splat_rasterize() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.splats import RASTERIZE

    return RASTERIZE


@lazy("mosaic_tpu")
def splat_render() -> Lowering:
    from rlx_jax.lowering.mosaic_tpu.splats import RENDER

    return RENDER
