"""Cross-entropy losses."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import checks
from rlx_jax.core.autodiff import WithResiduals
from rlx_jax.core.kernel import Kernel
from rlx_jax.core.sharding import Axes, broadcast_over_batch
from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common import cross_entropy, plain
from rlx_jax.lowering.common import linear_cross_entropy as projected
from rlx_jax.lowering.common.loss_terms import ELSEWHERE, IGNORED, INVALID, Terms
from rlx_jax.lowering.common.reduction import as_rows
from rlx_jax.lowering.common.sources.losses import PlainProjectedLoss
from rlx_jax.lowering.natives import llvm, mosaic_gpu, mosaic_tpu, triton
from rlx_jax.policy.options import checked_options, integer
from rlx_jax.primitives import sharded_loss

Axis = int | tuple[int, ...] | None
_NATIVES = (
    llvm.cross_entropy,
    triton.cross_entropy,
    mosaic_gpu.cross_entropy,
    mosaic_tpu.cross_entropy,
)


def _losses(terms: Terms) -> str:
    return "..., ..." if terms.with_logsumexp else "..."


# The two losses share their lowerings, which tell probabilities from class indices by their rank.
# Each saves three numbers for each example, and never the softmax.
SOFT_LOSS = Kernel(
    OpKind.SOFTMAX_CROSS_ENTROPY,
    "... classes, ... classes -> ... | ..., ..., ...",
    forward=cross_entropy.forward,
    autodiff=WithResiduals(cross_entropy.backward),
    natives=_NATIVES,
    decomposed=plain.cross_entropy,
)
INTEGER_LOSS = Kernel(
    OpKind.SOFTMAX_CROSS_ENTROPY_WITH_LOGITS,
    lambda terms: f"... classes, ... -> {_losses(terms)} | ..., ..., ...",
    forward=cross_entropy.forward,
    autodiff=WithResiduals(cross_entropy.backward),
    natives=_NATIVES,
    public_options=lambda terms: terms.public_options,
    alias="softmax_cross_entropy_with_integer_labels",
    backward_kinds=(OpKind.SOFTMAX_CROSS_ENTROPY_BACKWARD,),
    decomposed=plain.cross_entropy,
)
# The logits are formed a block at a time and dropped. The backward forms them again, from the
# operands and two saved statistics for each token.
_linear = Kernel(
    OpKind.LINEAR_CROSS_ENTROPY,
    lambda softcap, terms: f"... depth, depth classes, classes, ... -> {_losses(terms)} | ..., ...",
    forward=projected.forward,
    autodiff=WithResiduals(projected.backward, reversible=projected.differentiable),
    natives=(
        llvm.linear_cross_entropy,
        mosaic_gpu.linear_cross_entropy,
        triton.linear_cross_entropy,
        mosaic_tpu.linear_cross_entropy,
    ),
    public_options=lambda softcap, terms: {"logit_softcap": softcap, **terms.public_options},
    decomposed=plain.linear_cross_entropy,
)


def _class_axes(op: str, axis: Axis, logits: Array) -> tuple[int, ...]:
    """Checks the `axis` option, and returns the class axes counted from the front."""
    given = range(logits.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = [integer(op, "axis", item) for item in given]
    valid = {item % logits.ndim for item in axes if -logits.ndim <= item < logits.ndim}
    if not axes or len(valid) < len(axes) or any(logits.shape[item] == 0 for item in axes):
        raise ValueError(
            f"{op}: axis must name distinct, non-empty axes of the logits, but got {axis} for "
            f"shape {logits.shape}. Use -1 for classes last."
        )
    return tuple(item % logits.ndim for item in axes)


def _terms(op: str, label_smoothing: float, z_loss: float) -> Terms:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"{op}: label_smoothing must be from 0 to 1, but got {label_smoothing}. It is the "
            "share of the label that is spread over all the classes, such as 0.1."
        )
    return Terms(label_smoothing, checks.number(op, "z_loss", z_loss, least=0))


def _mask(op: str, where: ArrayLike, axes: tuple[int, ...], logits: Array) -> Array:
    """Returns `where` with the logits' shape, and with the class axes merged into the last.

    As in optax, a mask of lower rank has an entry for each example.
    """
    where = jnp.asarray(where, bool)
    if where.ndim != logits.ndim and where.ndim + len(axes) == logits.ndim:
        where = jnp.expand_dims(where, axes)
    checks.broadcasts(op, "where", where, logits.shape)
    return as_rows(_like(logits, where), axes)


def _like(leader: Array, array: Array) -> Array:
    """Gives `array` the leader's shape and sharding, as `jnp.where` needs on an explicit mesh."""
    return broadcast_over_batch(array, leader.shape, leader, leader.ndim)


@checked_options
def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """Computes each example's cross-entropy with soft labels, `-sum(labels * log_softmax(logits))`.

    It is a drop-in for optax's function of this name. A logit of -inf whose label is 0 adds
    nothing, and has zero gradients.

    Args:
        logits: Floating-point, with the classes along `axis`.
        labels: Probabilities, which broadcast with the logits and need not sum to 1.
        axis: The axis or axes of the classes.
        where: The classes that take part; or, without the class axes, the examples that do.

    Returns:
        The losses, of the logits' shape without the class axes, computed and returned in float32 or
            wider.

    Examples:
        >>> float(softmax_cross_entropy(jnp.array([-jnp.inf, 0.0]), jnp.array([0.0, 1.0])))
        0.0
    """
    op = "softmax_cross_entropy"
    logits, labels = checks.floating(op, "logits", logits, least_rank=1), jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.inexact):
        labels = labels.astype(jnp.float32)
    labels = checks.floating(op, "labels", labels)
    hint = "For class indices, use softmax_cross_entropy_with_integer_labels."
    logits, labels = checks.broadcast_together(op, {"logits": logits, "labels": labels}, hint)
    axes = _class_axes(op, axis, logits)
    mask = None if where is None else _mask(op, where, axes, logits)
    logits, labels = as_rows(logits, axes), as_rows(labels, axes)
    if mask is not None:
        logits, labels = (
            jnp.where(mask, logits, -jnp.inf),
            jnp.where(mask, _like(logits, labels), 0),
        )
    return SOFT_LOSS(logits, labels)


@checked_options
def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Array:
    """Computes each example's cross-entropy with a class index as its label.

    It is `logsumexp(logits) - logits[label]`, and a drop-in for optax's function of this name. A
    label that is out of range gives NaN for its example, where optax would wrap a negative one to a
    real class.

    Args:
        logits: Floating-point, with the classes along `axis`.
        labels: Integers, of the logits' shape without the class axes.
        axis: The axis of the classes. With several, a label indexes them flattened.
        where: The classes that take part; or, without the class axes, the examples that do.
        ignore_index: A label whose loss and gradient are 0, or None.
        label_smoothing: The share of the label that is spread evenly over the classes that take
            part, as by `optax.smooth_labels`.
        z_loss: Adds this many times `logsumexp(logits)²` ([Chowdhery et al.,
            2022](https://arxiv.org/abs/2204.02311)).

    Returns:
        The losses, of the logits' shape without the class axes, computed and returned in float32 or
            wider.

    Raises:
        TypeError: If the labels are not integers.

    Examples:
        >>> logits, labels = jnp.zeros((2, 1)), jnp.array([0, -100])
        >>> softmax_cross_entropy_with_integer_labels(logits, labels).tolist()
        [0.0, 0.0]
    """
    op = "softmax_cross_entropy_with_integer_labels"
    logits = checks.floating(op, "logits", logits, least_rank=1)
    axes = _class_axes(op, axis, logits)
    mask = None if where is None else _mask(op, where, axes, logits)
    logits = as_rows(logits, axes)
    labels = _integer_labels(op, labels, logits.shape[:-1], ignore_index)
    terms = _terms(op, label_smoothing, z_loss)
    if mask is None:
        return INTEGER_LOSS(logits, labels, terms=terms)

    # optax reads the label's logit even if it is masked. The kernel would see -inf there, so it is
    # given the likeliest class instead, and the gap between the two logits is added afterwards.
    has_classes = mask.any(-1)
    labels = jnp.where(has_classes, _like(has_classes, labels), IGNORED)
    masked = jnp.where(mask, logits, -jnp.inf)
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    is_hidden = (is_label & ~mask).any(-1)
    likeliest = masked.argmax(-1).astype(jnp.int32)
    loss = INTEGER_LOSS(
        masked, jnp.where(is_hidden, likeliest, labels), terms=Terms(0.0, terms.z_loss)
    )
    is_best = jnp.arange(logits.shape[-1]) == likeliest[..., None]
    best, own = (
        jnp.where(_like(logits, chosen), logits, 0).sum(-1, dtype=loss.dtype)
        for chosen in (is_best, is_label)
    )
    loss += jnp.where(is_hidden, best - own, 0)
    if not label_smoothing:
        return loss
    count = jnp.maximum(mask.sum(-1, keepdims=True), 1).astype(loss.dtype)
    mean = (jnp.where(mask, logits, 0).astype(loss.dtype) / count).sum(-1)  # A sum may overflow.
    return loss + jnp.where(labels == IGNORED, 0, label_smoothing * (own - mean))


@checked_options
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    logit_softcap: float | None = None,
    axis_name: str | tuple[str, ...] | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Array:
    """Computes each token's cross-entropy of `hidden @ kernel + bias`, without storing the logits.

    It trades time for memory when the vocabulary is large. The matmul is in the common dtype of
    `hidden` and `kernel`, and the logits are float32 or wider. A label that is out of range gives
    NaN for its token.

    Args:
        hidden: `[..., D]`.
        kernel: `[D, V]`. For tied embeddings, pass `embedding.T`.
        labels: Integers, `[...]`.
        bias: `[V]`.
        ignore_index: A label whose loss and gradient are 0, or None.
        logit_softcap: `c`, to turn each logit `z` into `c · tanh(z / c)`.
        axis_name: Inside `shard_map`, the mesh axes that split the vocabulary. `kernel` and `bias`
            are then this device's classes. Each device has the same tokens, whose labels count the
            classes of all.
        label_smoothing: The share of the label that is spread evenly over all the classes, as by
            `optax.smooth_labels`.
        z_loss: Adds this many times `logsumexp(logits)²` ([Chowdhery et al.,
            2022](https://arxiv.org/abs/2204.02311)).

    Returns:
        The losses, `[...]`, in float32 or wider.

    Raises:
        TypeError: If the labels are not integers.
        ValueError: If the shapes do not agree, or `axis_name` names no axis of an enclosing
            `shard_map`.

    Examples:
        >>> linear_cross_entropy(jnp.ones((2, 3)), jnp.zeros((3, 1)), jnp.array([0, -100])).tolist()
        [0.0, 0.0]
    """
    op = "linear_cross_entropy"
    hidden = checks.floating(op, "hidden", hidden, least_rank=1)
    kernel = checks.floating(op, "kernel", kernel)
    if kernel.ndim != 2 or kernel.shape[0] != hidden.shape[-1] or kernel.shape[1] == 0:
        raise ValueError(
            f"{op}: kernel must be [D, V] with V > 0 for hidden [..., D], but got {kernel.shape} "
            f"and {hidden.shape}. For an embedding table, pass embedding.T."
        )
    bias = checks.weight(op, "bias", bias, kernel.shape[1])
    labels = _integer_labels(op, labels, hidden.shape[:-1], ignore_index)
    softcap, axes = checks.softcap(op, logit_softcap), sharded_loss.named_axes(op, axis_name)
    terms = _terms(op, label_smoothing, z_loss)
    return projected_loss(hidden, kernel, bias, labels, softcap, terms, axes)


def projected_loss(
    hidden: Array,
    kernel: Array,
    bias: Array | None,
    labels: Array,
    softcap: float | None,
    terms: Terms,
    axes: Axes = (),
    source: PlainProjectedLoss | None = None,
) -> Any:
    """Calls the kernel of `linear_cross_entropy`, on labels that `_integer_labels` has encoded."""
    hidden = hidden.astype(jnp.promote_types(hidden.dtype, kernel.dtype))
    if axes:
        return sharded_loss.loss_across(
            _linear, hidden, kernel, bias, labels, softcap=softcap, terms=terms, axes=axes
        )
    if sharded_loss.splitting_axes(hidden, kernel):
        return sharded_loss.split_loss(_linear, hidden, kernel, bias, labels, softcap, terms)
    return _linear.in_place_of(source)(hidden, kernel, bias, labels, softcap=softcap, terms=terms)


def _integer_labels(
    op: str, labels: ArrayLike, shape: tuple[int, ...], ignore_index: int | None
) -> Array:
    """Returns the labels as int32, with `IGNORED` and `INVALID` as the codes for those cases."""
    labels = jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{op}: labels must be integers, but have dtype {labels.dtype}. For probabilities, use "
            "softmax_cross_entropy."
        )
    labels = checks.broadcast(op, "labels", labels, shape)
    limits = jnp.iinfo(labels.dtype)
    # The range is tested before the cast, which could wrap a wide label round to a real class.
    fits = (labels >= 0) & (labels <= min(limits.max, ELSEWHERE - 1))
    narrow = jnp.where(fits, labels.astype(jnp.int32), INVALID)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        return jnp.where(labels == ignore_index, IGNORED, narrow)
    return narrow
