"""Runs the common lowerings' formulas on a kernel's registers.

Those formulas are plain jnp on a tile, with a column for what each row has and a row for what each
column has. Mosaic GPU cannot broadcast like that, and lacks some primitives. So `compute` traces a
formula, and replays it with every broadcast made explicit.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from rlx_jax.ir.shapes import aval_of
from rlx_jax.ir.walk import sub_jaxprs
from rlx_jax.lowering.common.tile_functions import ARITHMETIC, CALLS
from rlx_jax.lowering.mosaic_gpu.launching import uses_fast_math
from rlx_jax.lowering.mosaic_gpu.registers import ACROSS, DOWN, Line, Registers, Value

GENERATED = ARITHMETIC - {"pow"} | {"erf", "erfc", "expm1", "sin", "cos", "rounding to float16"}
"""The steps of a chain that these kernels can run."""

# A formula is traced at this shape, so that a result's shape tells along which axes it varies.
_TRACED = (3, 5)
_SHAPES = {DOWN: (_TRACED[0], 1), ACROSS: (1, _TRACED[1])}
_UNCHANGED = ("broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy")
_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")


def compute(registers: Registers, f: Callable[..., Any], *args: Any) -> Any:
    """Returns `f(*args)`, for pytrees of tiles, lines and scalars.

    `f` sees a line as a column or a row. It may do elementwise work, and reduce along one axis. It
    may close over scalars, but not over tiles.
    """
    leaves, structure = jax.tree.flatten(args, lambda leaf: isinstance(leaf, Line))
    closed, types = jax.make_jaxpr(lambda *own: f(*structure.unflatten(own)), return_shape=True)(
        *map(_traced_type, leaves)
    )
    results = _replay(registers, closed.jaxpr, [*closed.consts, *leaves])
    pairs = zip(results, jax.tree.leaves(types), strict=True)
    return jax.tree.structure(types).unflatten(_fit(registers, v, t.shape) for v, t in pairs)


def _traced_type(value: Value) -> ShapeDtypeStruct:
    if isinstance(value, Line):
        return ShapeDtypeStruct(_SHAPES[value.axis], value.values.dtype)
    return ShapeDtypeStruct(_TRACED if jnp.ndim(value) else (), jnp.result_type(value))


def _fit(registers: Registers, value: Value, shape: Sequence[int]) -> Value:
    """Broadcasts a value along the axes that it has in the formula, where its shape is `shape`."""
    axes = [axis for axis, size in enumerate(_TRACED) if size in shape]
    return registers.broadcast(value, axes[0] if len(axes) == 1 else None) if axes else value


def _replay(registers: Registers, jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Value]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return (
            np.asarray(atom.val, aval_of(atom).dtype) if isinstance(atom, Literal) else values[atom]
        )

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if name in CALLS:
            results = _replay(registers, next(sub_jaxprs(eqn)), operands)
        elif name in _UNCHANGED:
            results = operands[:1]
        elif name in _REDUCTIONS:
            results = [_reduce(registers, eqn, operands[0])]
        else:
            results = [_elementwise(registers, eqn, operands)]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _elementwise(registers: Registers, eqn: JaxprEqn, operands: Sequence[Value]) -> Value:
    """Applies a primitive along only the axes on which an operand varies."""
    axes = {v.axis if isinstance(v, Line) else None for v in operands if _varies(v)}
    axis = next(iter(axes)) if len(axes) == 1 else None
    spread = [registers.broadcast(value, axis) if axes else value for value in operands]
    arrays = [value.values if isinstance(value, Line) else value for value in spread]
    name = eqn.primitive.name
    if name == "integer_pow":
        result = _integer_pow(arrays[0], eqn.params["y"])
    elif name in ("max", "min") and _lacks_max(registers, arrays[0]):
        wins = (lax.gt if name == "max" else lax.lt)(*arrays) | (arrays[0] != arrays[0])
        result = lax.select(wins, *arrays)
    elif name == "tanh" and uses_fast_math():
        # The hardware's own has 11 bits. This has an absolute error of about 1e-7.
        result = 1 - 2 / (lax.exp(2 * arrays[0]) + 1)
    elif name in _SUBSTITUTES:
        result = _SUBSTITUTES[name](*arrays)
    else:
        result = eqn.primitive.bind(*arrays, **eqn.params)
    return result if axis is None else Line(result, axis)


def _varies(value: Value) -> bool:
    return isinstance(value, Line) or jnp.ndim(value) > 0


def _reduce(registers: Registers, eqn: JaxprEqn, value: Value) -> Value:
    (position,), name = eqn.params["axes"], eqn.primitive.name
    size = aval_of(eqn.invars[0]).shape[position]
    if size == 1:
        return value
    axis, tile = _TRACED.index(size), registers.broadcast(value)
    if name in ("reduce_max", "reduce_min") and _lacks_max(registers, tile):
        # It finds the best among integers that sort as the floats do. A NaN may be missed.
        # Their maximum needs a newer instruction too, so it is the negated minimum of the negated.
        sign = -1.0 if name == "reduce_max" else 1.0
        least = lax.reduce_min(_flip(lax.bitcast_convert_type(sign * tile, jnp.int32)), (axis,))
        return Line(sign * lax.bitcast_convert_type(_flip(least), jnp.float32), 1 - axis)
    return Line(getattr(lax, name)(tile, (axis,)), 1 - axis)


def _lacks_max(registers: Registers, array: Array) -> bool:
    """Mosaic's maximum and minimum of floats need an instruction that a T4 does not have."""
    return registers.launch.target.compute_capability < 80 and array.dtype == jnp.float32


def _flip(bits: Array) -> Array:
    """Inverts all but the sign of a negative float's bits, which grow as the float falls."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _integer_pow(x: Array, power: int) -> Array:
    if power < 0:
        return 1 / _integer_pow(x, -power)
    return functools.reduce(lax.mul, [x] * power) if power else jnp.ones_like(x)


def _floor(x: Array) -> Array:
    nearest = lax.round(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _log1p(x: Array) -> Array:
    """Scales `log(1 + x)` by how much that sum was rounded (Goldberg, 1991, theorem 4)."""
    rounded = (1 + x) - 1
    scaled = lax.log(1 + x) * jnp.where(x == rounded, 1.0, x / rounded)
    return jnp.where(rounded == 0, x, scaled)


def _sqrt(x: Array) -> Array:
    return jnp.where((x == 0) | (x == math.inf), x, x * lax.rsqrt(x))


_SUBSTITUTES: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "is_finite": lambda x: abs(x) < math.inf,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "log1p": _log1p,
    "expm1": lambda x: lax.tanh(x / 2) * (lax.exp(x) + 1),
    "erfc": lambda x: 1 - lax.erf(x),
    "sqrt": _sqrt,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
}
"""The primitives that Mosaic GPU lacks in some supported version of JAX, written with others."""
