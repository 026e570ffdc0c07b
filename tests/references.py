"""The textbook formula of each op, under the op's name. They take NumPy or JAX arrays."""

import math

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax, nn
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
    z = _activated(z, activation)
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
    top = (scores if xp is np else lax.stop_gradient(scores)).max(-1, keepdims=True)
    weights = xp.exp(scores - top)
    weights = weights / weights.sum(-1, keepdims=True)
    if query_seq_lengths is not None:
        weights = weights * (row < each_sequence(query_seq_lengths))
    return (weights @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def linear_cross_entropy(hidden, kernel, labels, *, bias=None, logit_softcap=None):
    logits = hidden @ kernel + (0 if bias is None else bias)
    if logit_softcap:
        logits = logit_softcap * _xp(logits).tanh(logits / logit_softcap)
    return softmax_cross_entropy_with_integer_labels(logits, labels)


def _activated(z, name):
    xp = _xp(z)
    erf = scipy.special.erf if xp is np else lax.erf
    return {
        None: lambda: z,
        "relu": lambda: z * (z > 0),
        "tanh": lambda: xp.tanh(z),
        "silu": lambda: z * _sigmoid(z),
        "gelu": lambda: z / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
        "gelu_exact": lambda: z / 2 * (1 + erf(z / math.sqrt(2))),
    }[name]()


def _sigmoid(z):
    return scipy.special.expit(z) if _xp(z) is np else nn.sigmoid(z)


def gated_residual(x, y, gate):
    return x + gate * y


def fused_matmul_bias_act(x, kernel, bias=None, *, activation=None):
    return _activated(_affine(x @ kernel, None, bias), activation)


def fused_matmul_residual(x, kernel, residual):
    return x @ kernel + residual


def lora_matmul(x, kernel, a, b, *, scale=1.0):
    return x @ (kernel + scale * a @ b)


def grouped_matmul(x, kernel, experts):
    return _xp(x).einsum("mk,mkn->mn", x, kernel[experts])


def partitioned_conv(x, response, *, block=None):
    convolve = _xp(x).convolve
    return _xp(x).apply_along_axis(lambda row: convolve(row, response), -1, x)


def fused_conv_bias_act(
    x,
    kernel,
    bias=None,
    *,
    padding,
    strides=(1, 1),
    activation=None,
    kernel_dilation=(1, 1),
    feature_group_count=1,
    residual=0,
):
    xp, groups = _xp(x), feature_group_count
    x = xp.pad(x, [(0, 0), *np.maximum(padding, 0), (0, 0)])
    x = x[:, *(slice(max(-low, 0), min(high, 0) or None) for low, high in padding)]
    rows, columns = (
        np.arange(0, size - (taps - 1) * gap, step)[:, None] + np.arange(taps) * gap
        for size, taps, gap, step in zip(
            x.shape[1:3], kernel.shape[:2], kernel_dilation, strides, strict=True
        )
    )
    windows = x[:, rows][:, :, :, columns]
    windows = windows.reshape(*windows.shape[:-1], groups, -1)
    kernel = kernel.reshape(*kernel.shape[:3], groups, -1)
    y = xp.einsum("byixjgc,ijcgo->byxgo", windows, kernel, optimize=True)
    return _activated(_affine(y.reshape(*y.shape[:3], -1), None, bias) + residual, activation)


def fused_attention_block(
    x, qkv_kernel, out_kernel, mask=None, qkv_bias=None, out_bias=None, **options
):
    parts = _xp(x).split(_affine(x @ qkv_kernel, None, qkv_bias), 3, -1)
    query, key, value = (part.reshape(*x.shape[:2], options["num_heads"], -1) for part in parts)
    if theta := options.get("rope_theta"):
        query, key = rope(query, theta=theta), rope(key, theta=theta)
    mask = None if mask is None else mask[:, None, None]
    mixed = dot_product_attention(query, key, value, None, mask, is_causal=options.get("is_causal"))
    return _affine(mixed.reshape(*x.shape[:2], -1) @ out_kernel, None, out_bias)


def fused_transformer_layer(x, *weights, mask=None, epsilon, activation="gelu", **options):
    qkv, qkv_bias, out, out_bias, scale1, bias1, up, up_bias, down, down_bias, *norm = weights
    x = x + fused_attention_block(x, qkv, out, mask, qkv_bias, out_bias, **options)
    x = layer_norm(x, scale1, bias1, epsilon=epsilon[0])
    x = x + _activated(x @ up + up_bias, activation) @ down + down_bias
    return layer_norm(x, *norm, epsilon=epsilon[1])


def _steps(step, state, *sequences, reverse=False):
    """A recurrence along axis 1, whose step gives the output and the next state."""
    if _xp(sequences[0]) is jnp:
        inputs = [jnp.swapaxes(sequence, 0, 1) for sequence in sequences]
        state, y = lax.scan(lambda s, x: step(s, *x)[::-1], state, inputs, reverse=reverse)
        return y.swapaxes(0, 1), state
    outputs, order = [], slice(None, None, -1 if reverse else 1)
    for time in range(sequences[0].shape[1])[order]:
        y, state = step(state, *(sequence[:, time] for sequence in sequences))
        outputs.append(y)
    return np.stack(outputs[order], 1), state


def _or_zeros(state, *shape):
    return np.zeros(shape) if state is None else state


def selective_scan(x, dt, a, b, c, *, initial_state=None, segment_ids=None):
    def step(h, x, dt, b, c, goes_on):
        h = _xp(x).exp(dt[..., None] * a) * h * goes_on[:, None, None]
        h = h + (dt * x)[..., None] * b[:, None]
        return (h * c[:, None]).sum(-1), h

    ids = np.zeros(x.shape[:2]) if segment_ids is None else segment_ids
    goes_on = np.diff(ids, prepend=ids[:, :1]) == 0
    return _steps(step, _or_zeros(initial_state, len(x), *a.shape), x, dt, b, c, goes_on)


def mamba2(x, dt, a, b, c, *, initial_state=None):
    def step(s, x, dt, b, c):
        s = _xp(x).exp(dt * a)[..., None, None] * s + (dt[..., None] * x)[..., None] * b[:, :, None]
        return (s * c[:, :, None]).sum(-1), s

    b, c = (array.repeat(len(a) // array.shape[2], 2) for array in (b, c))
    return _steps(step, _or_zeros(initial_state, len(x), *x.shape[2:], b.shape[-1]), x, dt, b, c)


def gated_delta_net(query, key, value, g, beta, *, initial_state=None):
    def step(s, q, k, v, g, beta):
        s = s * _xp(q).exp(g).reshape(*beta.shape, -1, 1)
        error = v - (s * k[..., None]).sum(-2)
        s = s + beta[..., None, None] * k[..., None] * error[..., None, :]
        return (s * q[..., None]).sum(-2) / math.sqrt(q.shape[-1]), s

    state = _or_zeros(initial_state, len(key), *key.shape[2:], value.shape[-1])
    return _steps(step, state, query, key, value, g, beta)


def lstm(x, input_kernel, recurrent_kernel, bias=None, *, initial_state=None, reverse=False):
    def step(state, x):
        xp, (c, h) = _xp(x), state
        i, f, g, o = xp.split(_affine(x @ input_kernel + h @ recurrent_kernel, None, bias), 4, -1)
        c = _sigmoid(f) * c + _sigmoid(i) * xp.tanh(g)
        h = _sigmoid(o) * xp.tanh(c)
        return h, (c, h)

    state = initial_state or (np.zeros((len(x), len(recurrent_kernel))),) * 2
    return _steps(step, state, x, reverse=reverse)


def gru(x, input_kernel, recurrent_kernel, bias=None, recurrent_bias=None, **options):
    def step(h, x):
        u = _xp(x).split(_affine(x @ input_kernel, None, bias), 3, -1)
        v = _xp(x).split(_affine(h @ recurrent_kernel, None, recurrent_bias), 3, -1)
        r, z = _sigmoid(u[0] + v[0]), _sigmoid(u[1] + v[1])
        return (z * h + (1 - z) * _xp(x).tanh(u[2] + r * v[2]),) * 2

    state = _or_zeros(options.pop("initial_state", None), len(x), len(recurrent_kernel))
    return _steps(step, state, x, **options)


def rnn(x, input_kernel, recurrent_kernel, bias=None, *, activation="tanh", **options):
    def step(h, x):
        z = _affine(x @ input_kernel + h @ recurrent_kernel, None, bias)
        return (_activated(z, activation),) * 2

    state = _or_zeros(options.pop("initial_state", None), len(x), len(recurrent_kernel))
    return _steps(step, state, x, **options)
