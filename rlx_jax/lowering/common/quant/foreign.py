"""Moves weights that other libraries have packed into our layout, with no change to any number."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common.quant.layout import PANEL, Layout
from rlx_jax.lowering.common.quant.schemes import MLX_BITS, Format, Scheme, block_int8, mlx_affine

_Parts = tuple[np.ndarray, list[np.ndarray]]
"""The codes of some blocks, and the bits of each of their fields. The last axis is the depth's."""
_CHUNK = 2**20  # About this many weights are converted at a time.


def _spread(data: np.ndarray, width: int, stride: int) -> np.ndarray:
    """Splits bytes into pieces of `width` bits, in the order that nearly all GGUF blocks have.

    Within every `stride` bytes, the lowest piece of each comes first, then the next, and so on.
    """
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    pieces = (data.reshape(len(data), -1, 1, stride) >> shifts) & (2**width - 1)
    return pieces.reshape(len(data), -1)


def _half(data: np.ndarray) -> np.ndarray:
    return data[:, :1] | data[:, 1:2].astype(np.int32) << 8


def _simple(halves: int, *, has_fifth_bit: bool = False) -> Callable[[np.ndarray], _Parts]:
    def read(block: np.ndarray) -> _Parts:
        codes = _spread(block[:, -16:], 4, 16)
        if has_fifth_bit:
            codes |= _spread(block[:, -20:-16], 1, 1) << 4
        return codes, [_half(block[:, 2 * index :]) for index in range(halves)]

    return read


def _q2_k(block: np.ndarray) -> _Parts:
    small, (scale, bias) = block[:, :16], (_half(block[:, at:]) for at in (80, 82))
    return _spread(block[:, 16:80], 2, 32), [scale, small & 15, bias, small >> 4]


def _q3_k(block: np.ndarray) -> _Parts:
    codes = _spread(block[:, 32:96], 2, 32) | _spread(block[:, :32], 1, 32) << 2
    small = _spread(block[:, 96:104], 4, 8) | _spread(block[:, 104:108], 2, 4) << 4
    return codes, [_half(block[:, 108:]), small - np.uint8(32)]


def _q4_k_or_q5_k(block: np.ndarray) -> _Parts:
    codes = _spread(block[:, -128:], 4, 32)
    if block.shape[1] > 144:
        codes |= _spread(block[:, 16:48], 1, 32) << 4
    # The first four scales and biases have a byte each. The others have a nibble in the last four
    # bytes, and their top bits are the spare ones of the first four.
    scales, biases = (
        np.hstack([first & 63, nibbles | first >> 6 << 4])
        for first, nibbles in zip(
            (block[:, 4:8], block[:, 8:12]),
            np.hsplit(_spread(block[:, 12:16], 4, 4), 2),
            strict=True,
        )
    )
    return codes, [_half(block), scales, _half(block[:, 2:]), biases]


def _q6_k(block: np.ndarray) -> _Parts:
    codes = _spread(block[:, :128], 4, 64) | _spread(block[:, 128:192], 2, 32) << 4
    return codes, [_half(block[:, 208:]), block[:, 192:208]]


def _iq4_xs(block: np.ndarray) -> _Parts:
    small = _spread(block[:, 4:8], 4, 1) | _spread(block[:, 2:4], 2, 1) << 4
    return _spread(block[:, 8:], 4, 16), [_half(block), small - np.uint8(32)]


GGUF_BLOCKS: dict[str, tuple[int, Callable[[np.ndarray], _Parts]]] = {
    "q4_0": (18, _simple(1)),
    "q4_1": (20, _simple(2)),
    "q5_0": (22, _simple(1, has_fifth_bit=True)),
    "q5_1": (24, _simple(2, has_fifth_bit=True)),
    "q8_0": (34, lambda block: (block[:, 2:] ^ 128, [_half(block)])),
    "q2_k": (84, _q2_k),
    "q3_k": (110, _q3_k),
    "q4_k": (144, _q4_k_or_q5_k),
    "q5_k": (176, _q4_k_or_q5_k),
    "q6_k": (210, _q6_k),
    "iq4_nl": (18, _simple(1)),
    "iq4_xs": (136, _iq4_xs),
    "mxfp4": (17, lambda block: (_spread(block[:, 1:], 4, 16), [block[:, :1]])),
}
"""The bytes of a block of each GGUF type that we read, and the function that takes blocks apart."""


def from_gguf(blocks: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, Layout]:
    """Converts `[..., columns, bytes]` on the host, a few columns at a time."""
    if scheme.name not in GGUF_BLOCKS:
        raise ValueError(
            f"from_gguf: the scheme must be one of {', '.join(GGUF_BLOCKS)}, but got {scheme}."
        )
    size, read = GGUF_BLOCKS[scheme.name]
    if blocks.dtype != np.uint8 or blocks.ndim < 2 or not blocks.size or blocks.shape[-1] % size:
        raise ValueError(
            f"from_gguf: blocks of {scheme} must be uint8 [out, a multiple of {size} bytes], but "
            f"got {blocks.dtype}{list(blocks.shape)}. Pass a tensor's `data`, and its own type."
        )
    layout = Layout(scheme, blocks.shape[-1] // size * scheme.multiple, blocks.shape[-2])
    words = np.empty((*blocks.shape[:-2], *layout.shape), np.int32)
    panels = max(_CHUNK // (layout.depth * PANEL), 1)
    for index in np.ndindex(blocks.shape[:-2]):
        for first in range(0, layout.panels, panels):
            rows = blocks[index][first * PANEL : (first + panels) * PANEL]
            codes, *fields = (
                a.reshape(len(rows), -1) for a in jax.tree.leaves(read(rows.reshape(-1, size)))
            )
            words[index][first : first + panels] = layout.assemble(np, codes, fields)
    return words, layout


def _assemble_stack(layout: Layout, codes: Array, *fields: Array) -> tuple[Array, Layout]:
    """Assembles `[..., columns, n]` arrays, whose fields are floats in the scheme's formats."""

    def one(codes: Array, fields: list[Array]) -> Array:
        kinds = (jnp.uint16 if field.dtype.itemsize == 2 else jnp.int32 for field in fields)
        return layout.assemble(jnp, codes, list(map(lax.bitcast_convert_type, fields, kinds)))

    stacks = [lax.collapse(array[None], 0, codes.ndim - 1) for array in (codes, *fields)]
    with jax.numpy_rank_promotion("allow"):
        words = jax.vmap(one)(stacks[0], stacks[1:])
    return words.reshape(*codes.shape[:-2], *layout.shape), layout


def _refuse(op: str, rule: str, **arrays: Any) -> ValueError:
    got = (f"{name} {a.dtype}{list(a.shape)}" for name, a in arrays.items() if a is not None)
    return ValueError(f"{op}: {rule}, but got {', '.join(got)}. Convert or transpose them.")


def from_int8(codes: Array, scale: Array, zero_point: Array | None) -> tuple[Array, Layout]:
    """Converts `[..., depth, columns]` codes and `[..., blocks, columns]` fields."""
    fields = [scale] if zero_point is None else [scale, zero_point]
    is_valid = (
        codes.dtype == jnp.int8 and codes.ndim == scale.ndim >= 2 and codes.size and scale.size
    )
    if (
        not is_valid
        or codes.shape[-2] % scale.shape[-2]
        or any(
            field.shape != (*codes.shape[:-2], scale.shape[-2], codes.shape[-1]) for field in fields
        )
    ):
        rule = "codes must be int8 [..., in, out], and the others [..., in / block, out]"
        raise _refuse("from_int8", rule, codes=codes, scale=scale, zero_point=zero_point)
    block = codes.shape[-2] // scale.shape[-2]
    # One block may as well end with the last run, where every kernel can take it.
    block += -block % 32 * (scale.shape[-2] == 1)
    layout = Layout(block_int8(block, has_zero_points=len(fields) == 2), *codes.shape[-2:])
    fields = [field.mT.astype(jnp.float32) for field in fields]
    return _assemble_stack(layout, codes.mT.astype(jnp.int32) + 128, *fields)


def from_mlx(words: Array, scales: Array, biases: Array, *, bits: int) -> tuple[Array, Layout]:
    """Converts `[..., columns, words]` codes and `[..., columns, groups]` fields."""
    if bits not in MLX_BITS:
        raise ValueError(f"from_mlx: bits must be one of {MLX_BITS}, but got {bits!r}.")
    is_valid = words.dtype == jnp.uint32 and words.ndim >= 2 and words.size and scales.size
    is_valid = is_valid and scales.shape == biases.shape and scales.shape[:-1] == words.shape[:-1]
    if not is_valid or words.shape[-1] % bits or words.shape[-1] * 32 // bits % scales.shape[-1]:
        rule = (
            f"words must be uint32 [..., out, in · {bits} / 32], and the others [..., out, groups]"
        )
        raise _refuse("from_mlx", rule, words=words, scales=scales, biases=biases)
    depth = words.shape[-1] * 32 // bits
    formats: dict[str, Format] = {"float16": "f16", "bfloat16": "bf16"}
    format = formats.get(scales.dtype.name, "f32") if scales.dtype == biases.dtype else "f32"
    fields = [field.astype(jnp.float32) if format == "f32" else field for field in (scales, biases)]
    # A code may straddle two words, so it is put together from the widest pieces that cannot.
    width = math.gcd(bits, 32)
    shifts = np.arange(0, 32, width, dtype=np.uint32)
    with jax.numpy_rank_promotion("allow"):
        pieces = (words[..., None] >> shifts & 2**width - 1).reshape(*words.shape[:-1], depth, -1)
        codes = (pieces << shifts[: bits // width]).sum(-1, jnp.uint32).astype(jnp.int32)
    layout = Layout(mlx_affine(bits, depth // scales.shape[-1], format), depth, words.shape[-2])
    return _assemble_stack(layout, codes, *fields)
