"""Functions that run another function by way of the passes."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from rlx_jax.ir.kinds import KindNames, as_kinds
from rlx_jax.passes import eager
from rlx_jax.passes.legalize.decomposition import for_backend
from rlx_jax.passes.pipeline import fuse_program
from rlx_jax.passes.staging import Untraceable, staged, staged_if_possible
from rlx_jax.passes.tracing import check_callable

Function = TypeVar("Function", bound=Callable[..., Any])


def fuse(f: Function) -> Function:
    """`f`, with the norms, attention and losses in its plain code raised to kernels and fused.

    The result has the same signature and gives the same values. Differentiate it, not `f`:
    nothing can be recognised in a derivative. `explain` lists what was fused and what nearly was.

    `f` is traced at each call, so call the result under `jax.jit`. Like a jitted function, it must
    not store a traced array outside itself, except in an NNX module that it is given. A call that
    cannot be traced runs unfused, and so does an eager one on small arrays.

    >>> import jax.numpy as jnp, rlx_jax as rlx
    >>> f = fuse(lambda x: x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6))
    >>> [entry.kind.value for entry in rlx.explain(f, jnp.ones((2, 8)))]
    ['rms_norm']
    """
    check_callable(f)

    @functools.wraps(f, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        stage, call, arguments = _prepared(f, args, kwargs)
        is_eager = eager.is_eager(arguments)
        change = eager.pass_for(f, arguments, fuse_program) if is_eager else fuse_program
        if change is None:
            return f(*args, **kwargs)
        return staged_if_possible(call, change, *arguments, stage=stage)

    return cast(Function, fused)


def jit(f: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit(fuse(f), **options)`. Without `f`, it is a decorator."""
    return functools.partial(jit, **options) if f is None else jax.jit(fuse(f), **options)


def rewrite_for_backend(f: Function, supported: KindNames) -> Function:
    """`f`, in only the kinds that a backend claims.

    Kernels go to their common bodies as the dispatch policy says, and FUSED kinds that are not
    claimed are taken apart. If the claim has `reduce`, `transpose` and `reshape`, every reduction
    becomes one over the last axis. An empty claim is no claim.

    Raises:
        LegalizeError: When the result is called, if kinds remain that are not claimed.
    """
    check_callable(f)
    change = functools.partial(for_backend, claim=as_kinds(supported))

    @functools.wraps(f, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        stage, call, arguments = _prepared(f, args, kwargs)
        try:
            return stage(call, change, *arguments)
        except Untraceable as error:
            cause = error.__cause__ or TypeError(
                f"rewrite_for_backend needs a pure function, but {error}. Return the new values."
            )
        raise cause

    return cast(Function, rewritten)


def _prepared(f: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """How to stage the call, and the call with every NNX object among its arguments."""
    stage = staged
    if "flax.nnx" in sys.modules:  # Otherwise no argument can be an NNX object.
        from rlx_jax.nnx.staging import is_object, staged_with_state

        stage = staged_with_state
        if inspect.ismethod(f) and is_object(f.__self__):
            f, args = f.__func__, (f.__self__, *args)
        elif is_object(f):
            f, args = type(f).__call__, (f, *args)
    return stage, lambda args, kwargs: f(*args, **kwargs), (args, kwargs)
