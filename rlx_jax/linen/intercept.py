"""Accelerating a Linen model by intercepting its layers, which exist only while it runs."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from rlx_jax._layers.pickling import pickled_through
from rlx_jax.linen import attention, norms

_KINDS = {method: kind for kind, method in norms.STOCK_CALLS.items()}
_ENTRY_POINTS = ("apply", "init_with_output")

# In jit's cache key, so that `nn.jit` inside a model never shares a trace with the stock model.
_intercepting = jax.make_user_context(False)


class _Accelerated:
    """Marks the classes made here."""


def with_interception(model: nn.Module) -> nn.Module:
    """A copy of `model`, of a subclass whose methods run with Flax's layers intercepted."""
    clone = model.clone() if model.scope is None else copy.copy(model)  # Cloning would unbind it.
    if not isinstance(model, _Accelerated):
        object.__setattr__(clone, "__class__", _subclass(type(model)))
    return clone


def _interceptor(stock: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    method = inspect.unwrap(getattr(context.orig_method, "func", context.orig_method))
    if method is attention.STOCK_CALL:
        with attention.on_our_kernel(context.module):
            return stock(*args, **kwargs)
    if method not in _KINDS:
        return stock(*args, **kwargs)
    return norms.call_norm(_KINDS[method], context.module, *args, **kwargs)


def _intercepted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _intercepting.value:
            return method(*args, **kwargs)
        with _intercepting(True), nn.intercept_methods(_interceptor):
            return method(*args, **kwargs)

    return nn.nowrap(wrapper)


@functools.cache
def _subclass(cls: type[nn.Module]) -> type:
    """It keeps the name, from which a parent module names its parameters."""
    fields = {field.name for field in dataclasses.fields(cls)}
    own = {name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name)}
    methods = {
        name: _intercepted(method)
        for name in (own | {"__call__", *_ENTRY_POINTS}) - fields
        if inspect.isfunction(method := inspect.getattr_static(cls, name, None))
    }
    subclass = type(cls.__name__, (cls, _Accelerated), methods | pickled_through(_subclass, cls))
    # Flax has made it a dataclass afresh, which would hide any of these that the user wrote.
    for name in {"__init__", "__hash__", "__eq__", "__repr__"} & vars(subclass).keys():
        delattr(subclass, name)
    return subclass
