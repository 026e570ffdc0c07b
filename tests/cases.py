"""The inputs on which each declared kernel is tested.

The first case of each kernel is small. The second spans several blocks and ends in a partial one.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import references
from scenes import camera, random_scene
from support import LAYER_TOLERANCES, PRODUCT_TOLERANCES, SPLAT_TOLERANCES, normal

import rlx_jax as rlx
from rlx_jax.core.kernel import KERNELS


@dataclasses.dataclass(eq=False)
class Case:
    name: str
    shapes: tuple
    """One for each operand, or None for an absent one."""
    options: dict = dataclasses.field(default_factory=dict)
    wide_weights: bool = False
    """Whether the operands after the first are float32, whatever the dtype under test."""
    adapt: Callable = lambda f: f
    """Makes the op a function from floating-point operands to one array."""
    coarse: bool = False
    """Whether the values are so coarse that every dtype adds them exactly."""
    tolerances: dict = dataclasses.field(default_factory=dict)
    """By dtype, where they are not the usual ones."""
    values: tuple = ()
    """The first operands, where normal values would not be valid."""

    def operands(self, dtype="float32"):
        def draw(index, shape):
            wide = index > 0 and self.wide_weights and dtype != "float64"
            values = normal(*shape, dtype="float64", seed=index)
            values = self.values[index] if index < len(self.values) else values
            values = np.round(values * 16) / 16 if self.coarse else values
            return values.astype(jnp.dtype("float32" if wide else dtype))

        return [None if shape is None else draw(i, shape) for i, shape in enumerate(self.shapes)]

    def functions(self, kind):
        """Ours, and the reference."""
        return [
            self.adapt(functools.partial(getattr(m, kind), **self.options))
            for m in (rlx, references)
        ]


def _norm(name, shape, scale=True, bias=True, wide_weights=False, **options):
    features = (shape[options.get("channel_axis", -1)],)
    shapes = (shape, features if scale else None, features if bias else None)
    return Case(name, shapes, options, wide_weights)


def _residual(name, shape, bias=True):
    def joined(f):
        def run(*operands):
            results = f(*operands)
            return (np if isinstance(results[0], np.ndarray) else jnp).stack(results, -1)

        return run

    shapes = (shape, shape, shape[-1:], shape[-1:] if bias else None)
    return Case(name, shapes, adapt=joined, coarse=True)


def _integer_labels(name, shape):
    return Case(
        name, (shape, shape), adapt=lambda f: lambda logits, votes: f(logits, votes.argmax(-1))
    )


def _learnt_frequencies(f):
    return lambda x, frequencies: f(x, frequencies=frequencies)


def _attention(name, query, key, value_size=None, bias=None, **options):
    """Shapes are `[batch, length, heads, size]`."""
    shapes = (query, key, (*key[:3], value_size or key[3])) + (bias,) * (bias is not None)
    return Case(name, shapes, options, tolerances=PRODUCT_TOLERANCES)


def _projected(name, hidden, classes, **options):
    """The kernel is given flat, since tests batch and shard every operand that is not."""

    def adapt(f):
        def run(hidden, bias, kernel):
            labels = (abs(hidden[..., 0].astype("f4")) * 2**12).astype("i4") % classes
            return f(hidden / 4, kernel.reshape(-1, classes), labels, bias=bias)

        return run

    shapes = (hidden, (classes,), (hidden[-1] * classes,))
    return Case(name, shapes, options, adapt=adapt, tolerances=PRODUCT_TOLERANCES)


def _weighted(name, data, weights, options=None, call=None, values=()):
    """Weights come last and flat, as in `_projected`, and are scaled down by a power of two.

    `call(f, *operands)` passes them on. A final state joins the output.
    """

    def adapt(f):
        def run(*operands):
            shaped = [
                w.reshape(shape) / 2 ** (math.prod(shape[:-1]).bit_length() // 2)
                for w, shape in zip(operands[len(data) :], weights, strict=True)
            ]
            result = (call or operator.call)(f, *operands[: len(data)], *shaped)
            if not isinstance(result, tuple):
                return result
            parts = [a.reshape(a.shape[0], math.prod(a.shape[1:])) for a in jax.tree.leaves(result)]
            xp = np if isinstance(parts[0], np.ndarray) else jnp
            return xp.concatenate([part.astype(parts[0].dtype) for part in parts], 1)

        return run

    shapes = (*data, *((math.prod(shape),) for shape in weights))
    tolerances = LAYER_TOLERANCES
    return Case(name, shapes, options or {}, adapt=adapt, tolerances=tolerances, values=values)


def _conv(name, image, kernel, padding=((1, 1), (1, 1)), **options):
    return _weighted(name, [image], [kernel, kernel[-1:]], {"padding": padding, **options})


def _scan(name, x, b, state=None, **options):
    """Of Mamba or Mamba-2, with log decays of about `-2·abs(N(0, 1))`."""

    def call(f, x, dt, b, c, *others):
        return f(x, dt, -2 * abs(others[-1]), b, c, initial_state=others[0] if state else None)

    a = (x[2], b[2]) if len(x) == 3 else x[2:3]
    data, values = [x, x[:3], b, b, *[state] * bool(state)], [normal(*x), abs(normal(*x[:3]))]
    return _weighted(name, data, [a], options, call, values)


def _delta(name, shape, size, per_channel=False, has_state=True):
    keys, g = normal(*shape, seed=1), -2 * abs(normal(*shape[: 3 + per_channel], seed=2))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    values = [normal(*shape), keys, normal(*shape[:3], size), g, np.cos(normal(*shape[:3])) ** 2]
    data = [value.shape for value in values] + [(shape[0], *shape[2:], size)] * has_state

    def call(f, *operands):
        return f(*operands[:5], initial_state=operands[5] if has_state else None)

    return _weighted(name, data, [], None, call, values)


def _cells(gates, states=1, biases=1, **options):
    def weights(inputs, size):
        return [(inputs, gates * size), (size, gates * size), *[(gates * size,)] * biases]

    def call(f, x, *others):
        return f(x, *others[states:], initial_state=others[:states] if states > 1 else others[0])

    return [
        _weighted("small", [(4, 3, 5), *[(4, 6)] * states], weights(5, 6), call=call),
        _weighted("backwards", [(2, 37, 9)], weights(9, 20)[:2], {"reverse": True, **options}),
    ]


def _attention_block(f, x, qkv_kernel, out_kernel, *biases):
    return f(x, qkv_kernel, out_kernel, np.arange(x.shape[1]) < [[5], [37]], *biases)


def _by_expert(f, x, kernel):
    return f(x, kernel, (abs(x[:, 0].astype("f4")) * 2**12).astype("i4") % (len(kernel) - 1))


_LAYER = [(8, 24), (24,), (8, 8), (8,), (8,), (8,), (8, 12), (12,), (12, 8), (8,), (8,), (8,)]


def _each_scene(one, *scenes):
    """Joins the results of `one` into an array for each scene of a batch."""

    def joined(*scene):
        fields = one(*scene)
        xp = np if isinstance(fields[0], np.ndarray) else jnp
        return xp.concatenate([f.reshape(*f.shape[: fields[2].ndim], -1) for f in fields], -1)

    if isinstance(scenes[0], np.ndarray) and scenes[0].dtype == np.float64:
        return np.stack(list(map(joined, *scenes)))
    return jax.vmap(joined)(*scenes).astype(scenes[0].dtype)


def _viewed(name, batch, count, width, height, background=True, **scene):
    """The last operand nudges each entry of the camera. Like the background, it is shared."""
    viewmat, intrinsics = camera(width, height)

    def adapt(f):
        def run(*operands):
            nudge = operands[-1].astype(np.promote_types(operands[-1].dtype, "f4")).reshape(7, 3)
            view = viewmat[:3] + nudge[:4].T / 32, intrinsics + nudge[4:] / 4
            options = {"background": operands[5]} if background else {}
            return _each_scene(lambda *scene: f(*scene, *view, **options), *operands[:5])

        return run

    values = random_scene(batch, count, **scene)
    shapes = (*(array.shape for array in values), *[(3,)] * background, (21,))
    size = {"width": width, "height": height}
    return Case(name, shapes, size, adapt=adapt, values=values, tolerances=SPLAT_TOLERANCES)


def _on_screen(name, batch, count, width, height, **scene):
    """The last operand is the depths, which the scenes share."""
    size = {"width": width, "height": height}

    def adapt(f):
        def run(centers, factors, colors, opacities, depths):
            def one(centers, factors, colors, opacities):
                return f((centers, factors, depths, colors, opacities, np.ones((count, 2), "f4")))

            return _each_scene(one, centers, factors, colors, opacities)

        return run

    scenes = zip(*random_scene(batch, count, **scene), strict=True)
    fields = [references.gaussian_splat_prepare(*s, *camera(width, height), **size) for s in scenes]
    values = [np.stack([each[index] for each in fields]) for index in (0, 1, 3, 4)]
    shapes = (*(array.shape for array in values), (count,))
    return Case(name, shapes, size, adapt=adapt, values=values, tolerances=SPLAT_TOLERANCES)


def is_splat(kind):
    """These take ten times as long to compile, so most of their combinations are `extended`."""
    return kind.startswith("gaussian_splat")


def is_layer(kind):
    """These are built of products and loops, and the usual run takes fewer of their cases."""
    return CASES[kind][0].tolerances is LAYER_TOLERANCES


_GAPS = normal(2, 1, 530, 650) > np.where(np.arange(650) // 200 == 1, 9, -1)
_GAPS[1, :, 7] = False
_NEAR_ONE = 1 + normal(3, 2100) / 64
_SEGMENTS = np.arange(600)[None] // [[170], [599]]

_RESIDUALS = [
    _residual("small", (4, 3, 24)),
    _residual("300 rows of 1000", (300, 1000), bias=False),
    _residual("width 20000", (2, 20000)),
]
_CLASSES = {"small": (4, 3, 10), "130 rows of 5003": (130, 5003)}

_ROWS = [
    _norm("small", (4, 3, 24), epsilon=0.1),
    _norm("1025 rows of 1000", (1025, 1000), wide_weights=True),
    _norm("one row, no weights", (128,), scale=False, bias=False),
    _norm("width 576", (2, 37, 576), bias=False, wide_weights=True),
    _norm("width 1280", (9, 1280), scale=False),
    _norm("width 131073", (3, 131073)),
]

CASES = {
    "rms_norm": [*_ROWS, _norm("offset", (5, 256), bias=False, scale_offset=1.0)],
    "layer_norm": _ROWS,
    "group_norm": [
        _norm("small", (4, 3, 2, 12), num_groups=3, activation="silu", epsilon=0.1),
        _norm("10 a group", (1, 45, 47, 320), activation="silu", wide_weights=True),
        _norm("48 channels in 16 groups", (2, 7, 9, 48), num_groups=16, wide_weights=True),
        _norm("40 a group", (2, 5, 5, 1280), activation="gelu", bias=False),
        _norm("channels first", (2, 24, 6, 5), num_groups=4, channel_axis=1, activation="relu"),
        _norm("no pixels, no weights", (5, 64), num_groups=1, scale=False, bias=False),
        _norm("volume, one a group", (2, 3, 4, 5, 8), num_groups=8, scale=False),
    ],
    "resize_nearest_2x": [
        Case("small", ((4, 2, 3, 5),)),
        Case("odd sizes", ((2, 19, 25, 130),)),
        Case("long lines", ((1, 3, 515, 3),)),
        Case("channels first", ((2, 6, 8, 16),), {"channel_axis": 1}),
    ],
    "residual_rms_norm": _RESIDUALS,
    "residual_layer_norm": _RESIDUALS[:2],
    "ada_layer_norm": [
        Case("small", ((4, 3, 24), (4, 1, 24), (4, 1, 24))),
        Case("one for all", ((300, 1000), (1000,), (1000,))),
        Case("width 1152", ((2, 40, 1152), (2, 1, 1152), (1152,)), {"rms": True}, True),
        Case("for each token", ((2, 3, 16), (1, 3, 16), (2, 1, 1))),
    ],
    "swiglu": [Case("small", ((4, 3, 10),) * 2), Case("ragged", ((5, 5003),) * 2)],
    "rope": [
        Case("small", ((4, 3, 2, 10), (3,)), adapt=_learnt_frequencies),
        Case(
            "size 80",
            ((2, 13, 3, 80),),
            {"positions": np.arange(26).reshape(2, 13), "theta": 500.0},
        ),
        Case("interleaved", ((2, 5, 3, 24),), {"interleaved": True, "rotary_dim": 12}),
    ],
    "softmax_cross_entropy": [Case(name, (shape, shape)) for name, shape in _CLASSES.items()],
    "softmax_cross_entropy_with_integer_labels": [
        _integer_labels(*item) for item in _CLASSES.items()
    ],
    "linear_cross_entropy": [
        _projected("small", (4, 3, 8), 10, logit_softcap=3.0),
        _projected("1030 tokens, 2200 classes", (1030, 72), 2200),
    ],
    "dot_product_attention": [
        _attention("small", (4, 3, 4, 8), (4, 5, 2, 8), 6, (4, 4, 3, 5), logit_softcap=3.0),
        _attention(
            "mask with gaps",
            (2, 530, 2, 8),
            (2, 650, 1, 8),
            bias=(2, 530, 650),
            mask=_GAPS,
            is_causal=True,
            query_offset=np.array([120, -3]),
        ),
        _attention(
            "packed, with a window",
            (2, 600, 1, 24),
            (2, 600, 1, 24),
            bias=(600,),
            segment_ids=_SEGMENTS,
            local_window_size=(150, 20),
            query_seq_lengths=np.array([600, 280]),
        ),
        _attention("300 queries see 530 keys", (1, 300, 2, 8), (1, 530, 1, 8), 6),
        _attention("size 256", (1, 192, 1, 256), (1, 192, 1, 256), is_causal=True),
    ],
    "fft": [
        Case("small", ((4, 3, 10),)),
        Case("inverse, a prime length", ((3, 2 * 101, 5),), {"axis": 1, "inverse": True}),
    ],
    "reduce": [
        Case("small", ((4, 3, 5, 6),), {"op": "max", "axis": (-1, 1)}),
        Case("130 rows of 5003", ((130, 5003),), {"op": "mean", "axis": 1}),
        Case("product", ((9, 7, 3),), {"op": "prod", "axis": (1, 2), "keepdims": True}),
        Case(
            "long product",
            ((3, 2100),),
            {"op": "prod", "axis": 1},
            values=[_NEAR_ONE],
            tolerances={"float32": 1e-4},
        ),
        Case("columns", ((300, 20),), {"op": "sum", "axis": 0}),
        Case(
            "ties", ((6, 50, 9),), {"op": "min", "axis": (0, 2)}, values=[normal(6, 50, 9).round()]
        ),
    ],
    "gated_residual": [
        Case("small", ((4, 3, 10), (4, 3, 10), (4, 1, 10))),
        Case("one gate", ((30, 7), (30, 7), (7,)), wide_weights=True),
    ],
    "fused_matmul_bias_act": [
        _weighted("small", [(4, 3, 8)], [(8, 10), (10,)], {"activation": "silu"}),
        _weighted("ragged", [(270, 136)], [(136, 200), (200,)], {"activation": "gelu"}),
        _weighted("tanh", [(9,)], [(9, 5)], {"activation": "tanh"}),
        _weighted("no activation", [(5, 9)], [(9, 5), (5,)]),
    ],
    "fused_matmul_residual": [
        _weighted(name, [x, (*x[:-1], n)], [(x[-1], n)], call=lambda f, x, r, w: f(x, w, r))
        for name, x, n in (("small", (4, 3, 8), 10), ("ragged", (270, 136), 200))
    ],
    "lora_matmul": [_weighted("small", [(4, 3, 8)], [(8, 10), (8, 2), (2, 10)], {"scale": 0.75})],
    "grouped_matmul": [
        _weighted("small", [(12, 8)], [(4, 8, 10)], call=_by_expert),
        _weighted("300 rows", [(300, 20)], [(9, 20, 7)], call=_by_expert),
    ],
    "fused_conv_bias_act": [
        _conv("small", (4, 5, 6, 3), (3, 2, 3, 4), activation="silu"),
        _conv("several strips", (2, 61, 51, 48), (3, 3, 48, 50), ((1, 0), (3, 1))),
        _conv("small images", (6, 7, 7, 48), (3, 3, 48, 48), ((0, 0), (0, 0)), activation="relu"),
        _conv("strides", (2, 9, 12, 3), (3, 5, 3, 4), strides=(2, 3), kernel_dilation=(2, 1)),
        _conv("groups", (2, 6, 5, 6), (3, 3, 2, 9), feature_group_count=3, activation="gelu_exact"),
        _conv("depthwise", (2, 6, 5, 6), (3, 3, 1, 6), feature_group_count=6),
        _weighted(
            "residual",
            [(2, 4, 4, 3), (2, 4, 4, 5)],
            [(1, 1, 3, 5)],
            {"padding": ((0, 0), (0, 0)), "activation": "tanh"},
            lambda f, x, residual, kernel: f(x, kernel, residual=residual),
        ),
    ],
    "partitioned_conv": [
        _weighted("small", [(4, 3, 11)], [(5,)], {"block": 2}),
        _weighted("a long response", [(2, 70)], [(300,)], {"block": 50}),
        _weighted("one block", [(300,)], [(17,)]),
    ],
    "selective_scan": [
        _scan("small", (4, 5, 6), (4, 5, 3), (4, 6, 3)),
        _scan("packed", (2, 150, 40), (2, 150, 5), segment_ids=np.arange(150) // [[64], [47]]),
        _scan("wide", (1, 9, 600), (1, 9, 16), (1, 600, 16)),
    ],
    "mamba2": [
        _scan("small", (4, 5, 2, 3), (4, 5, 2, 6), (4, 2, 3, 6)),
        _scan("one group", (2, 150, 3, 8), (2, 150, 1, 5)),
    ],
    "gated_delta_net": [
        _delta("small", (4, 5, 2, 6), 3),
        _delta("150 steps", (2, 150, 2, 8), 8, has_state=False),
        _delta("a gate for each channel", (2, 37, 2, 8), 5, per_channel=True),
    ],
    "lstm": _cells(4, states=2),
    "gru": _cells(3, biases=2),
    "rnn": _cells(1, activation="relu"),
    "fused_attention_block": [
        _weighted("small", [(4, 3, 8)], [(8, 36), (12, 8)], {"num_heads": 2, "rope_theta": 50.0}),
        _weighted(
            "masked",
            [(2, 37, 8)],
            [(8, 24), (8, 8), (24,), (8,)],
            {"num_heads": 4, "is_causal": True},
            _attention_block,
        ),
    ],
    "fused_transformer_layer": [
        _weighted("small", [(4, 3, 8)], _LAYER, {"num_heads": 2, "epsilon": (0.1, 0.2)})
    ],
    "gaussian_splat_render": [
        _viewed("small", 4, 6, 7, 5, coefficients=4, size=0.8),
        _viewed("300 on 53 by 37", 1, 300, 53, 37, coefficients=16),
        _viewed("plain colours on a column", 2, 40, 1, 70, size=2.0),
    ],
    "gaussian_splat_prepare": [
        _viewed("small", 4, 6, 7, 5, background=False, coefficients=4),
        _viewed("300 of degree 2", 1, 300, 53, 37, background=False, coefficients=9),
        _viewed("degree 0", 1, 30, 53, 37, background=False, coefficients=1),
    ],
    "gaussian_splat_rasterize": [
        _on_screen("small", 4, 6, 7, 5, size=0.8),
        _on_screen("300 on 53 by 37", 1, 300, 53, 37),
    ],
}
DIFFERENTIABLE = {kind: kernel for kind, kernel in KERNELS.items() if kind != "sample"}
