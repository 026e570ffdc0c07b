"""The specs of rotary position embeddings."""

import functools
import math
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


def axial_rope_2d(
    x: AnyArray,
    *,
    end_x: int,
    end_y: int,
    num_heads: int = 1,
    theta: float = 10000.0,
    repeat_factor: int = 1,
) -> AnyArray:
    """Is `rope` on each half of a head, with the column and then the row for the position."""
    xp, heads = namespace(x), x if x.ndim == 4 else x.reshape(*x.shape[:2], num_heads, -1)
    row, column = np.divmod(np.arange(x.shape[1]) // repeat_factor, end_x)
    pairs = zip(xp.split(heads, 2, -1), (column, row), strict=True)
    halves = [rope(*pair, theta=theta, interleaved=True) for pair in pairs]
    return xp.concatenate(halves, -1).reshape(x.shape)


def _axial_workload(dtype: str, shape: Shape) -> Workload:
    side, quarter = math.isqrt(shape[1]), shape[-1] // 4
    places = np.stack(np.divmod(np.arange(shape[1]), side)[::-1], -1)
    angles = places[..., None] * 10000.0 ** (-np.arange(quarter) / quarter)

    def stock(x: Array) -> Array:
        dtype = jnp.promote_types(x.dtype, jnp.float32)
        cos, sin = (f(angles).reshape(shape[1], 1, -1).astype(dtype) for f in (np.cos, np.sin))
        a, b = x[..., ::2], x[..., 1::2]
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(shape).astype(x.dtype)

    ours, types = (
        functools.partial(rlx.axial_rope_2d, end_x=side, end_y=side),
        array_types(dtype, shape),
    )
    return Workload(str(list(shape)), types, ours, stock, backward_reads_operands=False)


def _random_axial(d: Draw) -> Case:
    grid = {"end_x": d.few(), "end_y": d.few(), "repeat_factor": d.few()}
    return Case([(d.few(), math.prod(grid.values()), d.few(), 4 * d.few())], grid)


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
    ),
    Spec(
        rlx.axial_rope_2d,
        reference=axial_rope_2d,
        cases={
            "small": Case([(4, 6, 2, 8)], {"end_x": 3, "end_y": 2}),
            "ragged": Case(
                [(2, 70, 3 * 20)],
                {"end_x": 5, "end_y": 7, "repeat_factor": 2, "num_heads": 3, "theta": 100.0},
            ),
        },
        random_case=_random_axial,
        workload=_axial_workload,
        sizes=Sizes.of_shapes((1, 16, 2, 32), (2, 1024, 16, 64), (8, 4096, 16, 64)),
    ),
]
