"""The scans that `fuse` raises to `selective_scan`, and those that it leaves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import PartitionSpec as P
from support import assert_same_function, normal, param, primitives_of, two_devices

import rlx_jax as rlx


def operands(batch, steps, channels, states, dtype="float32"):
    """Returns x, dt, a, b, c and an initial state."""
    x, dt = (normal(batch, steps, channels, seed=seed) for seed in (0, 1))
    b, c = (normal(batch, steps, states, seed=seed) for seed in (2, 3))
    a, h = -np.exp(normal(channels, states)), normal(batch, channels, states, seed=4)
    return [array.astype(jnp.dtype(dtype)) for array in (x, abs(dt) / 4, a, b, c, h)]


UNEVEN, EVEN = operands(2, 5, 6, 4), operands(3, 3, 3, 3)
"""With even sizes, a wrong axis still gives valid shapes."""


def decay(dt, a):
    return jnp.exp(dt[..., None] * a)


def drive(x, dt, b):
    return (dt * x)[..., None] * b[..., None, :]


def read(h, c):
    return jnp.einsum("...dn,...n->...d", h, c)


def rounded(array):
    return array.astype(jnp.bfloat16).astype(array.dtype)


def time_major(*sequences):
    return [sequence.swapaxes(0, 1) for sequence in sequences]


def scanned(step, **options):
    def f(x, dt, a, b, c, h):
        h, y = lax.scan(lambda h, s: step(h, a, *s), h, time_major(x, dt, b, c), **options)
        return h, jax.tree.map(lambda y: y.swapaxes(0, 1), y)

    return f


def stepwise(decay=decay, drive=drive, read=read, keep=lambda h: h, wrap=lambda f: f, **options):
    def step(h, a, x, dt, b, c):
        h = keep(decay(dt, a) * h + drive(x, dt, b))
        return h, read(h, c)

    return scanned(wrap(step), **options)


def minimal(change=lambda decays: decays, also=lambda decays: ()):
    def f(x, dt, a, b, c, h):
        decays = change(jnp.exp(jnp.einsum("bld,dn->bldn", dt, a)))
        drives = jnp.einsum("bld,bln,bld->bldn", dt, b, x)

        def step(h, inputs):
            h = inputs[0] * h + inputs[1]
            return h, jnp.einsum("bdn,bn->bd", h, inputs[2])

        _, y = lax.scan(step, jnp.zeros_like(h), time_major(decays, drives, c))
        return y.swapaxes(0, 1), also(decays)

    return f


def stacked(finish, stack=lambda before, after: after):
    def f(x, dt, a, b, c, h):
        def step(before, inputs):
            after = inputs[1] + before * inputs[0]
            return after, stack(before, after)

        return finish(*lax.scan(step, h, time_major(decay(dt, a), drive(x, dt, b))), c)

    return f


def read_all(h, states, c):
    return jnp.einsum("lbdn,bln->bld", states, c), h


def unbatched(x, dt, a, b, c, h):
    def step(h, inputs):
        x, dt, b, c = inputs
        h = jnp.exp(jnp.einsum("d,dn->dn", dt, a)) * h + jnp.einsum("d,n,d->dn", dt, b, x)
        return h, h @ c

    return lax.scan(step, h, (x, dt, b, c))


def channels_last(x, dt, a, b, c, h):
    def step(h, a, x, dt, b, c):
        h = b[..., None] * dt[:, None] * x[:, None] + h * jnp.exp(a.T * dt[:, None])
        return h, (c[..., None] * h).sum(1)

    return scanned(step)(x, dt, a, b, c, h.mT)


def with_skip(h, a, x, dt, b, c):
    h = decay(dt, a) * h + drive(x, dt, b)
    return h, x * dt + read(h, c)


def in_float32(x, dt, a, b, c, h):
    wide = (array.astype(jnp.float32) for array in (x, dt, a, b, c, h))
    return stepwise()(*wide)[1].astype(x.dtype)


def block(x, dt, a, b, c, h):
    x, dt = jax.nn.silu(x), jax.nn.softplus(dt)
    return minimal()(x, dt, -jnp.exp(a), b, c, h)[0] + x * a[:, 0]


def with_an_unread_sequence(x, dt, a, b, c, h):
    def step(h, inputs):
        x, dt, b, c, _ = inputs
        h = decay(dt, a) * h + drive(x, dt, b)
        return h, read(h, c)

    gate = jnp.tanh(x)
    return lax.scan(step, h, time_major(x, dt, b, c, gate)), gate


def indexed(steps=jnp.arange):
    def f(x, dt, a, b, c, h):
        decays, drives = decay(dt, a), drive(x, dt, b)

        def step(h, i):
            h = decays[:, i] * h + drives[:, i]
            return h, read(h, c[:, i])

        return lax.scan(step, h, steps(x.shape[1]))

    return f


RAISED = {
    "in the body": stepwise(),
    "minimal": minimal(),
    "from the stacked states": stacked(read_all),
    "vmap": jax.vmap(unbatched, (0, 0, None, 0, 0, 0)),
    "channels last": channels_last,
    "skip": scanned(with_skip),
    "indexed by step": indexed(),
    "unbatched": lambda x, dt, a, b, c, h: unbatched(x[0], dt[0], a, b[0], c[0], h[0]),
    "vmap, shared dt and c": lambda x, dt, a, b, c, h: jax.vmap(
        lambda x, b: unbatched(x, dt[0], a, b, c[0], h[0])
    )(x, b),
    "vmap over channels": jax.vmap(
        lambda x, dt, a, b, c, h: stepwise(
            lambda dt, a: jnp.exp(dt[:, None] * a),
            lambda x, dt, b: (dt * x)[:, None] * b,
            lambda h, c: (h * c).sum(-1),
        )(x, dt, a, b, c, h),
        (2, 2, 0, None, None, 1),
    ),
    "stacked, then a sum": stacked(lambda h, s, c: (s.swapaxes(0, 1) * c[:, :, None]).sum(-1)),
    "stacked transposed": stacked(
        lambda h, s, c: jnp.einsum("lndb,bln->dlb", s, jnp.tanh(c)), lambda _, h: h.T
    ),
    "dt with b first": stepwise(drive=lambda x, dt, b: dt[..., None] * b[:, None] * x[..., None]),
    "negated dt": stepwise(lambda dt, a: jnp.exp(-dt[..., None] * -a)),
    "constant factors": stepwise(
        lambda dt, a: jnp.exp(dt[..., None] * a * 2), read=lambda h, c: read(h, c * 0.5)
    ),
    "y by matmul, transposed": stepwise(read=lambda h, c: (h @ c[..., None])[..., 0].T),
    "checkpoint": stepwise(wrap=jax.checkpoint),
    "jitted step": stepwise(wrap=jax.jit, unroll=2),
    "jitted scan": jax.jit(minimal()),
    "block": block,
    "an unread sequence": with_an_unread_sequence,
    "fused twice": rlx.fuse(stepwise()),
}
LAYOUTS = ["in the body", "minimal", "from the stacked states", "vmap", "channels last"]
USUAL = [*LAYOUTS, "skip", "indexed by step"]


def assert_raised(f, *args):
    report = rlx.explain(rlx.fuse(f), *args)
    assert [fusion.kind for fusion in report.fusions] == ["selective_scan"]
    assert not report.near_misses
    assert "scan" not in primitives_of(rlx.fuse(f), *args)
    assert_same_function(rlx.fuse(f), f, *args)


@pytest.mark.parametrize("name", [param(name, extended=name not in USUAL) for name in RAISED])
def test_raised(name):
    assert_raised(RAISED[name], *UNEVEN)


@pytest.mark.extended
@pytest.mark.parametrize("sizes", [(3, 3, 3, 3), (1, 40, 2, 2)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_sizes_do_not_decide_the_axes(name, sizes):
    assert_raised(RAISED[name], *operands(*sizes))


@pytest.mark.extended
@pytest.mark.parametrize("f", [in_float32, stepwise()])
def test_bfloat16(f):
    assert_raised(f, *operands(2, 5, 6, 4, "bfloat16"))


@pytest.mark.extended
def test_a_narrow_x_does_not_round_y():
    x, *others = UNEVEN
    f = functools.partial(stepwise(), jnp.asarray(x, jnp.bfloat16))
    assert_raised(f, *others)


@pytest.mark.extended
def test_float64():
    with jax.enable_x64(True):
        f, args = stepwise(), operands(2, 5, 6, 4, "float64")
        assert_raised(f, *args)
        assert_same_function(rlx.fuse(f), f, *args, tolerance=1e-11)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["negated dt", "from the stacked states"])
def test_in_a_shard_map(name):
    specs = tuple(P() if array.ndim == 2 else P("data") for array in UNEVEN)
    f = jax.shard_map(RAISED[name], in_specs=specs, out_specs=P("data"))
    with jax.set_mesh(two_devices()):
        args = list(map(jax.device_put, UNEVEN, specs))
        assert [entry.kind for entry in rlx.explain(rlx.fuse(f), *args)] == ["selective_scan"]
        for got, want in zip(jax.jit(rlx.fuse(f))(*args), jax.jit(f)(*args), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)


def reads_too_early(h, a, x, dt, b, c):
    return decay(dt, a) * h + drive(x, dt, b), read(h, c)


def transposes_its_state(h, a, x, dt, b, c):
    h = decay(dt, a) * h.mT + drive(x, dt, b)
    return h, read(h, c)


def counts_its_steps(x, dt, a, b, c, h):
    def step(carry, a, x, dt, b, c):
        h = decay(dt, a) * carry[0] + drive(x, dt, b)
        return (h, carry[1] + 1), read(h, c)

    return scanned(step)(x, dt, a, b, c, (h, 0.0))


def calls_back(h, c):
    jax.debug.callback(lambda c: None, c)
    return read(h, c)


def with_a_narrow_state(x, dt, a, b, c, h):
    return stepwise(keep=lambda h: h.astype(jnp.bfloat16))(x, dt, a, b, c, h.astype(jnp.bfloat16))


NEAR_MISSES = {
    "reverse": ("in reverse", stepwise(reverse=True)),
    "y before the update": ("before its update", scanned(reads_too_early)),
    "stacks the old state": ("before its update", stacked(read_all, lambda before, _: before)),
    "sums over channels": ("dt varies", stepwise(read=lambda h, c: read(h.mT, c))),
    "sums over time": (
        "state axis alone",
        stacked(lambda h, s, c: jnp.einsum("lbdn,bln->bdn", s, c)),
    ),
    "c by channel": ("between channels", stepwise(read=lambda h, c: (h * c[..., None]).sum(-1))),
    "b by channel": ("between channels", stepwise(drive=lambda x, dt, b: (dt * x)[..., None] * b)),
    "a by sample": (
        "between samples",
        stepwise(lambda dt, a: jnp.exp(dt[..., None] * a[:, None])),
    ),
    "dt transposed": ("decay's dt", stepwise(drive=lambda x, dt, b: drive(x, dt.T, b))),
    "no dt in the input": ("decay's dt", stepwise(drive=lambda x, dt, b: drive(x, 1.0, b))),
    "state transposed": ("change places", scanned(transposes_its_state)),
    "a further decay": ("more than exp", stepwise(lambda dt, a: decay(dt, a) * dt[..., None])),
    "no sum": ("not a sum", stacked(lambda h, states, c: states)),
    "no c": ("without weights", stepwise(read=lambda h, c: h.sum(-1))),
    "softplus in the body": (
        "computed in the body",
        stepwise(lambda dt, a: decay(jax.nn.softplus(dt), a)),
    ),
    "stopped state": ("stop_gradient", stepwise(keep=lax.stop_gradient)),
    "stopped dt": ("stop_gradient", stepwise(lambda dt, a: decay(lax.stop_gradient(dt), a))),
    "stopped decays": ("stop_gradient", minimal(lax.stop_gradient)),
    "stopped states": (
        "stop_gradient",
        stacked(lambda h, s, c: read_all(h, lax.stop_gradient(s), c)),
    ),
    "rounded state": ("rounds to bfloat16", stepwise(keep=rounded)),
    "narrow state": ("rounds to bfloat16", with_a_narrow_state),
    "rounded decays": ("rounds to bfloat16", minimal(rounded)),
    "returned decays": ("used elsewhere", minimal(also=lambda decays: decays)),
    "returned states": ("used elsewhere", stacked(lambda h, s, c: (read_all(h, s, c), s))),
    "c from the last state": ("before y", stacked(lambda h, s, c: read_all(h, s, c * h))),
    "two results": ("stacks 2", stepwise(read=lambda h, c: (read(h, c), h))),
    "two carries": ("more than the state", counts_its_steps),
    "effects": ("effects", stepwise(read=calls_back)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    words, f = NEAR_MISSES[name]
    report = rlx.explain(rlx.fuse(f), *EVEN)
    assert not report
    (miss,) = report.near_misses
    assert miss.kind == "selective_scan"
    assert words in miss.reason
    assert "test_raised_scans.py" in miss.source


def test_steps_in_another_order_are_not_raised():
    assert not rlx.explain(rlx.fuse(indexed(lambda steps: np.arange(steps)[::-1])), *EVEN)


def linear_attention(h, a, x, dt, b, c):
    h = jnp.exp(-dt)[..., None] * h + x[..., None] * b[:, None]
    return h, read(h, c)


def moving_average(x, dt, a, b, c, h):
    def step(h, a, x, dt, b, c):
        h = jnp.exp(dt * a[0]) * h + dt * x
        return h, h

    return scanned(step)(x, dt, a, b, c, h[0])


def lstm(x, *_):
    return nn.RNN(nn.LSTMCell(3)).init_with_output(jax.random.key(0), x)[0]


def layers(x, dt, a, b, c, h):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, h)[0]


@pytest.mark.parametrize("f", [scanned(linear_attention), moving_average, lstm, layers])
def test_other_scans_get_no_note(f):
    report = rlx.explain(rlx.fuse(f), *EVEN)
    assert "selective_scan" not in [each.kind for each in (*report, *report.near_misses)]
