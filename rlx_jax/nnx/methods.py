"""Makes the methods of an NNX model go through `fuse`."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from rlx_jax.flax_common.pickling import pickling_members
from rlx_jax.flax_common.subclassing import original_of, quiet_subclass
from rlx_jax.nnx.staging import is_object, stage_with_state
from rlx_jax.passes.nesting import Pass
from rlx_jax.passes.pipeline import fuse_program
from rlx_jax.passes.staging import check_sealed, has_tracer, stage_if_possible

# The copies that are being traced. What they call on themselves is fused with the rest.
_in_trace: contextvars.ContextVar[tuple[nnx.Module, ...]] = contextvars.ContextVar(
    "copies", default=()
)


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
    """Returns the subclass of `cls` whose methods are fused. Released pickles name this."""
    methods = {}
    # Going from the base down, each name ends with the member that Python would find.
    for base in reversed(cls.__mro__):
        is_users = not base.__module__.startswith(("flax.", "rlx_jax.", "builtins"))
        for name, member in vars(base).items():
            is_method = callable(member) and hasattr(type(member), "__get__")
            is_wanted = name == "__call__" or (is_users and not name.startswith("_"))
            methods[name] = member if is_method and is_wanted else None
    members = {
        name: _fuse_method(method)
        for name, method in methods.items()
        if method is not None and not isinstance(method, staticmethod)
    }
    members |= pickling_members(_subclass, cls)
    is_pytree = jax.tree_util.is_tree_node(cls)
    return quiet_subclass(cls, _Fusing, members, nnx.Module, pytree=is_pytree)


def _fuse_method(method: Any) -> Callable[..., object]:
    """Wraps a method so that it is fused when it is called under a JAX transform."""
    if inspect.isgeneratorfunction(method):
        return method

    @functools.wraps(method, updated=())
    def wrapper(self: nnx.Module, /, *args: object, **kwargs: object) -> object:
        def call(model: nnx.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            token = _in_trace.set(_in_trace.get() + ((model,) if model is not self else ()))
            try:
                return method.__get__(model, type(model))(*args, **kwargs)
            finally:
                _in_trace.reset(token)

        if any(self is copy for copy in _in_trace.get()) or not _is_transformed(self, args, kwargs):
            return call(self, args, kwargs)
        return stage_if_possible(call, fuse_program, self, args, kwargs, stage=_stage_sealed)

    return wrapper


def _stage_sealed(f: Callable[..., object], change: Pass, *args: object) -> object:
    """Stages a call, unless one of its arguments could carry a traced array out."""
    check_sealed(args, is_object)
    return stage_with_state(f, change, *args)


def _is_transformed(model: nnx.Module, *arguments: object) -> bool:
    """Returns whether a call is being traced. An eager one would gain less than tracing costs."""
    if has_tracer(arguments, is_object):
        return True
    nodes = (node for _, node in nnx.iter_graph(model, graph=True))
    return any(has_tracer(node) for node in nodes if isinstance(node, nnx.Variable))
