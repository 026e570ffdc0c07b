"""Multiplies by packed weights, which are decoded one slab of panels at a time."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common import grouped
from rlx_jax.lowering.common.numerics import accumulator, pad_last
from rlx_jax.lowering.common.quant.decoding import decode_panels
from rlx_jax.lowering.common.quant.layout import PANEL, RUN, Layout
from rlx_jax.policy.targets import expected_target

Activations = Literal["int8"] | None


@dataclasses.dataclass(frozen=True)
class PackedMap:
    """`x @ weights` for weights in a layout, or with `is_transposed`, `x @ weights.T`."""

    layout: Layout
    is_transposed: bool = False
    activations: Activations = None
    """With "int8", each run of 32 inputs is rounded to 8 bits first."""

    @property
    def outputs(self) -> int:
        return self.layout.depth if self.is_transposed else self.layout.columns

    @property
    def T(self) -> "PackedMap":
        """The map that gives the input's gradient. That passes straight through any rounding."""
        return PackedMap(self.layout, not self.is_transposed)

    def options(self) -> dict[str, object]:
        """Returns the words for it in a tuning key."""
        scheme = {"scheme": self.layout.scheme.name, "outputs": self.outputs}
        return scheme | {"transposed": self.is_transposed, "activations": self.activations}


def round_to_int8(x: Array) -> Array:
    """Rounds each run of `x` to the nearest multiples of its largest magnitude over 127."""
    depth = x.shape[-1]
    runs = pad_last(x, depth + -depth % RUN).reshape(*x.shape[:-1], -(-depth // RUN), RUN)
    largest = abs(runs).max(-1, keepdims=True)
    rounded = jnp.round(runs * jnp.where(largest > 0, 127 / largest, 0)) * (largest * (1 / 127))
    return lax.collapse(rounded, x.ndim - 1)[..., :depth]


def _slab_panels(layout: Layout) -> int:
    """Returns how many panels to decode at once: 1 MiB in a CPU's cache, or else 64 MiB."""
    elements = 2**18 if expected_target().platform == "cpu" else 2**24
    most = max(elements // (layout.depth * PANEL), 1)
    return -(-layout.panels // -(-layout.panels // most))


def multiply(linear_map: PackedMap, x: Array, words: Array) -> Array:
    """Returns the product, in the dtype of `x`."""
    layout, wide, size = linear_map.layout, accumulator(x), _slab_panels(linear_map.layout)
    # An accelerator multiplies 16-bit operands much faster, and a CPU widens them in any case.
    dtype = wide if expected_target().platform == "cpu" else x.dtype
    rows = (round_to_int8(x.astype(wide)) if linear_map.activations else x).astype(dtype)

    def slab(first: Array | int, count: int) -> Array:
        return decode_panels(layout, lax.dynamic_slice_in_dim(words, first, count)).astype(dtype)

    def times(first: Array | int, count: int, y: Array) -> Array:
        part = jnp.dot(rows, slab(first, count), preferred_element_type=wide).astype(x.dtype)
        return lax.dynamic_update_slice_in_dim(y, part, first * PANEL, -1)

    def times_transposed(first: Array | int, count: int, y: Array) -> Array:
        own = lax.dynamic_slice_in_dim(padded, first * PANEL, count * PANEL, -1)
        return y + jnp.dot(own, slab(first, count).T, preferred_element_type=wide)

    if linear_map.is_transposed:
        padded = pad_last(rows, layout.panels * PANEL)
        step, y = times_transposed, jnp.zeros((*x.shape[:-1], layout.depth), wide)
    else:
        step, y = times, jnp.zeros((*x.shape[:-1], layout.panels * PANEL), x.dtype)
    whole, rest = divmod(layout.panels, size)
    y = lax.fori_loop(0, whole, lambda index, y: step(index * size, size, y), y)
    y = step(whole * size, rest, y) if rest else y
    return y[..., : linear_map.outputs].astype(x.dtype)


def forward(x: Array, words: Array, *, linear_map: PackedMap) -> Array:
    return multiply(linear_map, x, words)


def backward(x: Array, words: Array, dy: Array, *, linear_map: PackedMap) -> tuple[Array, None]:
    return multiply(linear_map.T, dy, words), None


def _by_expert(linear_map: PackedMap, x: Array, words: Array, experts: Array, fill: float) -> Array:
    if x.shape[0] == 0:
        return jnp.zeros((0, linear_map.outputs), x.dtype)
    tiles = grouped.SortedRows.of(experts, len(words))

    def one_tile(tile: tuple[Array, Array]) -> Array:
        return multiply(linear_map, grouped.take(x, tile[1]), words[tile[0]])

    return tiles.unsort(lax.map(one_tile, tiles[:2]), fill)


def grouped_forward(x: Array, words: Array, experts: Array, *, linear_map: PackedMap) -> Array:
    """Returns each row times its expert's weights, and NaN for a row that has no expert."""
    return _by_expert(linear_map, x, words, experts, jnp.nan)


def grouped_backward(
    x: Array, words: Array, experts: Array, dy: Array, *, linear_map: PackedMap
) -> tuple[Array, None, None]:
    return _by_expert(linear_map.T, dy, words, experts, 0), None, None
