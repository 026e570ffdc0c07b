"""The schemes in which weights are packed. Every backend and the packer read only these.

Along the depth of a matrix, which is the axis that a matmul sums over, a weight is

    scale · (level - zero point) + bias

Its level comes from a code of a few bits. The other three are shared by a span of neighbours.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

Format = Literal["f32", "f16", "bf16", "e4m3", "e8m0", "u8", "i8", "u4"]
"""How a field is stored. "e8m0" is a power of two, and stands for half its usual value."""
FORMAT_BITS: dict[Format, int] = {"f32": 32, "f16": 16, "bf16": 16, "u4": 4}
"""The other formats have 8 bits."""
WHOLE = 2**30
"""The span of a field that a whole column shares."""
T = TypeVar("T")


class Field(NamedTuple):
    """A number that `span` neighbouring weights share."""

    format: Format
    span: int
    bounds: tuple[int, int] | None = None
    """The least and the greatest value that an integer may have."""

    @property
    def bits(self) -> int:
        return FORMAT_BITS.get(self.format, 8)


@dataclasses.dataclass(frozen=True, repr=False)
class Scheme:
    """How the weights of one column are encoded."""

    name: str
    planes: tuple[int, ...]
    """A code is stored in pieces of these widths, lowest first. Each width divides 8."""
    scales: tuple[Field, ...]
    """The scale is the product of these, the widest first."""
    biases: tuple[Field, ...] = ()
    """Likewise. A product of two is subtracted, as in llama.cpp's k-quants."""
    offset: int = 0
    """A level is the code less this."""
    table: tuple[int, ...] | None = None
    """Or else it is the code's entry in this."""
    zero_points: tuple[Field, ...] = ()
    """It has one such field, or none."""
    fallback: str = "int8"
    """The nearest scheme that fits more depths."""

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return sum(self.planes)

    @property
    def fields(self) -> tuple[Field, ...]:
        return *self.scales, *self.biases, *self.zero_points

    @property
    def group(self) -> int:
        """How many neighbours have all their fields in common."""
        return self.scales[-1].span

    @property
    def multiple(self) -> int:
        """The depth must be a multiple of this. Block int8 takes any, with a short last block."""
        spans = (field.span for field in self.fields if field.span != WHOLE)
        return 1 if self.name.startswith("int8") else max(spans)

    @property
    def levels(self) -> tuple[int, ...]:
        """The level of each code."""
        return self.table or tuple(code - self.offset for code in range(2**self.bits))

    def combine(self, values: list[T]) -> tuple[T, T | None, T | None]:
        """Returns the scale, the bias and the zero point, from the values of `fields`."""
        scales, rest = values[: len(self.scales)], values[len(self.scales) :]
        factors: Any = scales, rest[: len(self.biases)]
        scale, bias = (f[0] * f[1] if len(f) == 2 else f[0] if f else None for f in factors)
        bias = -bias if len(self.biases) == 2 else bias  # pyright: ignore[reportOptionalOperand]
        return scale, bias, rest[-1] if self.zero_points else None  # pyright: ignore[reportReturnType]


class Conversions(Protocol):
    """How a backend turns 32-bit integers into float32."""

    from_integer: Callable[[Any], Any]
    from_bits: Callable[[Any], Any]
    from_half_bits: Callable[[Any], Any]


def field_value(field: Field, word: Any, shift: Any, convert: Conversions) -> Any:
    """Returns the field that lies `shift` bits up in an int32 word, on any backend."""
    bits = word if field.bits == 32 else (word >> shift) & (2**field.bits - 1)
    match field.format:
        case "f32" | "bf16":
            return convert.from_bits(bits << (32 - field.bits))
        case "f16":
            return convert.from_half_bits(bits)
        case "e4m3":  # A scale has no sign, and then this is a float16 with another bias.
            return convert.from_half_bits(bits << 7) * 256.0
        case "e8m0":
            return convert.from_bits(bits << 23) * 0.5
        case "i8":
            return convert.from_integer((bits ^ 128) - 128)
        case "u8" | "u4":
            return convert.from_integer(bits)


def _k_quant(format: Format, span: int, *bounds: int) -> tuple[Field, Field]:
    """Returns a float16 for every 256 weights, and each span's small multiplier of it."""
    return Field("f16", 256), Field(format, span, (bounds[0], bounds[1]))


def block_int8(block: int, *, has_zero_points: bool = False) -> Scheme:
    name = "int8" + f"_b{block}" * (block != 128) + "_z" * has_zero_points
    field = (Field("f32", block),)
    return Scheme(name, (8,), field, offset=128, zero_points=field * has_zero_points)


def mlx_affine(bits: int, group: int, format: Format = "f16") -> Scheme:
    name = f"mlx{bits}" + f"_g{group}" * (group != 64) + f"_{format}" * (format != "f16")
    field, fallback = (
        (Field(format, group),),
        "q8_0" if bits > 5 else "q5_1" if bits > 4 else "q4_1",
    )
    return Scheme(name, _planes(bits), field, field, fallback=fallback)


def _planes(bits: int) -> tuple[int, ...]:
    return tuple(width for width in (8, 4, 2, 1) if bits & width)


MLX_BITS = (2, 3, 4, 5, 6, 8)
_HALF = (Field("f16", 32),)
_SIX_BITS, _FOUR_BITS = _k_quant("u8", 32, 0, 63), _k_quant("u4", 16, 0, 15)
# These are the levels of llama.cpp's non-linear types, and twice the values of FP4's e2m1.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("q4_0", (4,), _HALF, offset=8),
        Scheme("q4_1", (4,), _HALF, _HALF),
        Scheme("q5_0", (4, 1), _HALF, offset=16),
        Scheme("q5_1", (4, 1), _HALF, _HALF),
        Scheme("q8_0", (8,), _HALF, offset=128),
        Scheme("q2_k", (2,), _FOUR_BITS, _FOUR_BITS, fallback="iq4_nl"),
        Scheme("q3_k", (2, 1), _k_quant("i8", 16, -32, 31), offset=4, fallback="iq4_nl"),
        Scheme("q4_k", (4,), _SIX_BITS, _SIX_BITS, fallback="q4_1"),
        Scheme("q5_k", (4, 1), _SIX_BITS, _SIX_BITS, fallback="q5_1"),
        Scheme("q6_k", (4, 2), _k_quant("i8", 16, -128, 127), offset=32, fallback="q8_0"),
        Scheme("iq4_nl", (4,), _HALF, table=_IQ4),
        Scheme("iq4_xs", (4,), _k_quant("i8", 32, -32, 31), table=_IQ4, fallback="iq4_nl"),
        Scheme("mxfp4", (4,), (Field("e8m0", 32),), table=_E2M1),
        Scheme("nvfp4", (4,), (Field("f32", WHOLE), Field("e4m3", 16)), table=_E2M1),
        block_int8(128),
        *(mlx_affine(bits, 64) for bits in MLX_BITS),
    )
}
"""The schemes that go by a name alone."""
