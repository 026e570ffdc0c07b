"""Accelerating a Linen model by intercepting its layers, which exist only while it runs."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from rlx_jax.flax_common.pickling import pickled_through
from rlx_jax.flax_common.subclassing import original_of, quiet_subclass
from rlx_jax.linen import attention, norms
from rlx_jax.passes.pipeline import fuse_program
from rlx_jax.passes.staging import Untraceable, check_sealed, has_tracer, staged, staged_if_possible

_KINDS = {method: kind for kind, method in norms.STOCK_CALLS.items()}
_ENTRY_POINTS = ("apply", "init_with_output")

# In jit's cache key, so that `nn.jit` inside a model never shares a trace with the stock model.
_intercepting = jax.make_user_context(False)


class _Accelerated:
    """Marks the classes made here."""


def with_interception(model: nn.Module, fuse: bool) -> nn.Module:
    """A copy of `model`, of a subclass whose methods run with Flax's layers intercepted."""
    clone = model.clone() if model.scope is None else copy.copy(model)  # Cloning would unbind it.
    cls = original_of(type(model), _Accelerated)
    object.__setattr__(clone, "__class__", (_subclass if fuse else _unfused_subclass)(cls))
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


def _fused(apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not has_tracer((args, kwargs)):  # An eager call would gain less than tracing costs.
            return apply(self, *args, **kwargs)
        return staged_if_possible(
            lambda a, k: apply(self, *a, **k), fuse_program, args, kwargs, stage=_staged
        )

    return wrapper


def _staged(f: Callable[..., Any], change: Any, *args: Any) -> Any:
    # Flax has no public way to ask this, and an interceptor often keeps what it sees.
    if any(
        each is not _interceptor for each in getattr(nn.module, "_global_interceptor_stack", ())
    ):
        raise Untraceable("an interceptor is active")
    check_sealed(args, lambda leaf: isinstance(getattr(leaf, "__self__", leaf), nn.Module))
    return staged(f, change, *args)


@functools.cache
def _subclass(cls: type[nn.Module]) -> type:
    return _make_subclass(cls, _subclass)


@functools.cache
def _unfused_subclass(cls: type[nn.Module]) -> type:
    return _make_subclass(cls, _unfused_subclass)


def _make_subclass(cls: type[nn.Module], maker: Callable[[Any], type]) -> type:
    """It keeps the name, from which a parent module names its parameters."""
    fields = {field.name for field in dataclasses.fields(cls)}
    own = {name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name)}
    methods = {
        name: _intercepted(method)
        for name in (own | {"__call__", *_ENTRY_POINTS}) - fields
        if inspect.isfunction(method := inspect.getattr_static(cls, name, None))
    }
    if maker is _subclass:
        methods["apply"] = _fused(methods["apply"])
    members = methods | pickled_through(maker, cls)
    return quiet_subclass(cls, _Accelerated, members)
