"""`linear_cross_entropy` with a kernel that is split over the vocabulary.

Each device takes the loss over its own classes, and only a number for each token crosses the mesh.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from rlx_jax.core.sharding import Axes, mesh_axes
from rlx_jax.lowering.common.loss_terms import ELSEWHERE, IGNORED, INVALID, PLAIN, Terms, in_range
from rlx_jax.lowering.common.numerics import apply_cap


def splitting_axes(hidden: Array, kernel: Array) -> Axes:
    """Returns the explicit mesh axes that split the classes, unless they split the tokens too."""
    axes = mesh_axes(jax.typeof(kernel).sharding.spec[1])
    of_tokens = {
        name for entry in jax.typeof(hidden).sharding.spec[:-1] for name in mesh_axes(entry)
    }
    return axes if of_tokens.isdisjoint(axes) else ()


def named_axes(op: str, axis_name: str | Axes | None) -> Axes:
    """Checks that `axis_name` names axes of an enclosing `shard_map`, and returns them."""
    axes = mesh_axes(axis_name)
    try:
        lax.axis_size(axes)
    except (NameError, TypeError):
        raise ValueError(
            f"{op}: axis_name must name axes of an enclosing shard_map, but got {axis_name!r}. "
            "Outside one, leave it out and shard the kernel as usual."
        ) from None
    return axes


def loss_across(
    loss: Callable[..., Array],
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    *,
    softcap: float | None,
    terms: Terms,
    axes: Axes,
) -> Any:
    """Returns the whole loss from one device's columns of the kernel, inside a `shard_map`.

    The other columns lie along the manual mesh axes `axes`. Megatron-LM splits its loss over the
    vocabulary in the same way (Shoeybi et al., 2019).
    """
    width = kernel.shape[1]
    own, classes = labels - lax.axis_index(axes) * width, lax.axis_size(axes) * width
    exists = in_range(labels, classes)
    is_here = exists & (own >= 0) & (own < width)
    # For a label on another device, `ELSEWHERE` makes the kernel return just its log-sum-exp.
    codes = jnp.where(is_here, own, jnp.where(exists, ELSEWHERE, labels))
    local = functools.partial(loss, hidden, kernel, bias, softcap=softcap)
    part = local(jnp.where(exists | (labels < 0), codes, INVALID), terms=PLAIN)

    # The other devices have a log-sum-exp, from which the label's logit is still to be taken.
    own = jnp.where(is_here, own, 0)
    rows = jnp.where(is_here[..., None], hidden, 0).astype(part.dtype)
    logit = (rows * kernel.T[own].astype(hidden.dtype).astype(part.dtype)).sum(-1)
    logit = logit if bias is None else logit + bias[own].astype(part.dtype)
    logit = lax.psum(jnp.where(is_here, apply_cap(logit, softcap), 0), axes)
    # Each device now has `logsumexp(its logits) - logit`, and the log-sum-exp of those is the loss.
    term = jnp.where(exists, jnp.where(is_here, part, part - logit), 0)
    top = lax.pmax(lax.stop_gradient(jnp.where(jnp.isfinite(term), term, 0)), axes)
    total = top + jnp.log(lax.psum(jnp.exp(term - top), axes))
    logsumexp = total + logit
    if terms.smoothing and softcap:
        # A label that is all smoothing has the logsumexp less the mean logit for its loss.
        uniform = local(jnp.where(exists, ELSEWHERE, IGNORED), terms=Terms(smoothing=1.0))
        total -= terms.smoothing * lax.pmean(term - uniform, axes)
    elif terms.smoothing:  # With no cap the mean logit is linear, and needs no second pass.
        rows = jnp.where(exists[..., None], hidden, 0).astype(part.dtype)
        mean = (rows * kernel.astype(hidden.dtype).mean(1, part.dtype)[(None,) * labels.ndim]).sum(
            -1
        )
        mean = mean if bias is None else mean + (bias.astype(part.dtype) / bias.size).sum()
        total += terms.smoothing * (logit - lax.pmean(mean, axes))
    if terms.z_loss:
        total += terms.z_loss * jnp.square(logsumexp)
    # An ignored label keeps the kernel's 0, and an invalid one its NaN.
    total = jnp.where(exists, total, lax.psum(jnp.where(exists, 0, part), axes))
    return (total, logsumexp) if terms.with_logsumexp else total


def split_loss(
    loss: Callable[..., Array],
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    softcap: float | None,
    terms: Terms,
) -> Any:
    """Returns the loss from a global kernel that has `splitting_axes`, by way of a `shard_map`."""
    axes = splitting_axes(hidden, kernel)
    local = functools.partial(loss_across, loss, softcap=softcap, terms=terms, axes=axes)
    mesh, tokens = jax.typeof(kernel).sharding.mesh, jax.typeof(hidden).sharding.spec[:-1]
    specs = P(*tokens), P(None, axes), None if bias is None else P(axes), P(*tokens)
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        operands = jax.reshard((hidden, kernel, bias, labels), shardings)
        manual = set(mesh.explicit_axes)
        return jax.shard_map(local, in_specs=specs, out_specs=P(*tokens), axis_names=manual)(
            *operands
        )
