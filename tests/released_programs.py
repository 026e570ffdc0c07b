"""The programs whose calls are in `data/tuning_released.json`, a file that a3c3b68 wrote.

Its CPU entries come from `rlx.tune`. Its H100 entries were written with that release's own key and
file code, but their times are invented. Do not change these programs: the keys hold their shapes.
"""

import jax
import jax.numpy as jnp
import numpy as np

import rlx_jax as rlx


def arrays(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape), dtype) for shape in shapes]


def trained(f):
    """The forward alone, and then the forward with its backward."""

    def loss(*operands):
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(f(*operands)))

    return lambda *operands: (f(*operands), jax.grad(loss, range(len(operands)))(*operands))


def _splats(means, quats, colors):
    scene = means + jnp.array([0, 0, 5.0]), quats, jnp.full((9, 3), 0.3), jnp.full(9, 0.5), colors
    camera, size = (jnp.eye(4), jnp.eye(3)), {"width": 20, "height": 12}
    prepared = rlx.gaussian_splat_prepare(*scene, *camera, **size)
    return (
        rlx.gaussian_splat_render(*scene, *camera, **size, far=50.0),
        rlx.gaussian_splat_rasterize(prepared, **size),
    )


def _custom(x):
    return rlx.custom_op("released", x, factor=2.0, names=("a b", None))


def _scaled(x, factor, names):
    return factor * x


rlx.register_op(
    "released",
    num_inputs=1,
    common=_scaled,
    native={name: rlx.Native(_scaled) for name in ("xla_cpu", "triton")},
)

X, W, Q, IMAGE = (2, 8, 128), (128,), (1, 64, 2, 64), (2, 8, 8, 64)
LABELS = np.arange(16).reshape(2, 8)

PROGRAMS = {
    "rms_norm": (lambda x, w: rlx.rms_norm(x, w, scale_offset=1.0), arrays(X, W)),
    "layer_norm": (lambda x: rlx.layer_norm(x, epsilon=1e-5), arrays(X, dtype="bfloat16")),
    "mapped weights": (jax.vmap(rlx.rms_norm), arrays(X, (2, 128))),
    "residual_rms_norm": (rlx.residual_rms_norm, arrays(X, X, W)),
    "residual_layer_norm": (rlx.residual_layer_norm, arrays(X, X, W, W)),
    "ada_layer_norm": (
        lambda *a: rlx.ada_layer_norm(*a, rms=True),
        arrays(X, (2, 1, 128), (2, 1, 128)),
    ),
    "group_norm": (lambda x: rlx.group_norm(x, num_groups=4, activation="silu"), arrays(IMAGE)),
    "epilogue": (rlx.fuse(lambda x, y: jnp.tanh(rlx.layer_norm(x)) * y), arrays(X, X)),
    "resize": (rlx.resize_nearest_2x, arrays(IMAGE)),
    "attention": (
        lambda q, k: rlx.dot_product_attention(
            q, k, k, local_window_size=(9, 3), logit_softcap=20.0, return_residual=True
        ),
        arrays(Q, Q),
    ),
    "raised attention": (
        rlx.fuse(lambda q, k: jax.nn.dot_product_attention(q, k, k, is_causal=True)),
        arrays(Q, Q),
    ),
    "convolution": (
        lambda *a: rlx.fused_conv_bias_act(*a, strides=(2, 1), activation="relu"),
        arrays(IMAGE, (3, 3, 64, 64), (64,)),
    ),
    "matmul": (
        lambda *a: rlx.fused_matmul_bias_act(*a, activation="tanh"),
        arrays(X, (128, 128), W),
    ),
    "matmul and residual": (rlx.fused_matmul_residual, arrays(X, (128, 128), X)),
    "swiglu": (rlx.swiglu, arrays(X, X)),
    "rope": (lambda q: rlx.rope(q, interleaved=True), arrays(Q)),
    "reduce": (lambda x: rlx.reduce(x, "max", (0, 2)), arrays(X)),
    "soft labels": (rlx.softmax_cross_entropy, arrays(X, X)),
    "integer labels": (
        lambda x: rlx.softmax_cross_entropy_with_integer_labels(x, LABELS),
        arrays(X),
    ),
    "linear loss": (
        lambda x, w: rlx.linear_cross_entropy(x, w, LABELS, logit_softcap=30.0),
        arrays(X, (128, 256)),
    ),
    "selective_scan": (
        lambda x, a, b: rlx.selective_scan(x, abs(x), -abs(a), b, b),
        arrays(X, (128, 4), (2, 8, 4)),
    ),
    "splats": (_splats, arrays((9, 3), (9, 4), (9, 3))),
    "custom op": (_custom, arrays(X)),
}
