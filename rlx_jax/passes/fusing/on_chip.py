"""A chain's steps as a native kernel runs them: on tiles of one shape, with floats in float32."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Primitive

from rlx_jax.ir.equations import KernelPrimitive, caps_of
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.ir.walk import sub_jaxprs, walk
from rlx_jax.lowering.common.chains import Chain, on_chip_dtype
from rlx_jax.primitives.call import Call
from rlx_jax.primitives.programs import common_program


@dataclasses.dataclass(frozen=True)
class Bound:
    """A primitive with its parameters."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Bound":
        params = eqn.params | ({"sharding": None} if "sharding" in eqn.params else {})
        return cls(eqn.primitive, tuple(sorted(params.items())))

    def __call__(self, *operands: Array) -> Array:
        return self.primitive.bind(*operands, **dict(self.params))


@dataclasses.dataclass(frozen=True)
class _Cast:
    dtype: np.dtype

    def __call__(self, x: Array) -> Array:
        return x.astype(self.dtype).astype(on_chip_dtype(self.dtype))


def _unchanged(x: Array) -> Array:
    return x


def widened(eqn: JaxprEqn) -> Callable[..., Array]:
    """An ELEMENTWISE equation for tiles. A cast that the user wrote still rounds."""
    if eqn.primitive.name == "convert_element_type":
        return _Cast(eqn.params["new_dtype"])
    return _unchanged if eqn.primitive.name == "stop_gradient" else Bound.of(eqn)


class _Lacking(Exception):
    """Names what a body has that no tile can."""


@dataclasses.dataclass(frozen=True)
class Body:
    """A kernel's common body. It is traced for the call's own types, on which it may depend."""

    call: Call
    types: tuple[jax.ShapeDtypeStruct, ...]

    @functools.cached_property
    def _jaxpr(self) -> Any:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.make_jaxpr(common_program(self.call))(*self.types).jaxpr

    def __call__(self, *tiles: Array) -> Array:
        return _on_tiles(self._jaxpr, tiles, tiles[0].shape)[0]


def _on_tiles(jaxpr: Any, tiles: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    if jaxpr.constvars:
        raise _Lacking("captured arrays")
    values = dict(zip(jaxpr.invars, tiles, strict=True))

    def read(atom: Any) -> Array:
        dtype = on_chip_dtype(atom.aval.dtype)
        if isinstance(atom, Literal):
            return jnp.full(shape, np.asarray(atom.val).astype(dtype), dtype)
        return values[atom]

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
        if name in ("jit", "custom_jvp_call"):
            results = _on_tiles(next(sub_jaxprs(eqn)), inputs, shape)
        elif name == "broadcast_in_dim" and _lines_up(eqn):
            results = inputs
        elif OpCaps.ELEMENTWISE in caps_of(eqn) and not isinstance(eqn.primitive, KernelPrimitive):
            results = [widened(eqn)(*inputs)]
        else:
            raise _Lacking(name)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _lines_up(broadcast: JaxprEqn) -> bool:
    """Whether it is NumPy's, which a tile has had already."""
    axes, rank = broadcast.params["broadcast_dimensions"], len(broadcast.params["shape"])
    return tuple(axes) == tuple(range(rank - len(axes), rank))


@functools.lru_cache(maxsize=256)
def with_needs(chain: Chain, inputs: int) -> Chain:
    """The chain, knowing what a kernel must have to run it on that many inputs."""
    try:
        closed = jax.make_jaxpr(chain.on_chip)(*[jax.ShapeDtypeStruct((2, 2), "f4")] * inputs)
    except _Lacking as lacking:
        return dataclasses.replace(chain, needs=frozenset(lacking.args))
    needs = set()
    for visit in walk(closed):
        eqn: Any = visit.eqn
        dtype = eqn.outvars[0].aval.dtype
        is_rounding = eqn.primitive.name == "convert_element_type" and dtype != on_chip_dtype(dtype)
        needs.add(f"rounding to {dtype}" if is_rounding else dtype.name)
        needs.add(eqn.primitive.name)
    return dataclasses.replace(chain, needs=frozenset(needs - {"jit", "custom_jvp_call"}))
