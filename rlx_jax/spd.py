"""Symmetric positive-definite matrices: the layers of an SPDNet, Riemannian maps, and means."""

from rlx_jax.primitives.spd.functions import log_eig, matrix_fn, re_eig
from rlx_jax.primitives.spd.maps import batch_norm, bi_map, exp_map, log_map, parallel_transport
from rlx_jax.primitives.spd.means import karcher_mean

__all__ = [
    "batch_norm",
    "bi_map",
    "exp_map",
    "karcher_mean",
    "log_eig",
    "log_map",
    "matrix_fn",
    "parallel_transport",
    "re_eig",
]
