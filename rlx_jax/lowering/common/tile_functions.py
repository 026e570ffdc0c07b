"""Elementwise functions in the form in which a native kernel runs them.

Inside a kernel every value is a tile of one shape, and every float is float32. A `TileFunction`
replays a jaxpr under those rules, whatever shapes and dtypes it was traced for. Only a cast that
the user wrote still rounds to 16 bits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters import partial_eval

from rlx_jax.ir.equations import KernelPrimitive, caps_of
from rlx_jax.ir.kinds import OpCaps
from rlx_jax.ir.shapes import Atom, aval_of
from rlx_jax.ir.walk import sub_jaxprs, walk

ARITHMETIC = frozenset(
    (  # noqa: SIM905
        "add sub mul div neg abs sign max min square integer_pow pow sqrt rsqrt exp exp2 log log1p "
        "tanh logistic floor ceil eq ne lt le gt ge and or not select_n convert_element_type "
        "broadcast_in_dim float32 int32 bool"
    ).split()
) | {"rounding to bfloat16"}
"""The primitives and dtypes that Triton and Mosaic TPU can both generate."""

_ON_BOOLS = frozenset({"and", "or", "not", "eq", "ne", "convert_element_type", "broadcast_in_dim"})
_ON_INTEGERS = _ON_BOOLS | {"add", "sub", "mul", "neg", "abs", "max", "min", "lt", "le", "gt", "ge"}
CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
"""The primitives that only call a jaxpr, which a replay enters."""
# A derivative is taken before a jaxpr gets here, so `stop_gradient` has done its work.
_IDENTITIES = ("stop_gradient", "copy", "name")


class NotElementwise(Exception):
    """A function holds something that no tile can compute. The arguments name it."""


def tile_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which a kernel holds values of `dtype`."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


@dataclasses.dataclass(frozen=True, eq=False)
class TileFunction:
    """A function from tiles to a list of tiles. The inputs broadcast to the first one's shape."""

    jaxpr: Jaxpr
    expand: Callable[[JaxprEqn], Jaxpr] | None = None
    """Gives the body of a call of one of our own kernels, such as a custom op."""

    @classmethod
    def trace(
        cls,
        f: Callable[..., object],
        types: Sequence[ShapeDtypeStruct],
        expand: Callable[[JaxprEqn], Jaxpr] | None = None,
    ) -> "TileFunction":
        """Traces `f`, and drops what its results do not need, such as a derivative's forward."""
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            closed = jax.make_jaxpr(f)(*types)
        if closed.consts:
            raise NotElementwise("captured arrays")
        return cls(partial_eval.dce_jaxpr(closed.jaxpr, True, instantiate=True)[0], expand)

    def __call__(self, *tiles: Array) -> list[Array]:
        shape = tiles[0].shape
        return self._replay(self.jaxpr, [jnp.broadcast_to(tile, shape) for tile in tiles], shape)

    def reads(self, index: int) -> bool:
        """Returns whether any result depends on that input."""
        return partial_eval.dce_jaxpr(self.jaxpr, True)[1][index]

    @functools.cached_property
    def needs(self) -> frozenset[str]:
        """The primitives, dtypes and roundings that a backend must generate in order to run it."""
        types = [ShapeDtypeStruct((2, 2), tile_dtype(aval_of(v).dtype)) for v in self.jaxpr.invars]
        needs = {"float32"}
        for visit in walk(jax.make_jaxpr(self.__call__)(*types)):
            name, dtype = visit.eqn.primitive.name, aval_of(visit.eqn.outvars[0]).dtype
            if name in CALLS:
                continue
            is_rounding = name == "convert_element_type" and dtype != tile_dtype(dtype)
            needs |= {name, f"rounding to {dtype}" if is_rounding else dtype.name}
            needs.update(_unusual_operands(visit.eqn))
        return frozenset(needs)

    def _replay(self, jaxpr: Jaxpr, tiles: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        if jaxpr.constvars:
            raise NotElementwise("captured arrays")
        values = dict(zip(jaxpr.invars, tiles, strict=True))
        tests: dict[Atom, Array] = {}  # The boolean behind each number that was made from one.

        def read(atom: Atom) -> Array:
            if not isinstance(atom, Literal):
                return values[atom]
            dtype = tile_dtype(aval_of(atom).dtype)
            return jnp.full(shape, np.asarray(atom.val).astype(dtype), dtype)

        for eqn in jaxpr.eqns:
            inputs = list(map(read, eqn.invars))
            if eqn.primitive.name in CALLS:
                results = self._replay(next(sub_jaxprs(eqn)), inputs, shape)
            elif isinstance(eqn.primitive, KernelPrimitive) and self.expand:
                results = self._replay(self.expand(eqn), inputs, shape)
            elif eqn.primitive.name == "mul" and (side := _factor_in(eqn, tests)) is not None:
                # XLA makes `x * (x > 0)` a select, which gives 0 and not NaN for an infinite `x`.
                other = inputs[1 - side]
                results = [lax.select(tests[eqn.invars[side]], other, jnp.zeros_like(other))]
            else:
                results = [_apply(eqn, inputs)]
                if eqn.primitive.name == "convert_element_type" and inputs[0].dtype == np.bool_:
                    tests[eqn.outvars[0]] = inputs[0]
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def _factor_in(eqn: JaxprEqn, tests: dict[Atom, Array]) -> int | None:
    """Returns which operand of an equation is among `tests`, if one is."""
    variables = (not isinstance(atom, Literal) and atom in tests for atom in eqn.invars)
    return next((side for side, is_test in enumerate(variables) if is_test), None)


def _unusual_operands(eqn: JaxprEqn) -> list[str]:
    """Names a use of a primitive that backends lack though they have it for floats."""
    name, dtypes = eqn.primitive.name, [aval_of(atom).dtype for atom in eqn.invars]
    if name == "select_n":
        return [] if dtypes[0] == np.bool_ else ["select_n by an index"]
    usual = _ON_BOOLS if dtypes[-1] == np.bool_ else _ON_INTEGERS
    is_usual = jnp.issubdtype(dtypes[-1], jnp.floating) or name in usual
    return [] if is_usual else [f"{name} of {dtypes[-1]}"]


def _apply(eqn: JaxprEqn, tiles: Sequence[Array]) -> Array:
    name, params = eqn.primitive.name, eqn.params
    if name in _IDENTITIES or (name == "broadcast_in_dim" and _is_numpy_broadcast(params)):
        return tiles[0]
    if name == "convert_element_type":
        return tiles[0].astype(params["new_dtype"]).astype(tile_dtype(params["new_dtype"]))
    if name in ("max", "min") and tiles[0].dtype == np.float32:
        # Triton's own would give the other operand for a NaN.
        wins = (lax.gt if name == "max" else lax.lt)(*tiles)
        return lax.select(wins | (tiles[0] != tiles[0]), *tiles)
    if name == "one_minus_square":  # From JAX 0.12 on, this is the derivative of `tanh`.
        return (1 - tiles[0]) * (1 + tiles[0])
    if name == "add_any":  # Autodiff makes this sum, which not every Pallas backend knows.
        return lax.add(*tiles)
    if OpCaps.ELEMENTWISE not in caps_of(eqn) or isinstance(eqn.primitive, KernelPrimitive):
        # A backend may know this primitive for single elements, so the bare name would mislead.
        raise NotElementwise(f"elementwise form of {name}")
    result = eqn.primitive.bind(*tiles, **params)
    return result.astype(tile_dtype(result.dtype))


def _is_numpy_broadcast(params: dict[str, Any]) -> bool:
    """Returns whether the axes line up from the right. A tile has had such a broadcast already."""
    axes, rank = params["broadcast_dimensions"], len(params["shape"])
    return tuple(axes) == tuple(range(rank - len(axes), rank))
