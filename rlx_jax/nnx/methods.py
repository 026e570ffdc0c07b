"""Fusing the calls of an NNX model."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from rlx_jax.flax_common.pickling import pickled_through
from rlx_jax.flax_common.subclassing import original_of, quiet_subclass
from rlx_jax.nnx.staging import is_object, staged_with_state
from rlx_jax.passes.pipeline import fuse_program
from rlx_jax.passes.staging import check_sealed, has_tracer, staged_if_possible

# The copies that are being traced. What they call on themselves is fused with the rest.
_in_trace: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("copies", default=())


class _Fusing:
    """Marks the classes made here."""


def set_fusion(model: nnx.Module, fuse: bool) -> nnx.Module:
    """Makes `model` fuse its `__call__` and its public methods, or stop doing so."""
    cls = original_of(type(model), _Fusing)
    is_our_layer = cls.__module__ in ("rlx_jax.nnx.norms", "rlx_jax.nnx.attention")
    object.__setattr__(model, "__class__", _subclass(cls) if fuse and not is_our_layer else cls)
    return model


@functools.cache
def _subclass(cls: type) -> type:
    methods = {}
    for base in reversed(cls.__mro__):
        is_users = not base.__module__.startswith(("flax.", "rlx_jax.", "builtins"))
        for name, member in vars(base).items():
            is_method = callable(member) and hasattr(type(member), "__get__")
            is_wanted = name == "__call__" or (is_users and not name.startswith("_"))
            methods[name] = member if is_method and is_wanted else None
    members = {
        name: _fused(method)
        for name, method in methods.items()
        if method is not None and not isinstance(method, staticmethod)
    }
    members |= pickled_through(_subclass, cls)
    is_pytree = jax.tree_util.is_tree_node(cls)
    return quiet_subclass(cls, _Fusing, members, nnx.Module, pytree=is_pytree)


def _fused(method: Any) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(method):
        return method

    @functools.wraps(method, updated=())
    def wrapper(self: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        def call(model: nnx.Module, args: Any, kwargs: Any) -> Any:
            token = _in_trace.set(_in_trace.get() + ((model,) if model is not self else ()))
            try:
                return method.__get__(model, type(model))(*args, **kwargs)
            finally:
                _in_trace.reset(token)

        if any(self is copy for copy in _in_trace.get()) or not _is_transformed(self, args, kwargs):
            return call(self, args, kwargs)
        return staged_if_possible(call, fuse_program, self, args, kwargs, stage=_staged)

    return wrapper


def _staged(f: Callable[..., Any], change: Any, *args: Any) -> Any:
    check_sealed(args, is_object)
    return staged_with_state(f, change, *args)


def _is_transformed(model: nnx.Module, *arguments: Any) -> bool:
    """An eager call would gain less than tracing costs."""
    if has_tracer(arguments, is_object):
        return True
    nodes = (node for _, node in nnx.iter_graph(model, graph=True))
    return any(has_tracer(node) for node in nodes if isinstance(node, nnx.Variable))
