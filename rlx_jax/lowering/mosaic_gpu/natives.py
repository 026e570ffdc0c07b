"""The natives of the `mosaic_gpu` backend, each of which is imported on first use."""

from rlx_jax.lowering.contract import Lowering, lazy


@lazy("mosaic_gpu")
def cross_entropy() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.rows import CROSS_ENTROPY

    return CROSS_ENTROPY


@lazy("mosaic_gpu")
def group_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.group_norm import LOWERING

    return LOWERING


@lazy("mosaic_gpu")
def residual_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.row_norm import RESIDUAL

    return RESIDUAL


@lazy("mosaic_gpu")
def row_norm() -> Lowering:
    from rlx_jax.lowering.mosaic_gpu.row_norm import LOWERING

    return LOWERING
