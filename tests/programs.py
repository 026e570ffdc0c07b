"""Plain JAX programs that `fuse` should change, and others like them that it must leave alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import lax
from jax.lax import stop_gradient
from support import normal

X, IMAGE = normal(2, 6, 16), normal(2, 4, 6, 8)
W, B = normal(16, seed=1), normal(16, seed=2)
Q, K, V = (normal(2, 6, 4, 8, seed=seed) for seed in range(3))
MASK = normal(2, 1, 6, 6) > -0.5
MASK[0, 0, 2] = False
CAUSAL = np.tril(np.ones((6, 6), bool))
LABELS = np.arange(12).reshape(2, 6) % 10
HEAD = normal(16, 10) / 4
INTEGER, LINEAR = "softmax_cross_entropy_with_logits", "linear_cross_entropy"


def mean(x, axis=-1):
    return jnp.mean(x, axis, keepdims=True)


def rms(x):
    return x * lax.rsqrt(mean(x**2) + 1e-3)


def layer(x):
    centred = x - mean(x)
    return centred / jnp.sqrt(mean(jnp.square(centred)) + 1e-3)


def group(x):
    grouped = x.reshape(*x.shape[:-1], 2, -1)
    centred = grouped - mean(grouped, (1, 2, 4))
    return (centred * lax.rsqrt(grouped.var((1, 2, 4), keepdims=True) + 1e-3)).reshape(x.shape)


def linen(module, x, **kwargs):
    """A Linen layer as a function of its input and of random parameters."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(module.init, jax.random.key(0), x))
    weights = [normal(*a.shape, dtype=a.dtype, seed=i) for i, a in enumerate(leaves)]
    return (lambda x, *weights: module.apply(tree.unflatten(weights), x, **kwargs)), (x, *weights)


def attend(q, k, v, adjust=lambda scores: scores, softmax=jax.nn.softmax):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(adjust(scores)), v)


def attention(adjust=lambda scores: scores, **options):
    return functools.partial(attend, adjust=adjust, **options), (Q, K, V)


def heads_first(q, k, v):
    q, k, v = (a.swapaxes(1, 2) for a in (q, k.repeat(2, 2), v.repeat(2, 2)))
    scores = q @ k.swapaxes(-1, -2) * 0.3 + jnp.triu(jnp.full((6, 6), -jnp.inf), 1)
    return jax.nn.softmax(scores) @ v


def own_softmax(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def joined_sinks(scores, sinks):
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    logits = jnp.concatenate([scores, column], -1)
    return jax.nn.softmax(logits - logits.max(-1, keepdims=True))[..., :-1]


def added_sinks(scores, sinks):
    top = jnp.maximum(scores.max(-1, keepdims=True), sinks[:, None, None])
    weights = jnp.exp(scores - top)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(sinks[:, None, None] - top))


def softmax_1(scores):
    top = stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), 0))
    weights = jnp.exp(scores - top)
    return weights / (jnp.exp(-top) + weights.sum(-1, keepdims=True))


def with_sinks(softmax, mask):
    def run(q, k, v, sinks):
        return attend(q, k, v, lambda s: jnp.where(mask, s, -1e9), lambda s: softmax(s, sinks))

    return run, (Q, K, V, W[:4])


def pre_norm(x, y, w):
    x = x + y
    return x + (rms(x) * w).cumsum(-1)


def picked(logits, labels=LABELS, **options):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1, **options)


def smoothed(logits, labels=LABELS):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(logits, targets)


def mixed(logits, pick=lambda p: jnp.take_along_axis(p, LABELS[..., None], -1)[..., 0]):
    logarithms = jax.nn.log_softmax(logits)
    return -0.8 * pick(logarithms) - 0.2 * logarithms.mean(-1)


def shared_z_loss(logits, *, is_z_first=False):
    total = jax.nn.logsumexp(logits, -1)
    z_loss = total**2 if is_z_first else None
    loss = total - jnp.take_along_axis(logits, LABELS[..., None], -1)[..., 0]
    return loss + 0.1 * (z_loss if is_z_first else total**2)


def with_z_loss(loss):
    def run(logits):
        mean_loss = loss(logits).mean()
        z_loss = jnp.square(jax.nn.logsumexp(logits, -1)).mean()
        return mean_loss + 0.1 * z_loss, z_loss

    return run


def doubled(x):
    return x.repeat(2, 1).repeat(2, 2)


def half(*arrays):
    return tuple(array.astype(jnp.bfloat16) for array in arrays)


def in_float32(x, w):
    return w * rms(x.astype(jnp.float32)).astype(x.dtype)


integer_loss = optax.softmax_cross_entropy_with_integer_labels
dpa = jax.nn.dot_product_attention
FEW = K[:, :, :2], V[:, :, :2]
SCALE = normal(2, 1, 16, seed=3)

# Name: (the kernels that it becomes, the function, its arguments).
RAISED = {
    "rms, rsqrt": ("rms_norm", lambda x, w: rms(x) * w, (X, W)),
    "rms, scale first": ("rms_norm", lambda x, w: w * x / jnp.sqrt(1e-3 + mean(x * x)), (X, W)),
    "rms, 1 + scale": ("rms_norm", lambda x, w: (1 + w) * rms(x), (X, W)),
    "rms, a power": ("rms_norm", lambda x: ((x**2.0).mean(-1) + 0.1)[..., None] ** -0.5 * x, (X,)),
    "rms, a sum": ("rms_norm", lambda x: 1 / jnp.sqrt((x * x).sum() * (1 / 16)) * x, (W,)),
    "L2": ("rms_norm", lambda x: x * lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-3), (X,)),
    "L2, linalg": ("rms_norm", lambda x, w: x / jnp.linalg.norm(x, 2, -1, True) * w, (X, W)),
    "rms, in float32": ("rms_norm", in_float32, half(X, W)),
    "rms of rms": ("rms_norm rms_norm", lambda x, w: rms(rms(x) * w) * w, (X, W)),
    "rms, jitted": ("rms_norm", lambda x, w: jax.jit(rms)(x) * w, (X, W)),
    "layer": ("layer_norm", lambda x, w, b: b + layer(x) * w, (X, W, B)),
    "layer, jnp.var": (
        "layer_norm",
        lambda x: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 0.1),
        (X,),
    ),
    "layer, standardize": ("layer_norm", jax.nn.standardize, (X,)),
    "group": ("group_norm", lambda x, w: group(x) * w, (IMAGE, W[:8])),
    "Linen RMSNorm": ("rms_norm", *linen(nn.RMSNorm(), X)),
    "Linen LayerNorm": ("layer_norm", *linen(nn.LayerNorm(), X)),
    "Linen, no bias": ("layer_norm", *linen(nn.LayerNorm(use_bias=False), X)),
    "Linen, no scale": ("layer_norm", *linen(nn.LayerNorm(use_scale=False), X)),
    "Linen, two passes": ("layer_norm", *linen(nn.LayerNorm(use_fast_variance=False), X)),
    "Linen, bfloat16": ("layer_norm", *linen(nn.LayerNorm(dtype=jnp.bfloat16), *half(X))),
    "Linen, feature_axes": ("layer_norm", *linen(nn.LayerNorm(feature_axes=(1, 2)), X)),
    "Linen, two axes": ("layer_norm", *linen(nn.LayerNorm(reduction_axes=(-2, -1)), X)),
    "Linen GroupNorm": ("group_norm", *linen(nn.GroupNorm(2), IMAGE)),
    "Linen InstanceNorm": ("group_norm", *linen(nn.InstanceNorm(), IMAGE)),
    "Linen, one group": ("group_norm", *linen(nn.GroupNorm(1, use_fast_variance=False), IMAGE)),
    "Linen, groups of one": ("group_norm", *linen(nn.GroupNorm(None, group_size=1), X[:1])),
    "Linen, no batch": ("group_norm", *linen(nn.GroupNorm(2, reduction_axes=(0, 1, 2)), IMAGE[0])),
    "Linen, two batch axes": ("group_norm", *linen(nn.GroupNorm(2, reduction_axes=(2, 3)), IMAGE)),
    "group, NCHW": ("layer_norm", lambda x: layer(x.reshape(2, 2, -1)).reshape(x.shape), (IMAGE,)),
    **{
        f"group, {act}": ("group_norm", lambda x, act=act: getattr(nn, act)(group(x)), (IMAGE,))
        for act in ("silu", "relu", "gelu")
    },
    "pre-norm block": ("fused_residual_rms_norm", pre_norm, (X, X[::-1], W)),
    "post-norm": ("fused_residual_ln", lambda x, y: layer(x + y), (X, X[::-1])),
    "sum read first": (
        "fused_residual_ln",
        lambda x, y: layer(s := x + y) * jnp.cos(s).mean((0, 1)),
        (X, X[::-1]),
    ),
    "modulation": ("ada_layer_norm", lambda x, s, t: layer(x) * (1 + s) + t, (X, SCALE, -SCALE)),
    "weights and modulation": (
        "ada_layer_norm",
        lambda x, w, s: (rms(x) * w + w) * (1 + s),
        (X, W, SCALE),
    ),
    "epilogue": ("layer_norm", lambda x, y: jax.nn.gelu(layer(x)) * y, (X, X[::-1])),
    "swiglu": ("fused_swiglu", lambda a, b: jax.nn.silu(a) * b, (X, X[::-1])),
    "swiglu, reversed": ("fused_swiglu", lambda a, b: b * a * jax.nn.sigmoid(a), (X, X[::-1])),
    "swiglu, exp": ("fused_swiglu", lambda a, b: a / (1 + jnp.exp(-a)) * b, (X, X[::-1])),
    "GLU": ("elementwise_region", lambda a, b: a * jax.nn.sigmoid(b) * 2, (X, X[::-1])),
    "GeGLU": ("elementwise_region", lambda x: x[..., :8] * jax.nn.gelu(x[..., 8:]), (X,)),
    "a stopped gate, which is no swiglu": (
        "elementwise_region",
        lambda a: a * stop_gradient(nn.sigmoid(a)) * a[::-1],
        (X,),
    ),
    "prologue": ("rms_norm", lambda x, w: rms(jnp.tanh(x * w)), (X, W)),
    "repeat": ("resize_nearest_2x", doubled, (IMAGE,)),
    "repeat, NCHW": ("resize_nearest_2x", lambda x: x.repeat(2, 3).repeat(2, 2), (IMAGE,)),
    "image.resize": (
        "resize_nearest_2x",
        lambda x: jax.image.resize(x, (2, 8, 12, 8), "nearest"),
        (IMAGE,),
    ),
    "resize, then norm": ("resize_nearest_2x group_norm", lambda x: group(doubled(x)), (IMAGE,)),
    "two resizes": ("transform_region", lambda x: doubled(doubled(x)), (IMAGE,)),
    "jax.nn": ("attention", dpa, (Q, K, V)),
    "jax.nn, causal, grouped": ("attention", lambda *a: dpa(*a, is_causal=True), (Q, *FEW)),
    "jax.nn, bfloat16": ("attention", lambda *a: dpa(*a, is_causal=True), half(Q, K, V)),
    "jax.nn, one key head": ("attention", dpa, (Q[0], K[0, :5, :1], V[0, :5, :1])),
    "jax.nn, one query": ("attention", dpa, (Q[:, :1], *FEW)),
    "jax.nn, everything": (
        "attention",
        lambda *a: dpa(*a, MASK, local_window_size=(2, 1), key_value_seq_lengths=np.array([6, 4])),
        (Q, *FEW, normal(1, 4, 6, 6)),
    ),
    "Flax": ("attention", lambda *a: nn.dot_product_attention(*a, mask=MASK * 1.0), (Q, K, V)),
    "Linen layer": (
        "attention",
        *linen(nn.MultiHeadAttention(2, use_bias=False), X / 8, mask=CAUSAL),
    ),
    "einsum": ("attention", *attention()),
    "einsum, causal": ("attention", *attention(lambda s: jnp.where(CAUSAL, s, -jnp.inf))),
    "einsum, mask == 0": ("attention", *attention(lambda s: jnp.where(MASK * 1 == 0, -1e9, s))),
    "einsum, bfloat16 fill": (
        "attention",
        lambda q, k: jax.nn.softmax(jnp.where(CAUSAL, q @ k.T, -1e4)) @ k,
        half(X[0] / 4, X[1]),
    ),
    "einsum, a slope and a fill": (
        "attention",
        *attention(lambda s: jnp.where(CAUSAL, s + np.arange(6.0), -1e4)),
    ),
    "einsum, capped": ("attention", *attention(lambda s: 2 * jnp.tanh(s / 2) - CAUSAL * 3.0)),
    "einsum, own softmax": ("attention", *attention(softmax=own_softmax)),
    "einsum, where": ("attention", *attention(softmax=lambda s: jax.nn.softmax(s, where=MASK))),
    "einsum, where causal": (
        "attention",
        *attention(softmax=lambda s: nn.softmax(s, where=CAUSAL)),
    ),
    "einsum, learnt scale": (
        "attention",
        lambda q, k, v, t: attend(q, k, v, lambda s: s * t),
        (Q, K, V, normal(4, 1, 1)),
    ),
    "sinks, joined": ("attention", *with_sinks(joined_sinks, CAUSAL)),
    "sinks, added": ("attention", *with_sinks(added_sinks, MASK)),
    "sinks of 0": ("attention", *attention(softmax=softmax_1)),
    "heads first": ("attention", heads_first, (Q, *FEW)),
    "one head": ("attention", lambda q, k: jax.nn.softmax(q @ k.T) @ k, (X[0] / 4, X[1, :5])),
    "optax": (INTEGER, lambda x: integer_loss(x, LABELS), (X,)),
    "optax, one row": (INTEGER, lambda x: integer_loss(x, LABELS[:1]), (X[:1],)),
    "optax, label -1": (INTEGER, lambda x: integer_loss(x, LABELS - 1), (X,)),
    "optax, uint8": (INTEGER, lambda x: integer_loss(x, LABELS.astype("u1")), (X,)),
    "optax, soft": ("softmax_cross_entropy", optax.softmax_cross_entropy, (X, abs(X))),
    "one-hot": (
        INTEGER,
        lambda x: optax.softmax_cross_entropy(x, jax.nn.one_hot(LABELS * 2 - 1, 16)),
        (X,),
    ),
    "log_softmax": (INTEGER, picked, (X,)),
    "log_softmax, clipped": (INTEGER, lambda x: picked(x, LABELS * 3, mode="clip"), (X,)),
    "arange": (INTEGER, lambda x: jax.nn.log_softmax(x)[jnp.arange(6), LABELS[1] - 1], (X[0],)),
    "arange, two axes": (
        INTEGER,
        lambda x: nn.logsumexp(x, -1) - x[jnp.arange(2)[:, None], np.arange(6), LABELS],
        (X,),
    ),
    "smoothed": (INTEGER, lambda x: smoothed(x, LABELS * 2 - 1), (X,)),
    "on and off values": (
        INTEGER,
        lambda x: (
            jnp.where(LABELS[..., None] == jnp.arange(16), 0.9, 0.02) * nn.log_softmax(x)
        ).sum(),
        (X,),
    ),
    "mixed with the mean": (INTEGER, mixed, (X,)),
    "mixed, by arange": (
        INTEGER,
        lambda x: mixed(x, lambda p: p[jnp.arange(6), 4 * LABELS[0]]),
        (X[0],),
    ),
    "z-loss, shared": (INTEGER, shared_z_loss, (X,)),
    "z-loss, shared and first": (
        LINEAR,
        lambda x, w: shared_z_loss(x @ w, is_z_first=True),
        (X, HEAD),
    ),
    "z-loss beside optax": (
        LINEAR,
        lambda x, w: with_z_loss(lambda z: integer_loss(z, LABELS))(x @ w),
        (X, HEAD),
    ),
    "smoothed, with a z-loss": (LINEAR, lambda x, w: with_z_loss(smoothed)(x @ w), (X, HEAD)),
    "projection": (LINEAR, lambda x, w: integer_loss(x @ w, LABELS), (X, HEAD)),
    "tied, with a bias": (LINEAR, lambda x, e, b: picked(x @ e.T + b), (X, HEAD.T, B[:10])),
    "shifted": (LINEAR, lambda x, w: picked((x @ w)[:, :-1], LABELS[:, 1:]), (X, HEAD)),
    "capped and shifted": (
        LINEAR,
        lambda x, w: integer_loss((3 * jnp.tanh(x @ w / 3))[:, :-1], LABELS[:, 1:]),
        (X, HEAD),
    ),
}


def _with_rstd(x):
    rstd = lax.rsqrt(mean(x**2) + 1e-3)
    return x * rstd + rstd


def _with_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v) * weights.max()


def _rms_with(radicand):
    return lambda x: x * lax.rsqrt(radicand(x)), (X,)


def _stopped_and_reused(x):
    variance = stop_gradient(mean(x**2)) + 1
    return x / jnp.sqrt(variance) * variance


SQUARE = X[:, :, :6]

# Name: (words of the near miss, or None if there is to be none; the function, its arguments).
LEFT_ALONE = {
    "another axis": ("axes [1]", *_rms_with(lambda x: mean(x**2, 1) + 1e-3)),
    "two axes": ("axes [0, 2]", *_rms_with(lambda x: mean(x**2, (0, 2)) + 1e-3)),
    "no keepdims": ("not those of", lambda x: x * lax.rsqrt((x**2).mean(-1) + 1), (SQUARE[0],)),
    "unbiased": ("by 15", lambda x: (x - mean(x)) / x.std(-1, ddof=1, keepdims=True), (X,)),
    "epsilon outside": ("outside", lambda x: x / (jnp.sqrt(mean(x**2)) + 0.1), (X,)),
    "epsilon inside": ("inside the mean", *_rms_with(lambda x: mean(x**2 + 0.1))),
    "epsilon as a floor": ("not a variance", *_rms_with(lambda x: jnp.maximum(mean(x**2), 1))),
    "epsilon varies": ("not a constant", lambda x, e: x / jnp.sqrt(mean(x**2) + e**2), (X, W)),
    "stopped variance": ("stop_gradient", *_rms_with(lambda x: stop_gradient(mean(x**2)) + 1)),
    "stopped rstd": ("stop_gradient", lambda x: x * stop_gradient(lax.rsqrt(mean(x**2))), (X,)),
    "stopped and reused": ("used elsewhere", _stopped_and_reused, (X,)),
    "stopped gate, twice": (
        "stop_gradient",
        lambda a: a * (g := stop_gradient(nn.sigmoid(a))) * g,
        (X,),
    ),
    "stopped input": ("not those of", *_rms_with(lambda x: mean(stop_gradient(x) ** 2) + 1)),
    "stopped mean": ("stop_gradient", lambda x: rms(x - stop_gradient(mean(x))), (X,)),
    "another's mean": ("own mean", lambda x, y: rms(x - mean(y)), (X, X[::-1])),
    "another's variance": ("not those of", lambda x, y: x / jnp.sqrt(mean(y**2)), (X, X[::-1])),
    "not centred": ("not those of", lambda x: x / jnp.sqrt(x.var(-1, keepdims=True)), (X,)),
    "rstd is read": ("used elsewhere", _with_rstd, (X,)),
    "rounded": ("rounds to", *_rms_with(lambda x: mean(x**2).astype("f2").astype("f4") + 1)),
    "times the root": (None, lambda x: x * jnp.sqrt(mean(x**2) + 1e-3), (X,)),
    "fourth powers": (None, *_rms_with(lambda x: mean(x**4) + 1e-3)),
    "masked LayerNorm": ("masked", *linen(nn.LayerNorm(), X, mask=X > -1)),
    "masked RMSNorm": ("masked", *linen(nn.RMSNorm(), X, mask=X > -1)),
    "masked GroupNorm": (
        "masked",
        *linen(nn.GroupNorm(2, use_fast_variance=False), X, mask=X > -1),
    ),
    "groups of some pixels": ("axes [1, 4]", *linen(nn.GroupNorm(2, reduction_axes=(1, 3)), IMAGE)),
    "an affine gate": (None, lambda a, b: (2 * a + 1) * b, (X, X[::-1])),
    "an activation of both": (None, lambda a, b: jnp.tanh(a + b) * b, (X, X[::-1])),
    "a gate for each row": (None, lambda a, b: jnp.tanh(a) * b, (X[..., :1], X)),
    "plain chain": (None, lambda x: jnp.tanh(x * 2 + 1) * x, (X,)),
    "tile": (None, lambda x: jnp.tile(x, (1, 2, 2, 1)), (IMAGE,)),
    "one axis doubled": (None, lambda x: x.repeat(2, 1), (IMAGE,)),
    "bilinear": (None, lambda x: jax.image.resize(x, (2, 8, 12, 8), "linear"), (IMAGE,)),
    "softmax over queries": ("not over", *attention(softmax=lambda s: jax.nn.softmax(s, 2))),
    "a mild fill": ("fills", *attention(lambda s: jnp.where(MASK, s, -5.0))),
    "two fills": (
        "different values",
        *attention(lambda s: jnp.where(MASK, jnp.where(CAUSAL, s, -1e9), -1e12)),
    ),
    "a factor for each key": (
        "each key",
        *attention(softmax=lambda s: nn.softmax(s) * X[0, 0, :6]),
    ),
    "squared weights": ("integer_pow after", *attention(softmax=lambda s: nn.softmax(s) ** 2)),
    "clipped scores": ("min before", *attention(lambda s: jnp.minimum(s, 1.0))),
    "mixed heads": (
        "cumsum before",
        *attention(lambda s: jnp.cumsum(s, 1)),
    ),
    "where, and a mask": (
        "beside the `where`",
        *attention(
            lambda s: jnp.where(MASK, s, -1e9), softmax=lambda s: nn.softmax(s, where=CAUSAL)
        ),
    ),
    "stopped scores": ("stop_gradient", *attention(stop_gradient)),
    "weights are read": ("used elsewhere", _with_weights, (Q, K, V)),
    "loss over rows": (
        "last axis",
        lambda x: jnp.take_along_axis(jax.nn.log_softmax(x, 1), LABELS[..., None], -1),
        (X,),
    ),
    "rows reversed": (None, lambda x: nn.log_softmax(x)[jnp.arange(6)[::-1], LABELS[0]], (X[0],)),
    "one row, six times": (None, lambda x: nn.log_softmax(x)[np.zeros(6, int), LABELS[0]], (X[0],)),
    "another's logsumexp": (
        None,
        lambda x, y: (
            jax.nn.logsumexp(y, -1) - jnp.take_along_axis(x, LABELS[..., None], -1)[..., 0]
        ),
        (X, X[::-1]),
    ),
}
