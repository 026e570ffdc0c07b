"""What differs between the supported versions of JAX."""

import functools
import importlib.util
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

AnyJaxpr = Any
"""A `Jaxpr`, or a `ClosedJaxpr` in the versions where that is a class of its own."""

CPU_BATCHES_PRODUCTS_WELL = jax.__version_info__ >= (0, 11)
"""Before, XLA:CPU was much faster at one large matrix product than at a batch of small ones."""


@functools.cache
def has_pallas_triton() -> bool:
    """JAX 0.12.2 removed it."""
    try:
        return importlib.util.find_spec("jax.experimental.pallas.triton") is not None
    except ImportError:
        return False


def as_jaxpr(value: object) -> Jaxpr | None:
    """The `Jaxpr` that `value` is or wraps, if any."""
    inner = value if isinstance(value, Jaxpr) else getattr(value, "jaxpr", None)
    return inner if isinstance(inner, Jaxpr) else None


def open_jaxpr(jaxpr: AnyJaxpr) -> Jaxpr:
    """Returns the `Jaxpr` that `jaxpr` is or wraps."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_equations(
    jaxpr: AnyJaxpr, eqns: Iterable[JaxprEqn], outvars: Iterable[Any] | None = None
) -> AnyJaxpr:
    """A jaxpr of the same class, inputs and constants, with another body."""
    inner = open_jaxpr(jaxpr)
    results = inner.outvars if outvars is None else list(outvars)
    new = inner.replace(eqns=list(eqns), outvars=results, debug_info=inner.debug_info)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def known_constants(jaxpr: AnyJaxpr) -> dict[Any, Any]:
    """The values of a jaxpr's constant variables. An open jaxpr has none."""
    inner = open_jaxpr(jaxpr)
    return dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=False))


_interpreting = threading.Lock()  # The interpreter's memory is global.


def mosaic_gpu_interpreter(build: Callable[[Any], Any]) -> Callable[..., Any]:
    """A host function that runs `build(interpret_params)`, checking bounds and races.

    JAX has no public name for this interpreter.
    """
    module: Any = importlib.import_module(
        "jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call"
    )
    kernel = jax.jit(build(module.InterpretGPUParams(detect_races=True)))

    def run(*arrays: Any) -> Any:
        with _interpreting, jax.enable_x64(False):
            try:
                results = jax.device_get(kernel(*arrays))
                if module.get_races().races_found:
                    raise RuntimeError("Two programs of a Mosaic GPU kernel race for memory.")
                return results
            finally:
                module.gpu_callbacks.reset_gpu_interpret_mode_state()

    return run
