"""Accelerates a Linen model by intercepting its layers, which exist only while it runs."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from rlx_jax.flax_common.pickling import pickling_members
from rlx_jax.flax_common.subclassing import original_of, quiet_subclass
from rlx_jax.linen import attention, norms
from rlx_jax.passes.nesting import Pass
from rlx_jax.passes.pipeline import fusion_pass
from rlx_jax.passes.staging import (
    Untraceable,
    check_sealed,
    has_tracer,
    stage_call,
    stage_if_possible,
)

_KINDS = {method: kind for kind, method in norms.STOCK_CALLS.items()}
_ENTRY_POINTS = ("apply", "init_with_output")

# This is in jit's cache key, so `nn.jit` inside a model never shares a trace with the stock model.
_intercepting = jax.make_user_context(False)


class _Accelerated:
    """Marks the classes made here."""


def with_interception(model: nn.Module, fuse: bool, save_memory: bool = False) -> nn.Module:
    """Returns a copy of `model` whose methods run with Flax's layers intercepted."""
    fusing = _memory_saving_subclass if save_memory else _subclass
    cls = original_of(type(model), _Accelerated)
    return _copy_as(model, (fusing if fuse else _unfused_subclass)(cls))


def restore(model: nn.Module) -> nn.Module:
    """Returns the stock form of an accelerated model, and any other model itself."""
    cls = original_of(type(model), _Accelerated)
    return model if cls is type(model) else _copy_as(model, cls)


def _copy_as(model: nn.Module, cls: type) -> nn.Module:
    clone = model.clone() if model.scope is None else copy.copy(model)  # Cloning would unbind it.
    object.__setattr__(clone, "__class__", cls)
    return clone


def _interceptor(
    stock: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: Any,
) -> object:
    """Runs Flax's own norm and attention methods on our kernels, and any other as it is."""
    # It goes by the method and not the class, so a subclass's `super().__call__` is caught too.
    method = inspect.unwrap(getattr(context.orig_method, "func", context.orig_method))
    if method is attention.STOCK_CALL:
        with attention.on_our_kernel(context.module):
            return stock(*args, **kwargs)
    if method not in _KINDS:
        return stock(*args, **kwargs)
    return norms.call_norm(_KINDS[method], context.module, *args, **kwargs)


def _intercept(method: Callable[..., object]) -> Callable[..., object]:
    """Wraps a method so that it runs with the interceptor, unless an outer call has set that up."""

    @functools.wraps(method)
    def wrapper(*args: object, **kwargs: object) -> object:
        if _intercepting.value:
            return method(*args, **kwargs)
        with _intercepting(True), nn.intercept_methods(_interceptor):
            return method(*args, **kwargs)

    return nn.nowrap(wrapper)


def _fuse_method(apply: Callable[..., object], change: Pass) -> Callable[..., object]:
    """Wraps `apply` so that it is fused when it is called under a JAX transform."""

    @functools.wraps(apply)
    def wrapper(self: nn.Module, *args: object, **kwargs: object) -> object:
        if not has_tracer((args, kwargs)):  # An eager call would gain less than tracing costs.
            return apply(self, *args, **kwargs)
        return stage_if_possible(
            lambda a, k: apply(self, *a, **k), change, args, kwargs, stage=_stage_sealed
        )

    return wrapper


def check_not_intercepted() -> None:
    """Raises `Untraceable` if a user's interceptor is active."""
    # Flax has no public way to ask this, and an interceptor often keeps what it sees.
    if any(
        each is not _interceptor for each in getattr(nn.module, "_global_interceptor_stack", ())
    ):
        raise Untraceable("an interceptor is active")


def _stage_sealed(f: Callable[..., object], change: Pass, *args: object) -> object:
    """Stages a call, unless an interceptor or an argument could carry a traced array out."""
    check_not_intercepted()
    check_sealed(args, lambda leaf: isinstance(getattr(leaf, "__self__", leaf), nn.Module))
    return stage_call(f, change, *args)


# Released pickles name these functions, which is why they are not one with flags.
@functools.cache
def _subclass(cls: type[nn.Module]) -> type:
    return _make_subclass(cls, _subclass, fusion_pass(save_memory=False))


@functools.cache
def _memory_saving_subclass(cls: type[nn.Module]) -> type:
    return _make_subclass(cls, _memory_saving_subclass, fusion_pass(save_memory=True))


@functools.cache
def _unfused_subclass(cls: type[nn.Module]) -> type:
    return _make_subclass(cls, _unfused_subclass, None)


def _make_subclass(
    cls: type[nn.Module], maker: Callable[[type], type], change: Pass | None
) -> type:
    """Returns the subclass of `cls` that intercepts its layers, and fuses with `change` if given.

    It keeps the name of `cls`, from which a parent module names its parameters.
    """
    fields = {field.name for field in dataclasses.fields(cls)}
    own = {name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name)}
    methods = {
        name: _intercept(method)
        for name in (own | {"__call__", *_ENTRY_POINTS}) - fields
        if inspect.isfunction(method := inspect.getattr_static(cls, name, None))
    }
    if change is not None:
        methods["apply"] = _fuse_method(methods["apply"], change)
    members = methods | pickling_members(maker, cls)
    return quiet_subclass(cls, _Accelerated, members)
