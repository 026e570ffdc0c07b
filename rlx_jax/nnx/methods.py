"""Makes the methods of an NNX model go through `fuse`."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from rlx_jax.flax_common.pickling import pickling_members
from rlx_jax.flax_common.subclassing import original_of, public_methods, quiet_subclass
from rlx_jax.nnx.staging import is_object, stage_with_state
from rlx_jax.passes.nesting import Pass
from rlx_jax.passes.pipeline import fusion_pass
from rlx_jax.passes.staging import check_sealed, has_tracer, stage_if_possible

# The copies that are being traced. What they call on themselves is fused with the rest.
_in_trace: contextvars.ContextVar[tuple[nnx.Module, ...]] = contextvars.ContextVar(
    "copies", default=()
)


class _Fusing:
    """Marks the classes made here."""


def set_fusion(model: nnx.Module, fuse: bool, save_memory: bool = False) -> nnx.Module:
    """Makes `model` fuse its `__call__` and its public methods, or stop doing so."""
    cls = original_of(type(model), _Fusing)
    if fuse and cls.__module__ not in ("rlx_jax.nnx.norms", "rlx_jax.nnx.attention"):
        cls = (_memory_saving_subclass if save_memory else _subclass)(cls)
    object.__setattr__(model, "__class__", cls)
    return model


def is_fusing(model: object) -> bool:
    """Returns whether `set_fusion` has made a model fuse its methods."""
    return _Fusing in type(model).__bases__


# Released pickles name these functions, which is why they are not one with a flag.
@functools.cache
def _subclass(cls: type) -> type:
    return _make_subclass(cls, _subclass, fusion_pass(save_memory=False))


@functools.cache
def _memory_saving_subclass(cls: type) -> type:
    return _make_subclass(cls, _memory_saving_subclass, fusion_pass(save_memory=True))


def _make_subclass(cls: type, maker: Callable[[type], type], change: Pass) -> type:
    """Returns the subclass of `cls` whose methods are fused with `change`."""
    methods = public_methods(cls, ignoring=("flax.", "rlx_jax."))
    members = {name: _fuse_method(method, change) for name, method in methods.items()}
    members |= pickling_members(maker, cls)
    is_pytree = jax.tree_util.is_tree_node(cls)
    return quiet_subclass(cls, _Fusing, members, nnx.Module, pytree=is_pytree)


def _fuse_method(method: Any, change: Pass) -> Callable[..., object]:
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
        return stage_if_possible(call, change, self, args, kwargs, stage=_stage_sealed)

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
