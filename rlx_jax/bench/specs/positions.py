"""The spec of rotary position embeddings."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx_jax as rlx
from rlx_jax.bench.case import Case, Draw
from rlx_jax.bench.formulas import AnyArray, namespace
from rlx_jax.bench.spec import Spec
from rlx_jax.bench.workload import Function, Shape, Sizes, Tensor, Workload, array_types


def rope(
    x: AnyArray,
    positions: AnyArray | None = None,
    *,
    theta: float = 10000.0,
    frequencies: AnyArray | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> AnyArray:
    """Takes each pair of features for a complex number, and multiplies it by a phase."""
    xp, size = namespace(x), rotary_dim or x.shape[-1]
    rates = theta ** (-np.arange(0, size, 2) / size) if frequencies is None else frequencies
    positions = np.arange(x.shape[1]) if positions is None else positions
    count = len(rates)
    order = (
        np.arange(2 * count).reshape(count, 2).T.ravel() if interleaved else np.arange(2 * count)
    )
    z = x[..., order[:count]] + 1j * x[..., order[count:]]
    z = z * xp.exp(1j * positions[..., None, None] * rates)
    turned = xp.concatenate([z.real, z.imag], -1)[..., np.argsort(order)]
    return xp.concatenate([turned, x[..., 2 * count :]], -1)


def _with_learnt_frequencies(f: Function) -> Function:
    return lambda x, frequencies: f(x, frequencies=frequencies)


def _random_case(d: Draw) -> Case:
    return Case([(d.few(), d.size(), d.few(), 2 * d.few())], {"interleaved": d.flag()})


def _workload(dtype: str, shape: Shape) -> Workload:
    half = shape[-1] // 2
    frequencies = 10000.0 ** (-np.arange(half) / half)

    def stock(x: Array) -> Array:
        angles = jnp.arange(shape[1])[:, None, None] * jnp.asarray(frequencies)
        cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def pytorch(torch: ModuleType, x: Tensor) -> Tensor:
        angles = torch.arange(shape[1])[:, None, None] * torch.from_numpy(frequencies).float()
        cos, sin, a, b = angles.cos().to(x), angles.sin().to(x), x[..., :half], x[..., half:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    types = array_types(dtype, shape)
    return Workload(
        str(list(shape)), types, rlx.rope, stock, pytorch, backward_reads_operands=False
    )


SPECS = [
    Spec(
        rlx.rope,
        reference=rope,
        cases={
            "small": Case([(4, 3, 2, 10), (3,)], adapt=_with_learnt_frequencies),
            "ragged": Case(
                [(2, 13, 3, 80)], {"positions": np.arange(26).reshape(2, 13), "theta": 500.0}
            ),
            "interleaved": Case([(2, 5, 3, 24)], {"interleaved": True, "rotary_dim": 12}),
        },
        random_case=_random_case,
        workload=_workload,
        sizes=Sizes.of_shapes(
            (1, 16, 2, 32), (2, 2048, 16, 64), (4, 4096, 32, 128), (2, 1000, 9, 80)
        ),
    )
]
