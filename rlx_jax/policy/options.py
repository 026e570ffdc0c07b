"""Checks the types of options, from a public function's annotations.

Python would take `is_causal="no"` for true. Ranges are for each function to check.
"""

import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[str, str, object], object]
"""Takes an op's name, an option's name and its value, and returns the value as a plain
Python one.
"""

_STATIC = "Under jax.jit, close over it or list it in static_argnames."


def is_static_number(value: object) -> bool:
    """Returns whether `value` is a real scalar that is known while tracing."""
    if isinstance(value, numbers.Real):
        return True
    if not isinstance(value, np.ndarray | np.generic | Array) or isinstance(value, Tracer):
        return False
    is_real = jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool
    return is_real and value.ndim == 0 and not jnp.iscomplexobj(value)


def _wrong(op: str, name: str, value: object, wanted: str) -> TypeError:
    """Returns the error for an option of the wrong type, with a fix that suits the value."""
    fixes = {str: "Convert the text first.", types.NoneType: "Leave it out for its default."}
    fix = _STATIC if isinstance(value, Tracer) else fixes.get(type(value), "Convert it first.")
    return TypeError(f"{op}: {name} must be {wanted}, but got {value!r}. {fix}")


def flag(op: str, name: str, value: Any) -> bool:
    """Returns a boolean option as a `bool`. As in configuration files, 1, 0 and None count too."""
    if value is not None and not (is_static_number(value) and float(value) in (0, 1)):
        raise _wrong(op, name, value, "True or False")
    return bool(value)


def integer(op: str, name: str, value: Any) -> int:
    """Returns an option as an `int`, or raises unless it is an integer known while tracing."""
    if not is_static_number(value) or np.asarray(value).dtype.kind not in "iuO":
        raise _wrong(op, name, value, "a Python integer")
    return int(value)


def real(op: str, name: str, value: Any) -> float:
    """Returns an option as a `float`, or raises unless it is a number known while tracing."""
    if not is_static_number(value):
        raise _wrong(op, name, value, "a Python number")
    return float(value)


def _not_text(op: str, name: str, value: object) -> object:
    if isinstance(value, str | bytes):
        raise _wrong(op, name, value, "made of numbers")
    return value


def _check_for(annotation: object) -> Check | None:
    """Returns the check for a parameter with this annotation, or None if it takes any value."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = set(typing.get_args(annotation)) if is_union else {annotation}
    for plain, check in ((bool, flag), (int, integer), (float, real)):
        if members == {plain}:
            return check
        if members == {plain, types.NoneType}:
            return lambda op, name, value, check=check: (
                None if value is None else check(op, name, value)
            )
    takes_text = any(m in (str, Any) or typing.get_origin(m) is Literal for m in members)
    return None if takes_text else _not_text


def checked_options(f: Function) -> Function:
    """Wraps a public function so that its arguments are checked against its annotations.

    An argument that is annotated `bool`, `int` or `float`, with or without `| None`, is checked and
    converted. Any other may be text only if its annotation has `str`, `Any` or a `Literal`.
    """
    parameters = inspect.signature(f).parameters
    checks = {name: check for name, p in parameters.items() if (check := _check_for(p.annotation))}

    def check_argument(name: str | None, value: object) -> object:
        return checks[name](f.__name__, name, value) if name in checks else value

    @functools.wraps(f)
    def wrapper(*args: object, **kwargs: object) -> object:
        names = iter(parameters)
        args = tuple(check_argument(next(names, None), value) for value in args)
        return f(*args, **{name: check_argument(name, value) for name, value in kwargs.items()})

    return typing.cast(Function, wrapper)
