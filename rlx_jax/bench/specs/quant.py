"""The specs of quantisation.

The shared tests pass floats and take gradients, so a case makes its integer operands from floats,
and multiplies a result that has no gradient by a vector that has one. Scales are powers of two, or
few-bit numbers, so that float32 and float64 agree on which side of a tie an element lies.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax import lax

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw, layer_case, normal
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, array_types

# References. They cover the options that the cases use, and `tests/test_quant_*.py` the others.

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _held(x: AnyArray) -> AnyArray:
    return x if isinstance(x, np.ndarray) else lax.stop_gradient(x)


def _round(z: AnyArray) -> AnyArray:
    xp = namespace(z)
    whole = xp.trunc(z)
    return whole + xp.sign(z) * (abs(z - whole) >= 0.5)


def quantize(x: AnyArray, scale: float, zero_point: int) -> AnyArray:
    return (_round(x / scale) + zero_point).clip(-128, 127).astype("i1")


def dequantize(q: AnyArray, scale: AnyArray, zero_point: int, *, axis: int) -> AnyArray:
    return (q.astype(scale.dtype) - zero_point) * scale


def fake_quantize(x: AnyArray, *, bits: int, axis: int, gradient: str) -> AnyArray:
    xp, top, held = namespace(x), 2 ** (bits - 1) - 1, _held(x)
    scale = abs(held).max(tuple(range(1, x.ndim)), keepdims=True) / top
    z = held / scale
    slope = 1 - xp.tanh(z) ** 2
    return scale * _round(z) + slope * (x - held)


def fake_quantize_lsq(x: AnyArray, scale: AnyArray, *, bits: int, axis: int) -> AnyArray:
    top, z = 2 ** (bits - 1) - 1, _held(x / scale)
    levels, is_inside = _round(z).clip(-top, top), abs(z) <= top
    by_scale = (levels - z * is_inside) * (scale - _held(scale))
    return _held(scale) * levels + is_inside * (x - _held(x)) + by_scale


def synth_reconstruct(indices: AnyArray, codebook: AnyArray) -> AnyArray:
    length = codebook.shape[1]
    k = np.arange(indices.shape[1] * length)
    return codebook[indices[:, k // length], k % length].T


def synth_matmul(x: AnyArray, indices: AnyArray, codebook: AnyArray) -> AnyArray:
    return x @ synth_reconstruct(indices, codebook)


def q_matmul(
    x: AnyArray, kernel: AnyArray, *, multiplier: float, x_zero_point: int, kernel_zero_point: int
) -> AnyArray:
    total = (x.astype("i4") - x_zero_point) @ (kernel.astype("i4") - kernel_zero_point)
    return quantize(total, 1 / multiplier, 0)


def q_conv_2d(
    x: AnyArray, kernel: AnyArray, *, multiplier: float, x_zero_point: int, kernel_zero_point: int
) -> AnyArray:
    """Returns the convolution with a 3 × 3 kernel and the padding "SAME"."""
    _, height, width, _ = x.shape
    padded = namespace(x).pad(x.astype("i4") - x_zero_point, [(0, 0), (1, 1), (1, 1), (0, 0)])
    taps = (
        padded[:, i : i + height, j : j + width] @ (kernel[i, j].astype("i4") - kernel_zero_point)
        for i, j in np.ndindex(3, 3)
    )
    return quantize(functools.reduce(operator.add, taps), 1 / multiplier, 0)


def scaled_quant_scale(x: AnyArray, *, format: str, layout: str) -> AnyArray:
    """Returns the scales of e2m1 in the layout "mx"."""
    xp, blocks = namespace(x), -(-x.shape[-1] // 32)
    padded = xp.pad(abs(_held(x)), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)])
    peak = padded.reshape(*x.shape[:-1], blocks, 32).max(-1)
    powers = xp.asarray(2.0 ** np.arange(-20, 12), x.dtype)
    return xp.where(peak == 0, 1, powers[(6 * powers < peak[..., None]).sum(-1)])


def scaled_dequantize(codes: AnyArray, scale: AnyArray, *, format: str, layout: str) -> AnyArray:
    return codes * scale[..., np.arange(codes.shape[-1]) // 32]


def scaled_quantize(x: AnyArray, *, dtype: object, **options: str) -> tuple[AnyArray, AnyArray]:
    xp, scale = namespace(x), scaled_quant_scale(x, **options)
    z = scaled_dequantize(x, 1 / scale, **options)
    codes = xp.zeros_like(z)
    for code, (below, above) in enumerate(itertools.pairwise(_E2M1)):
        middle = (below + above) / 2
        codes = xp.where(abs(z) >= middle if code % 2 else abs(z) > middle, above, codes)
    return xp.sign(z) * codes + (z - _held(z)), scale


def scaled_grouped_matmul(
    x: AnyArray,
    kernel: AnyArray,
    x_scale: AnyArray,
    kernel_scale: AnyArray,
    experts: AnyArray,
    bias: AnyArray,
    *,
    x_format: str,
    kernel_format: str,
    layout: str,
) -> AnyArray:
    x = scaled_dequantize(x, x_scale, format=x_format, layout=layout)
    kernel = scaled_dequantize(kernel, kernel_scale, format=kernel_format, layout=layout)
    products = ((experts == e)[:, None] * (x @ kernel[e].T) for e in range(len(kernel)))
    return sum(products, bias[experts])


# Cases

_MXFP4 = {"format": "e2m1", "layout": "mx"}
_REQUANTIZATION = {"multiplier": 2.0**-8, "x_zero_point": 3, "kernel_zero_point": -2}


def _int8(x: AnyArray) -> AnyArray:
    return (x.astype("f4") * 40).clip(-128, 127).astype("i1")


def _indices(x: AnyArray, count: int) -> AnyArray:
    return (abs(x.astype("f4") * 64).astype("i4") % count).astype("u1")


def _weighted_case(
    shapes: Sequence[Shape], columns: int, options: Mapping[str, object], call: Function
) -> Case:
    """Returns a case whose last operand weights the columns of a result of levels or codes."""

    def adapt(f: Function) -> Function:
        def run(*operands: AnyArray) -> AnyArray:
            y, weights = call(f, *operands[:-1]), operands[-1]
            wide = "f8" if weights.dtype == np.float64 else "f4"
            row = weights.astype(wide).reshape(*[1] * (y.ndim - 1), columns)
            return (y.astype(wide) * row).astype(weights.dtype)

        return run

    return Case([*shapes, (columns,)], options, adapt=adapt)


def _quantize_case(shape: Shape) -> Case:
    return _weighted_case([shape], shape[-1], {}, lambda f, x: f(x, 2.0**-6, -5))


def _dequantize_case(shape: Shape) -> Case:
    return Case([shape, shape[-1:]], {"axis": -1}, adapt=lambda f: lambda x, s: f(_int8(x), s, 3))


def _fake_case(shape: Shape) -> Case:
    x = normal(*shape, dtype="float64").clip(-3.5, 3.5)
    x[..., 0] = 3.5  # Each sample's scale is then 0.5.
    return Case([shape], {"bits": 4, "axis": 0, "gradient": "tanh"}, values=[x])


def _lsq_case(shape: Shape) -> Case:
    scale = (3 + np.arange(shape[-1]) % 5) / 16
    x = np.round(normal(*shape, dtype="float64") * 256) / 256
    return Case([shape, shape[-1:]], {"bits": 4, "axis": -1}, values=[x, scale])


def _reconstruct_case(shape: Shape) -> Case:
    # The transpose puts the axis that the tests shard first.
    return layer_case([shape], [(5, 2)], call=lambda f, x, codebook: f(_indices(x, 5), codebook).T)


def _synth_case(shape: Shape) -> Case:
    *batch, depth, columns = shape
    length = math.gcd(depth, 4)
    indices = np.random.default_rng(0).integers(13, size=(columns, depth // length), dtype="u1")
    return layer_case([(*batch, depth)], [(13, length)], call=lambda f, x, c: f(x, indices, c))


def _integer_case(x: Shape, kernel: Shape) -> Case:
    def call(f: Function, x: AnyArray, flat: AnyArray) -> AnyArray:
        return f(_int8(x), _int8(flat).reshape(kernel))

    return _weighted_case([x, (math.prod(kernel),)], kernel[-1], _REQUANTIZATION, call)


def _q_matmul_case(shape: Shape) -> Case:
    return _integer_case(shape[:-1], shape[-2:])


def _q_conv_case(shape: Shape) -> Case:
    return _integer_case(shape[:-1], (3, 3, *shape[-2:]))


def _scale_case(shape: Shape) -> Case:
    return _weighted_case([shape], -(-shape[-1] // 32), _MXFP4, lambda f, x: f(x))


def _codes_case(shape: Shape) -> Case:
    return _weighted_case([shape], shape[-1], _MXFP4, lambda f, x: f(x, dtype=x.dtype)[0])


def _decoding_case(shape: Shape) -> Case:
    return Case([shape, (*shape[:-1], -(-shape[-1] // 32))], _MXFP4)


def _grouped_case(shape: Shape) -> Case:
    (rows, depth, columns), count = shape, 3
    blocks = -(-depth // 32)

    def call(f: Function, x: AnyArray, x_scale: AnyArray, *weights: AnyArray) -> AnyArray:
        kernel, kernel_scale, bias = weights
        return f(x, kernel, x_scale, kernel_scale, _indices(x[:, 0], count), bias)

    weights = [(count, columns, depth), (count, columns, blocks), (count, columns)]
    options = {"x_format": "e4m3", "kernel_format": "e2m1", "layout": "mx"}
    return layer_case([(rows, depth), (rows, blocks)], weights, options, call)


def _spec(
    reference: Function,
    case: Callable[[Shape], Case],
    shapes: tuple[Shape, Shape, Shape, Shape],
    random_shape: Callable[[Draw], Shape] = Draw.rows,
    *,
    widens_result: bool = False,
) -> Spec:
    """Returns a spec from the shapes of its small and ragged cases, and a CPU's and a GPU's."""
    small, ragged, cpu, accelerator = shapes

    def workload(dtype: str, shape: Shape) -> Workload:
        own = case(shape)
        types = array_types(dtype, *filter(None, own.shapes))
        return Workload(
            str(list(shape)),
            types,
            *spec.functions(own),
            values=lambda: [x for x in own.operands(dtype) if x is not None],
        )

    spec = Spec(
        getattr(rlx.quant, reference.__name__),
        reference=reference,
        cases={"small": case(small), "ragged": case(ragged)},
        random_case=lambda draw: case(random_shape(draw)),
        workload=workload,
        sizes=Sizes.of_shapes(ragged, cpu, accelerator),
        widens_result=widens_result,
    )
    return spec


_ROWS = (4, 3, 10), (13, 75), (2048, 1024), (8192, 4096)
_BLOCKS = (4, 2, 35), *_ROWS[1:]
_MATMULS = (512, 1024, 1024), (4096, 4096, 4096)

SPECS = [
    _spec(quantize, _quantize_case, _ROWS),
    _spec(dequantize, _dequantize_case, _ROWS, widens_result=True),
    _spec(fake_quantize, _fake_case, _ROWS),
    _spec(fake_quantize_lsq, _lsq_case, _ROWS),
    _spec(
        synth_reconstruct,
        _reconstruct_case,
        ((4, 6), (37, 19), (1024, 512), (4096, 2048)),
        lambda d: (d.size(), d.size()),
    ),
    _spec(
        synth_matmul,
        _synth_case,
        ((4, 3, 8, 10), (7, 12, 530), *_MATMULS),
        lambda d: (*d.rows(), 5 * d.size()),
    ),
    _spec(
        q_matmul,
        _q_matmul_case,
        ((4, 3, 8, 10), (13, 37, 19), *_MATMULS),
        lambda d: (*d.rows(), d.size()),
    ),
    _spec(
        q_conv_2d,
        _q_conv_case,
        ((4, 3, 3, 2, 5), (2, 7, 5, 3, 9), (4, 32, 32, 64, 64), (32, 56, 56, 128, 128)),
        lambda d: (d.few(), d.few(), d.few(), d.few(), d.size()),
    ),
    _spec(scaled_quant_scale, _scale_case, _BLOCKS),
    _spec(scaled_quantize, _codes_case, _BLOCKS),
    _spec(scaled_dequantize, _decoding_case, _BLOCKS, widens_result=True),
    _spec(
        scaled_grouped_matmul,
        _grouped_case,
        ((4, 35, 3), (21, 70, 7), (1024, 256, 512), (4096, 1024, 2048)),
        lambda d: (d.size(), d.size(), d.few()),
        widens_result=True,
    ),
]
