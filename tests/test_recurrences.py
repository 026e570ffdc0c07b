"""Scans and recurrent layers: states, strong decay, packing, and agreement with Flax's cells."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from flax import linen as nn
from support import (
    assert_close,
    assert_same_function,
    in_float64,
    like,
    normal,
    on_backend,
    param,
    run_once,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs import SPECS


def operands(name, steps, decay=2.0):
    """The sequences, and a function of them and of an op."""
    g = -decay * abs(normal(2, steps, 2, seed=1))
    x, b, c = (normal(2, steps, 2, 4, seed=seed) for seed in range(3))
    if name == "gated_delta_net":
        sequences = x, b / np.linalg.norm(b, axis=-1, keepdims=True), c, g, np.cos(g) ** 2
        return sequences, lambda op, *s, **options: op(*s, **options)
    if name == "selective_scan":
        x, b, c = x[..., 0], b[:, :, 0], c[:, :, 0]
    a = -np.ones((2, 4) if name == "selective_scan" else 2, "f4")
    return (x, -g, b, c), lambda op, *s, **options: op(*s[:2], a, *s[2:], **options)


SCANS = ["selective_scan", "mamba2", "gated_delta_net"]


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("decay", [2.0, param(0.01, extended=True), param(60.0, extended=True)])
def test_512_steps_of_decay(name, decay):
    sequences, call = operands(name, 512, decay)
    ours, plain = (lambda *s, m=m: call(getattr(m, name), *s) for m in (rlx, references))
    args = like(jax.eval_shape(ours, *sequences)), *sequences
    assert_close(
        run_once(with_gradients(ours), *args), in_float64(with_gradients(plain), *args), 1e-4
    )


@pytest.mark.parametrize("name", SCANS)
def test_two_halves_through_the_state(name):
    sequences, call = operands(name, 8)

    def in_halves(*s):
        first, state = call(getattr(rlx, name), *(a[:, :4] for a in s))
        _, state = call(getattr(rlx, name), *(a[:, :0] for a in s), initial_state=state)
        second, state = call(getattr(rlx, name), *(a[:, 4:] for a in s), initial_state=state)
        return jnp.concatenate([first, second], 1), state

    args = like(jax.eval_shape(in_halves, *sequences)), *sequences
    want = in_float64(with_gradients(lambda *s: call(getattr(references, name), *s)), *args)
    assert_close(run_once(with_gradients(in_halves), *args), want, 2e-5)


@pytest.mark.parametrize(("steps", "beta"), [(100, 1.0), (19, 1.95)])
def test_the_same_key_at_every_step(steps, beta):
    """The triangular system is then all `beta`, and its powers grow like binomial coefficients."""
    (query, key, value, g, _), _ = operands("gated_delta_net", steps, 0.0)
    args = query, np.broadcast_to(key[:, :1], key.shape), value, g, np.full_like(g, beta)
    assert_close(run_once(rlx.gated_delta_net, *args), references.gated_delta_net(*widen(args)))


@pytest.mark.parametrize("backend", ["common", "triton", "mosaic_tpu"])
def test_a_nan_stays_in_its_own_packed_sequence(backend):
    (x, *others), call = operands("selective_scan", 40)
    ids = np.arange(40) // [[25], [40]]
    want, _ = call(references.selective_scan, *widen([x, *others]), segment_ids=ids)
    x[0, 3] = np.nan
    with on_backend(backend):
        y, _ = run_once(lambda *s: call(rlx.selective_scan, *s, segment_ids=ids), x, *others)
    assert_close([y[0, 25:], y[1]], [want[0, 25:], want[1]])


def test_a_rate_of_minus_infinity_forgets_at_once():
    (x, dt, b, c), _ = operands("selective_scan", 40)
    args = x, dt, np.full((2, 4), -np.inf, "f4"), b, c
    assert_close(run_once(rlx.selective_scan, *args), references.selective_scan(*widen(args)))


def test_the_scan_keeps_few_states():
    shapes = [(1, 4096, 64)] * 2 + [(64, 16)] + [(1, 4096, 16)] * 2
    gradient = jax.grad(lambda *s: rlx.selective_scan(*s)[0].sum(), range(5))
    compiled = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(s, "f4") for s in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 4096 * 64 * 16 / 6


@pytest.mark.parametrize("name", [*SCANS, "lstm", "gru", "rnn"])
def test_a_state_is_wide_unless_it_is_given(name):
    case, seen = SPECS[name].cases["small"], []

    def spy(*args, initial_state):
        for given in (None, initial_state):
            y, state = getattr(rlx, name)(*args, initial_state=given)
            seen.append((y.dtype, jax.tree.leaves(state)[0].dtype))
        return y

    jax.eval_shape(case.adapt(spy), *case.operands("bfloat16"))
    assert seen == [("bfloat16", "float32"), ("bfloat16", "bfloat16")]


def joined(cell, side, leaf, gates):
    zeros = jnp.zeros(6)
    return jnp.concatenate([cell[side + gate].get(leaf, zeros) for gate in gates], -1)


@pytest.mark.parametrize(
    ("name", "cell", "gates", "biases"),
    [
        ("lstm", nn.LSTMCell, "ifgo", "h"),
        ("gru", nn.GRUCell, "rzn", "ih"),
        ("rnn", nn.SimpleCell, [""], "i"),
    ],
)
def test_both_directions_agree_with_flax(name, cell, gates, biases):
    model, x = (
        nn.Bidirectional(nn.RNN(cell(6)), nn.RNN(cell(6)), return_carry=True),
        normal(3, 7, 5),
    )
    variables = jax.tree.map(
        lambda w: w / 2, like(jax.eval_shape(model.init, jax.random.key(0), x))
    )

    lengths = np.array([7, 1, 4])

    def stock(variables, x):
        states, y = model.apply(variables, x, seq_lengths=lengths)
        # Flax leaves whatever it computed in the padding.
        y = jnp.where(np.arange(7)[:, None] < lengths[:, None, None], y, 0)
        return y, jax.tree.map(lambda *parts: jnp.stack(parts), *states)

    def ours(variables, x):
        cells = [variables["params"][f"{way}_rnn"]["cell"] for way in ("forward", "backward")]
        leaves = [("i", "kernel"), ("h", "kernel"), *((side, "bias") for side in biases)]
        weights = (jnp.stack([joined(c, *leaf, gates) for c in cells]) for leaf in leaves)
        return getattr(rlx, name)(x, *weights, bidirectional=True, seq_lengths=lengths)

    assert_same_function(ours, stock, variables, x)


def test_no_steps_leave_the_state():
    x, h = normal(2, 0, 3), normal(2, 4)
    y, state = rlx.gru(x, normal(3, 12), normal(4, 12), initial_state=h)
    assert y.shape == (2, 0, 4)
    np.testing.assert_array_equal(state, h)


@pytest.mark.parametrize("backend", ["common", "llvm"])
@pytest.mark.parametrize("name", SCANS[1:])
def test_a_nan_spoils_no_other_segment_nor_its_gradients(name, backend):
    sequences, call = operands(name, 70)
    ids = np.arange(70) // [[25], [70]]
    ours, plain = (
        with_gradients(lambda *s, m=m: call(getattr(m, name), *s, segment_ids=ids)[0])
        for m in (rlx, references)
    )
    args = [np.array(a, "f4") for a in (like(sequences[0]), *sequences)]
    want = in_float64(plain, *args)
    args[3][0, 30, 1, 2] = args[0][0, 40, 0, 0] = np.nan  # An operand, and a cotangent.
    with on_backend(backend):
        got = run_once(ours, *args)
    is_clean = ids != 1
    assert_close(*(jax.tree.map(lambda a: np.asarray(a)[is_clean], r) for r in (got, want)), 1e-4)
    assert np.isnan(got[0][0, 30:50, 1]).any(-1).all()
    assert np.isfinite(got[0][0, :30]).all()


@pytest.mark.parametrize("name", SCANS[1:])
def test_decoding_a_step_at_a_time(name):
    sequences, call = operands(name, 3)

    def decode(*s):
        state, outputs = None, []
        for t in range(3):
            y, state = call(getattr(rlx, name), *(a[:, t : t + 1] for a in s), initial_state=state)
            outputs.append(y)
        return jnp.concatenate(outputs, 1), state

    assert_close(run_once(decode, *sequences), call(getattr(references, name), *widen(sequences)))


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_may_hold_nan(reverse):
    x = np.float32([[[1], [2]]])
    ones = np.ones((1, 4), "f4"), np.ones((1, 4), "f4"), np.ones(4, "f4")

    def padded(x, *weights):
        x = jnp.pad(x, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
        y, state = rlx.lstm(x, *weights, reverse=reverse, seq_lengths=np.array([2]))
        return y[:, :2], state

    assert_same_function(padded, functools.partial(rlx.lstm, reverse=reverse), x, *ones)
    if not reverse:
        assert float(padded(x, *ones[:2])[1][1][0, 0]) == pytest.approx(0.8112, abs=1e-4)


def test_a_length_of_zero_leaves_the_state():
    x, h, weights = normal(2, 3, 3), normal(2, 4), (normal(3, 12), normal(4, 12))
    y, state = rlx.gru(x, *weights, initial_state=h, seq_lengths=np.uint8([0, 9]))
    assert not y[0].any()
    np.testing.assert_array_equal(state[0], h[0])
    assert_close(y[1], references.gru(*widen([x, *weights]), initial_state=widen(h))[0][1])
