"""The specs of the ops on packed weights. The `gguf` package decodes the references' weights."""

import dataclasses
import functools
import math
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import rlx_jax as rlx
from rlx_jax.bench.case import LAYER_TOLERANCES, Case, Draw, as_indices
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Workload, array_types

# These are the bytes of a block at which its float16 fields start.
_HALVES = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_k": (0, 2), "q5_k": (0, 2), "q2_k": (80, 82)}
_HALVES |= {"q3_k": (108,), "q6_k": (208,), "mxfp4": ()}


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Random GGUF blocks for `[..., in, out]` weights, as large as an initialiser's."""

    scheme: str
    shape: Shape

    @functools.cached_property
    def data(self) -> np.ndarray:
        *stack, depth, columns = self.shape
        length, size = gguf.GGML_QUANT_SIZES[self._type]
        random = np.random.default_rng(self.shape)
        blocks = random.integers(256, size=(math.prod(self.shape) // length, size), dtype=np.uint8)

        def set_scales(rows: np.ndarray, scale: float) -> np.ndarray:
            for at in _HALVES.get(self.scheme, (0,)):
                halves = np.float16(scale * random.uniform(0.5, 1, (len(rows), 1)))
                rows[:, at : at + 2] = np.asarray(halves).view(np.uint8)
            if self.scheme == "mxfp4":
                rows[:, 0] = 128 + round(math.log2(scale)) - random.integers(2, size=len(rows))
            return rows

        usual = gguf.dequantize(set_scales(blocks[:64], 1.0), self._type)
        scale = float(np.mean(np.square(usual)) * depth) ** -0.5
        return set_scales(blocks, scale).reshape(*stack, columns, -1)

    @property
    def _type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.scheme.upper()]

    @functools.cached_property
    def dense(self) -> np.ndarray:
        return gguf.dequantize(self.data, self._type).swapaxes(-1, -2)

    @functools.cached_property
    def packed(self) -> rlx.quant.Packed:
        with jax.ensure_compile_time_eval():
            return jax.device_get(rlx.quant.Packed.from_gguf(self.data, self.scheme))

    def given_to(self, f: Any) -> Any:
        """Returns the weights as a case's op takes them, or as its reference does."""
        return self.dense if f.func.__module__ == __name__ else self.packed


# References


def dequant_matmul(x: AnyArray, kernel: np.ndarray) -> AnyArray:
    return x @ kernel.astype(x.dtype)


def dequant_grouped_matmul(x: AnyArray, kernel: np.ndarray, experts: AnyArray) -> AnyArray:
    xp = namespace(x)
    return xp.einsum("mk,mkn->mn", x, xp.asarray(kernel, x.dtype)[experts])


def dequant_grouped_matmul_mlx(
    x: AnyArray,
    words: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    experts: AnyArray,
    *,
    bits: int,
) -> AnyArray:
    stream = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    codes = stream.reshape(*scales.shape, -1, bits) @ 2.0 ** np.arange(bits)
    weights = codes * scales[..., None] + biases[..., None]
    return dequant_grouped_matmul(x, weights.reshape(*scales.shape[:2], -1).mT, experts)


def dequant_moe_weights(kernel: np.ndarray) -> np.ndarray:
    return kernel


# Cases


def matmul_case(x: Shape, columns: int, scheme: str, *, is_transposed: bool = False) -> Case:
    blocks = Blocks(scheme, (columns, x[-1]) if is_transposed else (x[-1], columns))

    def adapt(f: Function) -> Function:
        return lambda x: f(x, blocks.given_to(f).T if is_transposed else blocks.given_to(f))

    return Case([x], adapt=adapt, tolerances=LAYER_TOLERANCES)


def grouped_case(x: Shape, count: int, columns: int, scheme: str) -> Case:
    blocks = Blocks(scheme, (count, x[-1], columns))

    def adapt(f: Function) -> Function:
        return lambda x: f(x, blocks.given_to(f), as_indices(x[:, 0], count))

    return Case([x], adapt=adapt, tolerances=LAYER_TOLERANCES)


def _mlx_case(x: Shape, columns: int, bits: int, group: int = 32) -> Case:
    random, shape = np.random.default_rng(x), (3, columns, x[-1] // group)
    words = random.integers(2**32, size=(3, columns, x[-1] * bits // 32), dtype=np.uint32)
    scales = np.asarray(random.uniform(0.2, 0.4, shape) / 2**bits, np.float16)
    weights = words, scales, -scales * 2 ** (bits - 1)

    def adapt(f: Function) -> Function:
        return lambda x: f(x, *weights, as_indices(x[:, 0], 3))

    return Case([x], {"bits": bits}, adapt=adapt, tolerances=LAYER_TOLERANCES)


def _unpacking_case(rows: int, shape: Shape, scheme: str) -> Case:
    """The op has no floating-point operand, so this scales its result by one."""
    blocks = Blocks(scheme, shape)

    def adapt(f: Function) -> Function:
        return lambda x: x[:, :1] * f(blocks.given_to(f)).reshape(1, -1).astype(x.dtype)

    return Case([(rows, 2)], adapt=adapt, tolerances=LAYER_TOLERANCES)


def _random_weights(d: Draw) -> tuple[int, str]:
    scheme = d.one_of(["q4_0", "q5_1", "q8_0", "iq4_nl", "mxfp4", "q2_k", "q4_k", "q6_k"])
    return (256 if scheme.endswith("k") else 32) * d.few(), scheme


def _random_matmul(d: Draw) -> Case:
    depth, scheme = _random_weights(d)
    return matmul_case((*d.rows()[:-1], depth), d.size(), scheme)


def _random_grouped(d: Draw) -> Case:
    depth, scheme = _random_weights(d)
    return grouped_case((d.size(), depth), d.few(), d.size(), scheme)


# Workloads


def _matmul_workload(dtype: str, shape: Shape, scheme: str = "q4_0") -> Workload:
    blocks = Blocks(scheme, shape[1:])
    return Workload(
        f"{list(shape[:2])} × {scheme}{list(shape[1:])}",
        array_types(dtype, shape[:2]),
        lambda x: rlx.dequant_matmul(x, blocks.packed),
        lambda x: dequant_matmul(x, blocks.dense),
    )


def _grouped_workload(dtype: str, shape: Shape) -> Workload:
    blocks = Blocks("q4_0", (8, *shape[1:]))
    experts = np.sort(np.random.default_rng(0).integers(8, size=shape[0], dtype=np.int32))
    lengths = np.bincount(experts, minlength=8).astype(np.int32)
    return Workload(
        f"{list(shape[:2])} × q4_0{list(blocks.shape)}",
        array_types(dtype, shape[:2]),
        lambda x: rlx.dequant_grouped_matmul(x, blocks.packed, experts),
        lambda x: lax.ragged_dot(x, jnp.asarray(blocks.dense, x.dtype), jnp.asarray(lengths)),
    )


SPECS = [
    Spec(
        rlx.dequant_matmul,
        reference=dequant_matmul,
        cases={
            "small": matmul_case((4, 32), 10, "q4_0"),
            "ragged": matmul_case((130, 1280), 200, "q4_k"),
        },
        random_case=_random_matmul,
        workload=_matmul_workload,
        sizes=Sizes(
            {"shape": (4, 64, 96)},
            {"shape": (4, 4096, 4096)},
            {"shape": (16, 4096, 14336)},
            (
                {"shape": (1000, 576, 1000), "scheme": "q8_0"},
                {"shape": (1, 2048, 2048), "scheme": "q4_k"},
            ),
        ),
    ),
    Spec(
        rlx.dequant_grouped_matmul,
        reference=dequant_grouped_matmul,
        cases={
            "small": grouped_case((12, 32), 4, 10, "q8_0"),
            "ragged": grouped_case((150, 96), 5, 70, "mxfp4"),
        },
        random_case=_random_grouped,
        workload=_grouped_workload,
        sizes=Sizes.of_shapes((64, 32, 48), (1024, 256, 512), (4096, 1024, 2048)),
    ),
    Spec(
        rlx.quant.dequant_grouped_matmul_mlx,
        reference=dequant_grouped_matmul_mlx,
        cases={"small": _mlx_case((12, 32), 10, 4), "ragged": _mlx_case((70, 128), 33, 3, 64)},
        random_case=lambda d: _mlx_case((d.size(), 64), d.size(), d.one_of([2, 4, 5, 6, 8])),
    ),
    Spec(
        rlx.quant.dequant_moe_weights,
        reference=dequant_moe_weights,
        cases={
            "small": _unpacking_case(4, (2, 32, 1), "q4_1"),
            "ragged": _unpacking_case(3, (3, 256, 70), "q3_k"),
        },
        random_case=lambda d: _unpacking_case(d.few(), (d.few(), 64, d.size()), "q5_0"),
    ),
]
