"""Flash attention (Dao et al., 2022), with keys along the lanes.

The queries of all the heads that share a key head are the rows of one matrix, so each tile of keys
is read once for all of them. `heads` says which keys a row sees and what its scores are.
"""

from rlx_jax.lowering.contract import Lowering
from rlx_jax.lowering.llvm.attention.gradients import backward
from rlx_jax.lowering.llvm.attention.outputs import forward
from rlx_jax.policy.configs import grid

LOWERING = Lowering(forward, backward, configs=grid(keys=(64, 128, 256, 512)), applies_source=True)
