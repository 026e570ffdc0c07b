"""The spec of the Fourier transform, whose axis holds the real parts and then the imaginary."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Shape, Sizes, Tensor, Workload, array_types


def fft(x: AnyArray, axis: int = -1, *, inverse: bool = False) -> AnyArray:
    """Multiplies by the matrix of the discrete Fourier transform."""
    xp, count = namespace(x), x.shape[axis] // 2
    turns = np.outer(np.arange(count), np.arange(count)) / count
    real, imaginary = xp.split(xp.moveaxis(x, axis, -1), 2, -1)
    z = (real + 1j * imaginary) @ np.exp((2j if inverse else -2j) * np.pi * turns)
    return xp.moveaxis(xp.concatenate([z.real, z.imag], -1), -1, axis)


def _workload(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array) -> Array:
        real, imaginary = jnp.split(x, 2, -1)
        spectrum = jnp.fft.fft(real + 1j * imaginary)
        return jnp.concatenate([spectrum.real, spectrum.imag], -1)

    def pytorch(torch: ModuleType, x: Tensor) -> Tensor:
        spectrum = torch.fft.fft(torch.complex(*x.float().chunk(2, -1)))
        return torch.cat([spectrum.real, spectrum.imag], -1)

    types = array_types(dtype, shape)
    return Workload(str(list(shape)), types, rlx.fft, stock, pytorch, backward_reads_operands=False)


SPECS = [
    Spec(
        rlx.fft,
        reference=fft,
        cases={
            "small": Case([(4, 3, 10)]),
            "ragged": Case([(3, 2 * 101, 5)], {"axis": 1, "inverse": True}),  # 101 is prime.
        },
        random_case=lambda d: Case([(d.few(), 2 * d.size())], {"inverse": d.flag()}),
        workload=_workload,
        sizes=Sizes.of_shapes((16, 256), (1024, 2048), (8192, 2048)),
        widens_result=True,
    )
]
