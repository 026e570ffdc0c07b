"""Convolutions as matmuls with the image's patches, which exist only a block at a time.

`patches` says which pixels a patch has. `dense` and `depthwise` each generate the three kernels of
training, and `passes` calls them.
"""

from rlx_jax.lowering.llvm.convolution.passes import LOWERING as LOWERING
