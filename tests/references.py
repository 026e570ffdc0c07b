"""The textbook formula of each op, under the op's name. They take NumPy or JAX arrays."""

import math

import jax.numpy as jnp
import numpy as np
from splat_reference import gaussian_splat_prepare as gaussian_splat_prepare
from splat_reference import gaussian_splat_rasterize as gaussian_splat_rasterize
from splat_reference import gaussian_splat_render as gaussian_splat_render


def _xp(x):
    return np if isinstance(x, np.ndarray) else jnp


def _affine(y, scale, bias):
    return y * (1 if scale is None else scale) + (0 if bias is None else bias)


def rms_norm(x, scale=None, bias=None, *, epsilon=1e-6, scale_offset=0.0):
    y = x / _xp(x).sqrt((x * x).mean(-1, keepdims=True) + epsilon)
    return _affine(y, None if scale is None else scale + scale_offset, bias)


def layer_norm(x, scale=None, bias=None, *, epsilon=1e-6):
    return rms_norm(x - x.mean(-1, keepdims=True), scale, bias, epsilon=epsilon)


def group_norm(
    x, scale=None, bias=None, *, num_groups=32, epsilon=1e-6, activation=None, channel_axis=-1
):
    xp = _xp(x)
    first = xp.moveaxis(x, channel_axis, 1)
    y = layer_norm(first.reshape(len(x), num_groups, -1), epsilon=epsilon).reshape(first.shape)
    z = _affine(xp.moveaxis(y, 1, -1), scale, bias)
    if activation == "silu":
        z = z / (1 + xp.exp(-z))
    elif activation == "relu":
        z = z * (z > 0)
    elif activation == "gelu":
        z = z / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
    return xp.moveaxis(z, -1, channel_axis)


def resize_nearest_2x(x, *, channel_axis=-1):
    for axis in {1, 2, 3} - {channel_axis % 4}:
        x = x.repeat(2, axis)
    return x


def fft(x, axis=-1, *, inverse=False):
    xp, count = _xp(x), x.shape[axis] // 2
    turns = np.outer(*[np.arange(count)] * 2) / count
    real, imaginary = xp.split(xp.moveaxis(x, axis, -1), 2, -1)
    z = (real + 1j * imaginary) @ np.exp((2j if inverse else -2j) * np.pi * turns)
    return xp.moveaxis(xp.concatenate([z.real, z.imag], -1), -1, axis)


def reduce(x, op, axis, *, keepdims=False):
    return getattr(_xp(x), op)(x, axis, keepdims=keepdims)


def residual_rms_norm(x, residual, scale=None, bias=None, *, epsilon=1e-6):
    return rms_norm(x + residual, scale, bias, epsilon=epsilon), x + residual


def residual_layer_norm(x, residual, scale=None, bias=None, *, epsilon=1e-6):
    return layer_norm(x + residual, scale, bias, epsilon=epsilon), x + residual


def ada_layer_norm(x, scale, shift, *, epsilon=1e-6, rms=False):
    return (rms_norm if rms else layer_norm)(x, epsilon=epsilon) * (1 + scale) + shift


def swiglu(gate, up):
    return gate / (1 + _xp(gate).exp(-gate)) * up


def rope(x, positions=None, *, theta=10000.0, frequencies=None, interleaved=False, rotary_dim=None):
    """Each pair is a complex number, multiplied by a phase."""
    xp, size = _xp(x), rotary_dim or x.shape[-1]
    if frequencies is None:
        frequencies = theta ** (-np.arange(0, size, 2) / size)
    positions = np.arange(x.shape[1]) if positions is None else positions
    count = len(frequencies)
    order = (
        np.arange(2 * count).reshape(count, 2).T.ravel() if interleaved else np.arange(2 * count)
    )
    z = x[..., order[:count]] + 1j * x[..., order[count:]]
    z = z * xp.exp(1j * positions[..., None, None] * frequencies)
    turned = xp.concatenate([z.real, z.imag], -1)[..., np.argsort(order)]
    return xp.concatenate([turned, x[..., 2 * count :]], -1)


def softmax_cross_entropy(logits, labels):
    xp = _xp(logits)
    return (labels * (xp.log(xp.exp(logits).sum(-1, keepdims=True)) - logits)).sum(-1)


def softmax_cross_entropy_with_integer_labels(logits, labels):
    return softmax_cross_entropy(logits, labels[..., None] == np.arange(logits.shape[-1]))


def dot_product_attention(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    query_offset=0,
    segment_ids=None,
    logit_softcap=None,
):
    xp, group = _xp(query), query.shape[2] // key.shape[2]
    key, value = key.repeat(group, 2), value.repeat(group, 2)
    scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if logit_softcap:
        scores = logit_softcap * xp.tanh(scores / logit_softcap)
    if bias is not None:
        scores = scores + bias

    def each_sequence(values):
        return np.reshape(values, (-1, 1, 1, 1))

    row, column = np.indices(scores.shape[2:])
    ahead = column - row - each_sequence(query_offset)
    seen = np.ones(scores.shape, bool) & (True if mask is None else mask)
    if is_causal:
        seen &= ahead <= 0
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        seen &= (-left <= ahead) & (ahead <= right)
    if key_value_seq_lengths is not None:
        seen &= column < each_sequence(key_value_seq_lengths)
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        seen &= of_queries[:, None, :, None] == of_keys[:, None, None, :]
    scores = xp.where(seen, scores, -1e300)
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    weights = weights / weights.sum(-1, keepdims=True)
    if query_seq_lengths is not None:
        weights = weights * (row < each_sequence(query_seq_lengths))
    return (weights @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def linear_cross_entropy(hidden, kernel, labels, *, bias=None, logit_softcap=None):
    logits = hidden @ kernel + (0 if bias is None else bias)
    if logit_softcap:
        logits = logit_softcap * _xp(logits).tanh(logits / logit_softcap)
    return softmax_cross_entropy_with_integer_labels(logits, labels)
