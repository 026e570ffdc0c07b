"""Every backend's list of natives, under the backend's name. Importing them loads no kernel."""

from rlx_jax.lowering.cudnn import natives as cudnn
from rlx_jax.lowering.llvm import natives as llvm
from rlx_jax.lowering.mosaic_gpu import natives as mosaic_gpu
from rlx_jax.lowering.mosaic_tpu import natives as mosaic_tpu
from rlx_jax.lowering.triton import natives as triton
from rlx_jax.lowering.xla_cpu import natives as xla_cpu

__all__ = ["cudnn", "llvm", "mosaic_gpu", "mosaic_tpu", "triton", "xla_cpu"]
