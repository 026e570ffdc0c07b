"""Compiles the stock and the fused form of a call, so that they can be checked and raced."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache

from rlx_jax.api.fuse import fuse
from rlx_jax.api.pure_calls import Arrays, PureCall, both_calls
from rlx_jax.core.call import merge, select
from rlx_jax.ir.walk import walk
from rlx_jax.passes.explanation import report_on
from rlx_jax.passes.report import Report
from rlx_jax.primitives.attention import dot_product_attention
from rlx_jax.primitives.norms import layer_norm
from rlx_jax.timing import Runner, runner

# A user context is in the key of JAX's caches. Under a new value nothing is cached, not even the
# traces of `jax.numpy`'s own functions, and the user's programs stay where they are.
_cache_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)


class Results(NamedTuple):
    """What one step returns. There are gradients only under `grad=True`."""

    outputs: Arrays
    state: Arrays
    gradients: Arrays


Step = Callable[[Arrays, Arrays], Results]


@dataclasses.dataclass(frozen=True)
class Contender:
    """One side of a comparison, compiled."""

    step: Step
    """The step before compiling, which takes `arrays` and `cotangents`."""
    compiled: Step
    arrays: Arrays
    cotangents: Arrays
    temporaries: float
    """The bytes of XLA's temporary buffers, or NaN on a device that does not tell."""
    compile_seconds: float
    """The time that tracing, lowering and compiling took."""

    @property
    def run(self) -> Runner:
        """The runner of the step, for `timing.race`."""
        return runner(self.compiled, self.arrays, self.cotangents)

    def results(self) -> Results:
        """Runs the step once."""
        return self.compiled(self.arrays, self.cotangents)

    def explain(self) -> Report:
        """Returns what `rlx.explain` says of the step."""
        return report_on(self.step, (self.arrays, self.cotangents), {})


class Contenders(NamedTuple):
    """Both sides of a comparison, which run on the same arrays."""

    stock: Contender
    fused: Contender
    epsilon: float
    """The machine epsilon of the coarsest floats in which the stock side computes."""


def compile_both(
    f: object,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    *,
    grad: bool = False,
    save_memory: bool = False,
) -> Contenders:
    """Compiles `f(*args, **kwargs)` as it is and fused. The options are those of `compare`."""
    stock, fused = both_calls(f, args, kwargs, save_memory)
    arrays = [jnp.asarray(array) for array in stock.arrays]  # No timed call copies from the host.
    # This trace is not timed, so it also pays for whatever the model imports on first use.
    jaxpr, (outputs, _) = jax.make_jaxpr(lambda a: stock.function(a), return_shape=True)(arrays)
    if not outputs:
        raise ValueError(
            "compare needs a result with arrays in it, but found none. Return an array, or a "
            "pytree of arrays."
        )
    cotangents = _draw_cotangents(stock, outputs) if grad else []
    _warm_up()
    with _without_persistent_cache():
        sides = [_compile(_step(call, grad), arrays, cotangents) for call in (stock, fused)]
    avals = [var.aval for visit in walk(jaxpr) for var in visit.eqn.outvars]
    dtypes = {getattr(aval, "dtype", jnp.int32) for aval in (*avals, *outputs)}
    # Narrower floats only store values, and both sides round those alike.
    floats = [jnp.finfo(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    epsilon = max((float(each.eps) for each in floats if each.bits >= 16), default=2.0**-23)
    return Contenders(sides[0], sides[1], epsilon)


def _is_inexact(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _draw_cotangents(call: PureCall, outputs: list[jax.ShapeDtypeStruct]) -> Arrays:
    """Returns a random cotangent for each float output. Ones would cancel a norm's gradient."""
    floats = list(filter(_is_inexact, outputs))
    if not any(call.is_parameter):
        raise ValueError(
            "compare(grad=True) differentiates a model's parameters or a function's first "
            "argument, but found no float array there. Pass the parameters first."
        )
    if not floats:
        raise ValueError(
            "compare(grad=True) needs a float result, but got "
            f"{', '.join(str(output.dtype) for output in outputs)}. Leave grad out."
        )
    keys = jax.random.split(jax.random.key(0), len(floats))
    return [
        jax.random.normal(key, output.shape, output.dtype)
        for key, output in zip(keys, floats, strict=True)
    ]


def _step(call: PureCall, grad: bool) -> Step:
    """Returns the function to compile: the call, and with `grad` its backward pass too."""

    def forward(arrays: Arrays, cotangents: Arrays) -> Results:
        return Results(*call.function(arrays), [])

    def backward(arrays: Arrays, cotangents: Arrays) -> Results:
        def of_parameters(parameters: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
            outputs, state = call.function(merge(arrays, parameters, call.is_parameter))
            return list(filter(_is_inexact, outputs)), (outputs, state)

        parameters = select(arrays, call.is_parameter)
        _, pull_back, results = jax.vjp(of_parameters, parameters, has_aux=True)
        return Results(*results, *pull_back(cotangents))

    return backward if grad else forward


def _compile(step: Step, arrays: Arrays, cotangents: Arrays) -> Contender:
    gc.collect()  # Otherwise one side may pay for collecting the other's garbage.
    with _cache_epoch(next(_epochs)):
        start = time.perf_counter()
        compiled = jax.jit(step).lower(arrays, cotangents).compile()
        seconds = time.perf_counter() - start
    temporaries = getattr(compiled.memory_analysis(), "temp_size_in_bytes", math.nan)
    return Contender(step, compiled, arrays, cotangents, temporaries, seconds)


@functools.cache
def _warm_up() -> None:
    """Compiles a small program, so that no side pays for starting XLA or loading a backend."""

    def block(x: jax.Array) -> jax.Array:
        x = layer_norm(x)
        return jnp.tanh(dot_product_attention(x, x, x) @ x[0, :24, 0])

    # No model is likely to have this shape, and so to find its kernels compiled.
    jax.jit(fuse(block)).lower(jax.ShapeDtypeStruct((1, 136, 3, 24), jnp.float32)).compile()


@contextlib.contextmanager
def _without_persistent_cache() -> Iterator[None]:
    """Turns off JAX's cache on disk, in which only one of the sides may be."""
    settings = jax.config.values
    if not (settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]):
        yield
        return

    def switch(is_on: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", is_on)
        compilation_cache.reset_cache()  # JAX then reads the setting again. No file is touched.

    switch(False)
    try:
        yield
    finally:
        switch(True)
