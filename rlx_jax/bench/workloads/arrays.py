"""Reductions and the Fourier transform."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

import rlx_jax as rlx
from rlx_jax.bench.workloads.workload import Family, Shape, Workload


def _reduce(dtype: str, shape: Shape, op: str = "sum", axis: int | Shape = -1) -> Workload:
    def pytorch(torch: Any, x: Any) -> Any:
        return getattr(torch, {"max": "amax", "min": "amin"}.get(op, op))(x, axis)

    return Workload(
        f"{op} of {list(shape)} over {axis}",
        (ShapeDtypeStruct(shape, jnp.dtype(dtype)),),
        functools.partial(rlx.reduce, op=op, axis=axis),
        functools.partial(getattr(jnp, op), axis=axis),
        pytorch,
        backward_reads_operands=op not in ("sum", "mean"),
    )


def _fft(dtype: str, shape: Shape) -> Workload:
    def stock(x: Array) -> Array:
        real, imaginary = jnp.split(x, 2, -1)
        spectrum = jnp.fft.fft(real + 1j * imaginary)
        return jnp.concatenate([spectrum.real, spectrum.imag], -1)

    def pytorch(torch: Any, x: Any) -> Any:
        spectrum = torch.fft.fft(torch.complex(*x.float().chunk(2, -1)))
        return torch.cat([spectrum.real, spectrum.imag], -1)

    types = (ShapeDtypeStruct(shape, jnp.dtype(dtype)),)
    return Workload(str(list(shape)), types, rlx.fft, stock, pytorch, backward_reads_operands=False)


FAMILIES = {
    "reduce": Family(
        _reduce,
        small={"shape": (64, 256)},
        cpu={"shape": (4096, 1024)},
        accelerator={"shape": (32768, 4096)},
        awkward=(
            {"shape": (8, 1025, 576), "op": "max", "axis": (0, 2)},
            {"shape": (4096, 100), "op": "prod"},
        ),
    ),
    "fft": Family(
        _fft,
        small={"shape": (16, 256)},
        cpu={"shape": (1024, 2048)},
        accelerator={"shape": (8192, 2048)},
        awkward=(),
    ),
}
