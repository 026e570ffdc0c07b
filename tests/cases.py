"""The inputs on which each declared kernel is tested.

The first case of each kernel is small. The second spans several blocks and ends in a partial one.
"""

import dataclasses
import functools

import references
from support import normal

import rlx_jax as rlx


@dataclasses.dataclass(eq=False)
class Case:
    name: str
    shapes: tuple
    """One for each operand, or None for an absent one."""
    options: dict = dataclasses.field(default_factory=dict)
    wide_weights: bool = False
    """Whether the operands after the first are float32, whatever the dtype under test."""

    def operands(self, dtype="float32"):
        def draw(index, shape):
            wide = index > 0 and self.wide_weights and dtype != "float64"
            return normal(*shape, dtype="float32" if wide else dtype, seed=index)

        return [None if shape is None else draw(i, shape) for i, shape in enumerate(self.shapes)]

    def functions(self, kind):
        """Ours, and the reference."""
        return [functools.partial(getattr(m, kind), **self.options) for m in (rlx, references)]


def _norm(name, shape, scale=True, bias=True, wide_weights=False, **options):
    features = (shape[options.get("channel_axis", -1)],)
    shapes = (shape, features if scale else None, features if bias else None)
    return Case(name, shapes, options, wide_weights)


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
}
