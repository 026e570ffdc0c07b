"""Kernels that only the passes make, each of which is a chain of the user's own steps."""

from rlx_jax.core.kernel import Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import gate
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.natives import llvm, mosaic_gpu, triton


def _region_kernel(kind: OpKind) -> Kernel:
    """Returns a kernel that takes its `chain`, and its signature as `dims`."""
    return Kernel(
        kind,
        lambda chain, dims: dims,
        forward=lambda *inputs, chain, dims: chain(*inputs),
        is_public=False,
    )


ELEMENTWISE_REGION = _region_kernel(OpKind.ELEMENTWISE_REGION)
TRANSFORM_REGION = _region_kernel(OpKind.TRANSFORM_REGION)


def _gate_signature(*, chain: Chain) -> str:
    return ", ".join(["... features*"] * len(chain.input_dtypes)) + " -> ... features*"


# The table has no kind for gates other than SwiGLU. Unlike a region's, the inputs of a gate are all
# in memory at full size, so a native kernel has nothing to lose by reading them.
GATE = Kernel(
    OpKind.ELEMENTWISE_REGION,
    _gate_signature,
    forward=gate.forward,
    natives=(llvm.gate, mosaic_gpu.gate, triton.gate),
    public_options=lambda chain: {"steps": repr(chain)},
    is_public=False,
)
