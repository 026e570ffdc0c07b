"""Elementwise JAX functions inside a kernel.

A function is traced for single elements, and each primitive of its jaxpr is generated for vectors.
So activations, the epilogues that `fuse` forms, and their derivatives are written once, in jnp.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.typing import DTypeLike

from rlx_jax.ir.shapes import Atom, aval_of
from rlx_jax.ir.walk import sub_jaxprs
from rlx_jax.lowering.llvm.language import (
    Value,
    fma,
    machine,
    maths,
    maximum,
    minimum,
    round_to,
    where,
)
from rlx_jax.lowering.llvm.language.values import (
    BOOL,
    FLOAT,
    INT32,
    call,
    constant,
    convert,
    intrinsic,
    mangle,
)

_KINDS = {"float32": FLOAT, "bfloat16": FLOAT, "float16": FLOAT, "int32": INT32, "bool": BOOL}
_CALLS = ("jit", "custom_jvp_call")


def _propagate_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Makes `maximum` or `minimum` return NaN if either operand is, as JAX's do."""
    # They return `b` if either is NaN, so only a NaN in `a` needs handling.
    return lambda a, b: where(a.differs(a), a, choose(a, b))


def _integer_pow(x: Value, *, y: int) -> Value:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else constant(1, x.kind, x.lanes)
    root = _integer_pow(x * x, y=y // 2)
    return root * x if y % 2 else root


def _convert(x: Value, *, new_dtype: np.dtype) -> Value:
    kind = _KINDS[new_dtype.name]
    if kind == BOOL:
        return x.differs(0)
    if x.kind == BOOL:
        return where(x, constant(1, kind), 0)
    if (x.kind, kind) == (FLOAT, INT32):  # As in XLA it saturates, and NaN gives 0.
        name = f"llvm.fptosi.sat.{mangle(kind, x.lanes)}.{mangle(FLOAT, x.lanes)}"
        return call(name, kind, x.lanes, x)
    x = x if x.kind == kind else x.cast("sitofp", kind)
    return round_to(x, new_dtype)


# Each table maps a primitive's name to the function that generates it.
_ON_ANY: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "select_n": lambda which, otherwise, then: where(which, then, otherwise),
    "convert_element_type": _convert,
    # Every array has one element, so none of these moves anything.
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "reduce_sum"), lambda x: x),
    **dict.fromkeys(("stop_gradient", "copy"), lambda x: x),
}
_ON_NUMBERS = _ON_ANY | {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "add_any": operator.add,
    "bitcast_convert_type": lambda x, new_dtype: x.cast("bitcast", _KINDS[new_dtype.name]),
    "max": _propagate_nan(maximum),
    "min": _propagate_nan(minimum),
    "square": lambda x: x * x,
    "integer_pow": _integer_pow,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
}
_ON_FLOATS = _ON_NUMBERS | {
    **{name: getattr(maths, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt")},
    **{name: getattr(maths, name) for name in ("tanh", "logistic", "erf", "erfc")},
    **{name: functools.partial(intrinsic, name) for name in ("floor", "ceil")},
    "div": operator.truediv,
    "exp2": lambda x: maths.exp(x * math.log(2)),
    "is_finite": lambda x: abs(x) < math.inf,
    # Newer versions of JAX have these two in the derivatives of erf and tanh.
    "polynomial": lambda x, *terms: functools.reduce(lambda y, c: fma(y, x, c), terms[::-1]),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
}
_RULES = {BOOL: _ON_ANY, INT32: _ON_NUMBERS, FLOAT: _ON_FLOATS}
GENERATED = frozenset({*_ON_FLOATS, *_KINDS, "rounding to bfloat16", "rounding to float16"})
"""This backend can generate these steps, which are named as in `Chain.needs`."""
_PARAMETERS = {
    "integer_pow": ("y",),
    **dict.fromkeys(("convert_element_type", "bitcast_convert_type"), ("new_dtype",)),
}


def _rule(eqn: JaxprEqn) -> Callable[..., Value] | None:
    """Returns the function that generates an equation, or None if there is none."""
    name = eqn.primitive.name
    if not eqn.invars or (name == "select_n" and aval_of(eqn.invars[0]).dtype != bool):
        return None
    if name == "bitcast_convert_type" and aval_of(eqn.invars[0]).dtype.itemsize != 4:
        return None  # A 16-bit value is held as a float32, whose bits are others.
    # The last operand picks the table, because the first of `select_n` is its condition.
    rule = _RULES[_KINDS[aval_of(eqn.invars[-1]).dtype.name]].get(name)
    parameters = {key: eqn.params[key] for key in _PARAMETERS.get(name, ())}
    return rule and functools.partial(rule, **parameters)


def _lacking(jaxpr: Jaxpr) -> Iterator[str]:
    """Yields the name of each primitive or dtype in a jaxpr that cannot be generated."""
    if jaxpr.constvars:
        yield "captured arrays"
    for eqn in jaxpr.eqns:
        avals = [aval_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
        if others := {str(aval.dtype) for aval in avals} - _KINDS.keys():
            yield from others
        elif eqn.primitive.name in _CALLS:
            yield from _lacking(next(sub_jaxprs(eqn)))
        elif not _rule(eqn) or any(aval.size != 1 for aval in avals):
            yield eqn.primitive.name


def _generate(jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    """Emits the instructions for a jaxpr in which `_lacking` finds nothing."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Atom) -> Value:
        if not isinstance(atom, Literal):
            return values[atom]
        aval = aval_of(atom)
        number = np.asarray(atom.val).astype(aval.dtype).item()
        return constant(number, _KINDS[aval.dtype.name], machine().lanes)

    def results(eqn: JaxprEqn) -> list[Value]:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name in _CALLS:
            return _generate(next(sub_jaxprs(eqn)), operands)
        rule: Any = _rule(eqn)
        return [rule(*operands)]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, results(eqn), strict=True))
    return list(map(read, jaxpr.outvars))


@dataclasses.dataclass(frozen=True, repr=False)
class Formula:
    """An elementwise function that a kernel can call on its own values.

    Only a cast rounds to 16 bits. Two formulas are equal if their jaxprs print the same.
    """

    text: str
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    @classmethod
    def of(cls, f: Callable[..., object], *dtypes: DTypeLike) -> "Formula":
        """Traces a function that takes arrays of these dtypes, and returns one or several."""
        # The caller may be inside a mesh, of which a single element knows nothing.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            closed = jax.make_jaxpr(f)(*(jax.ShapeDtypeStruct((1,), dtype) for dtype in dtypes))
        return cls(str(closed), closed.jaxpr)

    def __repr__(self) -> str:
        return f"{len(self.jaxpr.eqns)} steps"

    @property
    def lacking(self) -> list[str]:
        """The primitives and dtypes in the formula that cannot be generated."""
        return sorted(set(_lacking(self.jaxpr)))

    def __call__(self, *operands: Value) -> list[Value]:
        """Takes scalars or vectors, and gives vectors."""
        avals = [aval_of(var) for var in self.jaxpr.invars]
        pairs = zip(operands, avals, strict=True)
        lanes = machine().lanes
        return _generate(self.jaxpr, [convert(x, _KINDS[a.dtype.name], lanes) for x, a in pairs])


def on_floats(f: Callable[..., object], count: int) -> Formula:
    """Returns the formula of a function of `count` float32 arrays."""
    return Formula.of(f, *[jnp.float32] * count)
