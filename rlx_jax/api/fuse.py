"""`fuse`, `jit` and `rewrite_for_backend`, which run a function by way of the passes."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import jax
from jax.stages import Wrapped

from rlx_jax.ir.kinds import KindNames, as_kinds
from rlx_jax.passes import eager
from rlx_jax.passes.legalize.decomposition import for_backend
from rlx_jax.passes.pipeline import fusion_pass
from rlx_jax.passes.staging import Untraceable, stage_call, stage_if_possible
from rlx_jax.passes.tracing import check_callable
from rlx_jax.policy.options import flag

Function = TypeVar("Function", bound=Callable[..., Any])

# This has the option of each function that `fuse` has made. An attribute could not mark them, since
# `functools.wraps` would copy it to a user's wrapper.
_saves_memory: weakref.WeakKeyDictionary[Callable[..., object], bool] = weakref.WeakKeyDictionary()


def fuse(f: Function, *, save_memory: bool = False) -> Function:
    """Returns `f` with the norms, attention and losses in its plain code replaced by kernels.

    Elementwise steps beside a kernel, a matmul or a convolution are fused into it. Differentiate
    the result, and not `f` beforehand: nothing can be recognised in a derivative. `explain` lists
    what was fused and what nearly was.

    `f` is traced at each call, so call the result under `jax.jit`. A call that cannot be traced
    runs unfused, and so does an eager one on small arrays.

    Args:
        f: The function, or an NNX module. Like a jitted function, it must not store a traced array
            outside itself, except in an NNX module that it is given.
        save_memory: Whether to take every trade of time for memory, such as a loss that never
            stores its logits. By default one is taken only if it saves 256 MiB or more.

    Returns:
        A function with the signature of `f`, whose values and gradients are the same up to
            rounding.

    Raises:
        TypeError: If `f` is not callable.

    Examples:
        >>> import jax.numpy as jnp, rlx_jax as rlx
        >>> f = fuse(lambda x: x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6))
        >>> [entry.kind.value for entry in rlx.explain(f, jnp.ones((2, 8)))]
        ['rms_norm']
    """
    save_memory = flag("fuse", "save_memory", save_memory)
    check_callable(f)
    fuse_program = fusion_pass(save_memory)

    @functools.wraps(f, updated=())
    def fused(*args: object, **kwargs: object) -> object:
        stage, call, arguments = _prepare(f, args, kwargs)
        is_eager = eager.is_eager(arguments)
        change = eager.pass_for(f, arguments, fuse_program) if is_eager else fuse_program
        if change is None:
            return f(*args, **kwargs)
        return stage_if_possible(call, change, *arguments, stage=stage)

    _saves_memory[fused] = save_memory
    return cast(Function, fused)


def unfuse(f: Any) -> tuple[Any, bool]:
    """Returns what `fuse` or `jit` made `f` from, or else `f`, and whether it saves memory."""
    inner = getattr(f, "__wrapped__", None) if isinstance(f, Wrapped) else f
    if not inspect.isfunction(inner) or inner not in _saves_memory:
        return f, False
    plain, save_memory = unfuse(vars(inner)["__wrapped__"])
    return plain, save_memory or _saves_memory[inner]


@overload
def jit(
    f: Callable[..., object], /, *, save_memory: bool = False, **options: object
) -> Wrapped: ...
@overload
def jit(
    f: None = None, /, *, save_memory: bool = False, **options: object
) -> Callable[[Callable[..., object]], Wrapped]: ...
def jit(
    f: Callable[..., object] | None = None, /, *, save_memory: bool = False, **options: Any
) -> Wrapped | Callable[[Callable[..., object]], Wrapped]:
    """Fuses a function and compiles it: `jax.jit(rlx.fuse(f), **options)`.

    Args:
        f: The function. Leave it out to get a decorator, as in `@rlx.jit(static_argnums=1)`.
        save_memory: Whether to take every trade of time for memory, as in `fuse`.
        **options: The keyword arguments of `jax.jit`.

    Returns:
        The jitted function, or without `f` a decorator that makes one.
    """
    save_memory = flag("jit", "save_memory", save_memory)
    if f is None:
        return functools.partial(jit, save_memory=save_memory, **options)
    return jax.jit(fuse(f, save_memory=save_memory), **options)


def rewrite_for_backend(f: Function, supported: KindNames) -> Function:
    """Returns `f` rewritten to use only the kinds of operation that a backend claims to run.

    Kernels become their common bodies as the dispatch policy says, and `FUSED` kinds that are not
    claimed are taken apart. If the claim has `reduce`, `transpose` and `reshape`, every reduction
    becomes one over the last axis.

    Args:
        f: A pure function, or an NNX module.
        supported: The kinds that the backend claims. An empty claim accepts every kind.

    Returns:
        A function with the signature and the results of `f`.

    Raises:
        LegalizeError: When the result is called, if kinds remain that are not claimed.
    """
    check_callable(f)
    change = functools.partial(for_backend, claim=as_kinds(supported))

    @functools.wraps(f, updated=())
    def rewritten(*args: object, **kwargs: object) -> object:
        stage, call, arguments = _prepare(f, args, kwargs)
        try:
            return stage(call, change, *arguments)
        except Untraceable as error:
            cause = error.__cause__ or TypeError(
                f"rewrite_for_backend needs a pure function, but {error}. Return the new values."
            )
        raise cause

    return cast(Function, rewritten)


def _prepare(
    f: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[Callable[..., object], Callable[..., object], tuple[object, ...]]:
    """Returns the function that stages a call, the function to stage, and its arguments.

    An NNX module that is `f`, or that `f` is a method of, becomes an argument, so its state is
    traced.
    """
    stage = stage_call
    if "flax.nnx" in sys.modules:  # Otherwise no argument can be an NNX object.
        from rlx_jax.nnx.staging import is_object, stage_with_state

        stage = stage_with_state
        if inspect.ismethod(f) and is_object(f.__self__):
            f, args = f.__func__, (f.__self__, *args)
        elif is_object(f):
            f, args = type(f).__call__, (f, *args)
    return stage, lambda args, kwargs: f(*args, **kwargs), (args, kwargs)
