"""The natives of the `cudnn` backend, each of which is imported on first use."""

from rlx_jax.lowering.contract import Lowering, lazy


@lazy("cudnn")
def attention() -> Lowering:
    from rlx_jax.lowering.cudnn.attention import LOWERING

    return LOWERING
