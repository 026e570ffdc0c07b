"""The inputs on which each declared kernel is tested.

The first case of each kernel is small. The second spans several blocks and ends in a partial one.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import references
from scenes import camera, random_scene
from support import PRODUCT_TOLERANCES, SPLAT_TOLERANCES, normal

import rlx_jax as rlx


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
