"""Dense formulas in the place of the two cuDNN calls that `jax.nn` emits, for a host with no GPU.

They follow cuDNN's documented contract and promise no more: whatever is padding comes out as NaN,
and the backward trusts the output and logsumexp that it is given. JAX's own checks run as they
would on the GPU that is named, and the calls refuse what cuDNN refuses when it builds its graph.
"""

import contextlib
import dataclasses
from unittest import mock

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir
from jax.scipy.special import logsumexp

from rlx_jax.ir import compat
from rlx_jax.policy.backends import BACKENDS


def _check(q, k, v, bias, q_lengths, k_lengths, options):
    assert q.ndim == k.ndim == v.ndim == 4
    assert len(q) == len(k) == len(v) <= 65535
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype.itemsize == 2
    assert k.shape[1] > 1, "cuDNN takes no single key"
    assert "is_training" in options or q.shape[1] > 1, "cuDNN has no backward for a single query"
    if options["variadic_args"][0]:
        assert bias.dtype == q.dtype
        assert bias.shape[2:] == (q.shape[1], k.shape[1])
        assert bias.shape[0] in (1, len(q))
        assert bias.shape[1] in (1, q.shape[2])
    if "PADDING" in options["mask_type"].name:
        assert q_lengths.shape == k_lengths.shape == (len(q),)
    assert not options["sliding_window_length"] or q.shape[1] <= k.shape[1]


def _prepared(q, k, v, bias, q_lengths, k_lengths, options):
    _check(q, k, v, bias, q_lengths, k_lengths, options)
    group, mask_type = q.shape[2] // k.shape[2], options["mask_type"].name
    q, k, v = q.astype("f4"), k.repeat(group, 2).astype("f4"), v.repeat(group, 2).astype("f4")
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * options["scale"]
    scores += bias if options["variadic_args"][0] else 0
    row, column = jnp.indices(scores.shape[2:])
    seen = column <= row if "CAUSAL" in mask_type else row >= 0
    if window := options["sliding_window_length"]:
        seen &= (row - window < column) & (column <= row)
    padded = jnp.zeros((), bool)
    if "PADDING" in mask_type:
        padded = row[:, :1] >= q_lengths[:, None, None, None]
        seen &= (column < k_lengths[:, None, None, None]) & ~padded
    return q, k, v, scores, seen, padded


def _forward(*operands, **options):
    _, _, v, scores, seen, _ = _prepared(*operands[:6], options)
    statistics = logsumexp(jnp.where(seen, scores, -jnp.inf), -1)
    weights = jnp.exp(jnp.where(seen, scores, -jnp.inf) - statistics[..., None])
    output = jnp.einsum("bnts,bsnh->btnh", weights, v).astype(operands[0].dtype)
    return [output, statistics][: 1 + options["is_training"]]


def _backward(*operands, **options):
    q, k, v, scores, seen, padded = _prepared(*operands[:6], options)
    statistics, output, seed = (array.astype("f4") for array in operands[10:13])
    weights = jnp.where(seen, jnp.exp(scores - statistics[..., None]), 0)
    overlap = jnp.einsum("btnh,btnh->bnt", output, seed)[..., None]
    dscores = weights * (jnp.einsum("btnh,bsnh->bnts", seed, v) - overlap)
    dq = jnp.einsum("bnts,bsnh->btnh", jnp.where(padded, jnp.nan, dscores), k) * options["scale"]
    dk, dv = (
        jnp.einsum("bnts,btnh->bsnh", a, b).reshape(*operands[1].shape[:3], -1, q.shape[3]).sum(3)
        for a, b in ((dscores * options["scale"], q), (weights, seed))
    )
    shared = [axis for axis, size in enumerate(operands[3].shape) if size == 1]
    gradients = [dq, dk, dv, dscores.sum(shared, keepdims=True)][: 3 + options["variadic_args"][1]]
    return [gradient.astype(operands[0].dtype) for gradient in gradients]


mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


@contextlib.contextmanager
def installed(platform="cpu", version=(9, 12, 0), capability="8.0"):
    """Makes cuDNN seem to be there, as a backend of `platform`."""
    backend = dataclasses.replace(
        BACKENDS["cudnn"], platform=platform, least_capability=0, needs_device=False
    )
    number = version[0] * 10000 + version[1] * 100 + version[2]
    with (
        mock.patch.dict(BACKENDS, cudnn=backend),
        mock.patch.object(compat, "cudnn_version", return_value=version),
        mock.patch.multiple(
            cudnn,
            check_cudnn_version=lambda: number,
            check_compute_capability=lambda least: float(capability) >= float(least),
            is_cuda_compute_capability_equal=lambda other: other == capability,
        ),
    ):
        yield
