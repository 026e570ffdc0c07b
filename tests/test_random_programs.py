"""`fuse(f)` against `f` for random programs, in which each part may have one thing wrong.

Every axis has the same length, so that a wrong one still gives valid shapes. In float64, the
smallest fault that a false match would hide is far above the rounding. Masks leave rows empty,
labels lie out of range, and each program also gets inputs with NaN and infinities.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import assert_same_function, normal, param

import rlx_jax as rlx

N = 4
SHAPE = (N,) * 4


class Writer:
    """Draws the spelling of one part. `flaw` names the one place where it goes wrong."""

    def __init__(self, seed, flaw):
        self.pick, self.flaw = random.Random(seed).choice, flaw

    def either(self, op, a, b):
        return op(*self.pick([(a, b), (b, a)]))

    def at(self, place, right, wrong):
        return wrong if place == self.flaw else right

    def stopped(self, place, x):
        return self.at(place, x, lax.stop_gradient(x))

    def mean(self, place, x, axes):
        axes = self.at(f"{place} axis", axes, (*axes[:-1], 0))
        count = np.prod([x.shape[axis] for axis in axes]) - (self.flaw == f"{place} divisor")
        total = self.pick([lambda s: s / count, lambda s: s * (1 / count)])(x.sum(axes))
        shape = jnp.expand_dims(total, axes).shape
        total = self.at(f"{place} order", total, total.swapaxes(0, 1))
        spread = self.pick([lambda m: m.reshape(shape), lambda m: m.ravel()[None].reshape(shape)])
        return self.stopped(f"{place} gradient", spread(total))

    def square(self, x):
        return self.pick([jnp.square, lambda x: x * x, lambda x: x**2, lambda x: x**2.0])(x)

    def normalise(self, x, y, axes, centre):
        source = self.at("source", x, y)
        mean = self.mean("mean", source, axes) if centre else 0.0
        if centre and self.pick([True, False]):
            variance = self.mean("square", self.square(source), axes) - self.square(mean)
        else:
            variance = self.mean("square", self.square(source - mean), axes)
        # With a flaw, a difference of means can be far below zero.
        inside, outside = self.at("epsilon", (1e3 if self.flaw else 0.3, 0.0), (0.0, 0.3))
        variance = self.either(jnp.add, variance, inside)
        root = self.pick([jnp.sqrt, lambda v: v**0.5])(variance) + outside
        inverse = self.pick(
            [1 / root, jnp.reciprocal(root), self.at("epsilon", lax.rsqrt(variance), 1 / root)]
        )
        return self.pick([self.either(jnp.multiply, x - mean, inverse), (x - mean) / root])

    def affine(self, y, w):
        weight = self.pick([w[0, 0, 0], 1 + w[1, 0, 0], w[:, :1, :1], w[0, :, :, :1], w, 2.0])
        y = self.either(jnp.multiply, y, weight)
        return self.pick([y, y + w[0, 1, 2], w[:, None, None, 1, 0] + y, jax.nn.silu(y), y * y])

    def row_norm(self, x, y, w):
        x = self.pick([x, x + y, y.transpose(1, 0, 3, 2) + x, x + w[0, 0, 0]])
        return self.affine(self.normalise(x, y, (3,), self.pick([True, False])), w) + x

    def group_norm(self, x, y, w):
        grouped = (a.reshape(N, N, N, 2, 2) for a in (x, y))
        return self.affine(self.normalise(*grouped, (1, 2, 4), True).reshape(SHAPE), w)

    def gate(self, x, y, w):
        gate = self.stopped("square gradient", jax.nn.sigmoid(self.at("source", x, x.mT)))
        return self.either(jnp.multiply, self.either(jnp.multiply, x, gate), y)

    def softmax(self, scores, axis):
        shifted = scores - self.pick([lambda m: m, lax.stop_gradient])(
            scores.max(axis, keepdims=True)
        )
        total = jnp.exp(shifted).sum(self.at("mean axis", axis, 0), keepdims=True)
        own = jnp.exp(shifted) / self.stopped("mean gradient", total)
        return own if self.flaw or self.pick([True, False]) else jax.nn.softmax(scores, axis)

    def attention(self, x, y, w):
        def order(names):
            return "".join(sorted(names, key=lambda name: self.pick(range(99))))

        q, k, s, v, o = map(order, ("bqhd", "bkhd", "bhqk", "bkhe", "bqhe"))
        key = self.pick([y, jnp.take(y, np.arange(2), k.index("h")).repeat(2, k.index("h"))])
        scores = self.stopped("square gradient", jnp.einsum(f"{q},{k}->{s}", x, key) / 2)
        for _ in range(2):
            mask = self.pick([np.tri(N, dtype=bool), np.tri(N, k=1, dtype=bool).T, w > 0])
            fill = self.at("epsilon", self.pick([-1e9, -1e300]), -2.0)
            masked, added = jnp.where(mask, scores, fill), scores + jnp.where(mask, 0, fill)
            added = added if isinstance(mask, np.ndarray) else masked  # It would round the scores.
            scores = self.pick(
                [scores, masked, added, scores + w[0], scores * w[0, 0], 2 * jnp.tanh(scores)]
            )
        weights = self.softmax(scores, s.index(self.at("square axis", "k", "q")))
        return jnp.einsum(f"{s},{v}->{o}", weights, w)

    def loss(self, x, y, w):
        labels = np.arange(N**3).reshape(N, N, N) % (N + 1) - 1
        logits = self.pick([x, x @ w[0, 0], x @ w[0, 0].T + y[0, 0, 0], x @ w[0], w[0, 0] @ x])
        axis = self.at("square axis", -1, 1)
        picked = jnp.take_along_axis(self.at("source", logits, y), labels[..., None], -1)[..., 0]
        total = self.stopped("mean gradient", jax.nn.logsumexp(logits, axis))
        own = self.at("mean order", total, total.mT) - picked
        stock = optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis)
        rows, wild = np.indices((N, N, N), sparse=True), labels * 3 - N
        indexed = self.pick(
            [jax.nn.log_softmax(logits, axis)[*rows, wild], total - logits[*rows, wild]]
        )
        along = jnp.take_along_axis(jax.nn.log_softmax(logits, axis), wild[..., None], -1)[..., 0]
        filled = jnp.where(abs(wild) < N, along, 0)
        return x + self.pick([own, stock, indexed, filled])[..., None]

    def resize(self, x, y, w):
        small = x[:, :2, :2]
        rows = self.at("mean order", small.repeat(2, 1), jnp.tile(small, (1, 2, 1, 1)))
        return rows[:, :, np.array(self.at("source", [0, 0, 1, 1], [0, 1, 1, 1]))] + y


PARTS = ("row_norm", "row_norm", "group_norm", "gate", "attention", "attention", "loss", "resize")
FLAWS = (
    "source",
    "epsilon",
    *(f"{a} {b}" for a in ("mean", "square") for b in ("axis", "divisor", "order", "gradient")),
)
WRAPPERS = (lambda f: f, lambda f: f, jax.jit, jax.checkpoint)


def program(seed):
    pick = random.Random(seed).choice
    parts = [(pick(PARTS), pick([None, pick(FLAWS)]), pick(WRAPPERS)) for _ in range(4)]

    def f(x, y, w):
        for index, (name, flaw, wrap) in enumerate(parts):

            def part(*args, name=name, flaw=flaw, index=index):
                return getattr(Writer(10 * seed + index, flaw), name)(*args)

            x, y = wrap(part)(x, y, w), jnp.sin(x)
        return x

    return f


@pytest.mark.parametrize("seed", [param(seed, extended=seed >= 8) for seed in range(48)])
def test_values_and_gradients(seed):
    with jax.enable_x64(True):
        args = [normal(*SHAPE, dtype="float64", seed=3 * seed + index) for index in range(3)]
        # The gradient of a maximum is shared among the elements that equal it. XLA's fusion may
        # compute `a * b + c` once for the maximum and again for that comparison, and round only one
        # of them as a fused multiply-add. Then none is equal, and the plain code's gradient is 0/0.
        functions = rlx.fuse(program(seed)), program(seed)
        options = {"tolerance": 1e-7, "spoil": 10, "xla_disable_hlo_passes": "fusion"}
        assert_same_function(*functions, *args, **options)


def test_the_programs_hold_both_matches_and_near_misses():
    types = [jax.ShapeDtypeStruct(SHAPE, jnp.float32)] * 3
    reports = [rlx.explain(rlx.fuse(program(seed)), *types) for seed in range(16)]
    assert len({fusion.kind for report in reports for fusion in report.fusions}) >= 7
    assert len({miss.reason for report in reports for miss in report.near_misses}) >= 5
