"""Values that are known while tracing, such as an epsilon or a causal mask made from `arange`.

They are worked out in NumPy, because JAX would compile a program for each, and only when a pattern
asks. `tables` keeps them in a form in which a large mask stays small.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import JaxprEqn

from rlx_jax.ir.shapes import Shaped, aval_of, has_elements
from rlx_jax.passes.matcher import tables
from rlx_jax.passes.matcher.tables import Table

# A table of up to the first number of values is always kept. Larger ones share the second.
_FEW_VALUES, _KEPT_VALUES = 2**12, 2**24


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b if b.all() else None  # XLA rounds towards zero.


_FUNCTIONS: dict[str, Callable[..., np.ndarray | None]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "sqrt", "square", "abs")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "floor", "ceil", "sign")},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": lambda a, b: np.fmod(a, b) if b.all() else None,
    "pow": np.power,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": lambda which, *cases: np.choose(which.astype(np.intp), cases),
    "pvary": lambda a: a,
    "stop_gradient": lambda a: a,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The one parameter that each of these depends on, beside its result's type.
_PARAMETERS = {
    "iota": "dimension",
    "integer_pow": "y",
    "broadcast_in_dim": "broadcast_dimensions",
    "transpose": "permutation",
    "reshape": "dimensions",
    "squeeze": None,
    "slice": None,
    "dynamic_slice": None,
    "convert_element_type": None,
}


@dataclasses.dataclass(eq=False)
class Known:
    """A constant, evaluated on demand. Within one `Constants`, equal expressions are one object."""

    shape: tuple[int, ...]
    is_uniform: bool
    """Whether all its elements are equal, as far as its expression shows."""
    compute: Callable[..., Table | None]
    """Makes its table from those of its operands."""
    operands: Sequence["Known"] = ()
    facts: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    """A cache for its table, and for what patterns have found out about it."""

    @property
    def table(self) -> Table | None:
        """Its values, or None if they are too many or NumPy and XLA could disagree on them."""
        pending: list[Known] = [self]  # An expression may be deeper than Python's stack.
        while pending:
            known = pending[-1]
            if "table" in known.facts:
                pending.pop()
            elif missing := [each for each in known.operands if "table" not in each.facts]:
                pending += missing
            else:
                given = [each.facts["table"] for each in known.operands]
                with np.errstate(all="ignore"):
                    known.facts["table"] = known.compute(*given) if all(given) else None
        return self.facts["table"]

    @property
    def array(self) -> np.ndarray | None:
        """Its values as an array that broadcasts to `shape`, or None if it has no table."""
        return table.array if (table := self.table) else None


def _is_plain(aval: Shaped) -> bool:
    """Returns whether a type is a non-empty array of real numbers that NumPy can compute with."""
    dtype = getattr(aval, "dtype", None)
    is_real = isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or dtype == jnp.bfloat16)
    return is_real and has_elements(aval)


class Constants:
    """The constants of one program."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Known] = {}
        self._room = _KEPT_VALUES

    def read(self, value: Any, aval: ShapedArray) -> Known | None:
        """Returns the constant for a literal or a captured array, if it counts as one.

        A float array on a device is data, such as weights, and is never fetched.
        """
        if isinstance(value, Tracer) or not _is_plain(aval):
            return None
        if aval.size > 1 and isinstance(value, jax.Array) and aval.dtype.kind not in "biu":
            return None
        if not getattr(value, "is_fully_addressable", True):
            return None
        # Host scalars are told apart by value. Reading any other array just for a key would cost a
        # copy, so those go by identity.
        is_cheap = not aval.shape and not isinstance(value, jax.Array)
        key = (np.asarray(value).tobytes(), type(value), aval.dtype) if is_cheap else (id(value),)

        def fetch() -> Table:
            return Table.of(np.asarray(value).astype(aval.dtype, copy=False), aval.shape)

        return self._seen.setdefault(key, Known(aval.shape, aval.size == 1, fetch))

    def derive(self, eqn: JaxprEqn, operands: Sequence[Known]) -> Known | None:
        """Returns the constant that an equation makes from constants, if NumPy can compute it."""
        name = eqn.primitive.name
        if name not in _FUNCTIONS and name not in _PARAMETERS:
            return None
        aval = aval_of(eqn.outvars[0])
        if not _is_plain(aval) or eqn.params.get("out_dtype") not in (None, aval.dtype):
            return None
        option = eqn.params.get(_PARAMETERS.get(name) or "")
        if name == "slice":
            option = eqn.params["start_indices"], eqn.params["strides"] or (1,) * aval.ndim
        key = (name, option, aval.shape, aval.dtype, *operands)
        if key not in self._seen:
            is_uniform = aval.size == 1 or (name != "iota" and all(o.is_uniform for o in operands))
            compute = functools.partial(
                self._evaluate_if_room, name, option, aval.shape, aval.dtype
            )
            self._seen[key] = Known(aval.shape, is_uniform, compute, operands)
        return self._seen[key]

    def _evaluate_if_room(self, *arguments: Any) -> Table | None:
        """Evaluates a table, unless it is large and the program's large ones fill their room."""
        table = _evaluate(*arguments)
        if table is None or len(table.values) <= _FEW_VALUES:
            return table
        is_view = any(isinstance(a, Table) and a.values is table.values for a in arguments)
        self._room -= 0 if is_view else len(table.values)
        return table if self._room >= 0 else None


def _evaluate(
    name: str, option: Any, shape: tuple[int, ...], dtype: np.dtype, *operands: Table
) -> Table | None:
    """Applies a primitive to tables. `option` is its one parameter, from `_PARAMETERS`."""
    if name == "iota":
        if shape[option] > tables.LARGEST:
            return None
        line = Table.of(np.arange(shape[option]).astype(dtype), (shape[option],))
        return line.place(shape, [option])
    if name == "broadcast_in_dim":
        return operands[0].place(shape, option)
    if name == "slice":
        return operands[0].slice(option[0], shape, option[1])
    if name == "dynamic_slice":  # XLA moves a start back until the slice fits.
        bounds = zip(operands[1:], operands[0].shape, shape, strict=True)
        starts = [int(np.clip(start.values[0], 0, whole - size)) for start, whole, size in bounds]
        return operands[0].slice(starts, shape, (1,) * len(shape))
    if name in ("transpose", "reshape", "squeeze"):
        (table,) = operands
        if option is not None:  # Both options are an order of the axes.
            reordered = tuple(table.shape[axis] for axis in option)
            table = table.place(reordered, np.argsort(option).tolist())
        return table.reshape(shape)

    rank = len(shape)
    given = [table.place(shape, range(rank - len(table.shape), rank)) for table in operands]
    # `rows[:, None] >= columns` is a function of their difference, which has few distinct values.
    is_linear = name in ("add", "sub", *_COMPARISONS) and all(any(t.steps) for t in given)
    if is_linear and (total := tables.add_linear(given[0], given[1], 1 if name == "add" else -1)):
        values = _FUNCTIONS[name](total.values, 0)  # `a < b` is `a - b < 0`.
        return dataclasses.replace(total, values=np.asarray(values).astype(dtype))
    return tables.map_elements(functools.partial(_elementwise, name, option, dtype), given)


def _elementwise(name: str, option: Any, dtype: np.dtype, *arrays: np.ndarray) -> np.ndarray | None:
    """Applies an elementwise primitive in float64, and rounds its result once."""
    is_float = [jnp.issubdtype(array.dtype, jnp.floating) for array in arrays]
    wide = [a.astype(np.float64) if f else a for a, f in zip(arrays, is_float, strict=True)]
    if name == "convert_element_type":
        # NumPy and XLA disagree about a float that does not fit in the integer type.
        limits = np.iinfo(dtype) if is_float[0] and dtype.kind in "iu" else None
        fits = not limits or ((wide[0] > limits.min - 1) & (wide[0] < limits.max)).all()
        result = wide[0] if fits else None
    else:
        result = wide[0] ** option if name == "integer_pow" else _FUNCTIONS[name](*wide)
    return None if result is None else np.asarray(result).astype(dtype)
