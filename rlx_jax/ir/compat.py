"""What differs between the supported versions of JAX."""

import functools
import importlib.util
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

T = TypeVar("T")

AnyJaxpr = Jaxpr
"""Marks a jaxpr that may hold constants. Before JAX 0.11 that is a `ClosedJaxpr`, a class of its
own, so read its variables through `open_jaxpr`.
"""

CPU_BATCHES_MATMULS_WELL = jax.__version_info__ >= (0, 11)
"""Before JAX 0.11, XLA:CPU was much faster at one large matmul than at a batch of small ones."""


@functools.cache
def has_pallas_triton() -> bool:
    """Returns whether JAX has Pallas's Triton backend, which JAX 0.12.2 removed."""
    try:
        return importlib.util.find_spec("jax.experimental.pallas.triton") is not None
    except ImportError:
        return False


def as_jaxpr(value: object) -> Jaxpr | None:
    """Returns the `Jaxpr` that `value` is or wraps, if any."""
    inner = value if isinstance(value, Jaxpr) else getattr(value, "jaxpr", None)
    return inner if isinstance(inner, Jaxpr) else None


def open_jaxpr(jaxpr: AnyJaxpr) -> Jaxpr:
    """Returns the `Jaxpr` that `jaxpr` is or wraps."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_equations(
    jaxpr: AnyJaxpr, eqns: Iterable[JaxprEqn], outvars: Iterable[Var | Literal] | None = None
) -> AnyJaxpr:
    """Returns a jaxpr of the same class, inputs and constants, with another body."""
    inner = open_jaxpr(jaxpr)
    results = inner.outvars if outvars is None else list(outvars)
    new = inner.replace(eqns=list(eqns), outvars=results, debug_info=inner.debug_info)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def known_constants(jaxpr: AnyJaxpr) -> dict[Var, object]:
    """Returns the values of a jaxpr's constant variables. An open jaxpr has none."""
    inner = open_jaxpr(jaxpr)
    return dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=False))


_interpreting = threading.Lock()  # The interpreter's memory is global.


def mosaic_gpu_interpreter(build: Callable[[object], Callable[..., T]]) -> Callable[..., T]:
    """Returns a host function that runs `build(interpret_params)`, checking bounds and races.

    JAX has no public name for this interpreter.
    """
    module = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call")
    kernel = jax.jit(build(module.InterpretGPUParams(detect_races=True)))

    def run(*arrays: ArrayLike) -> T:
        with _interpreting, jax.enable_x64(False):
            try:
                results = jax.device_get(kernel(*arrays))
                if module.get_races().races_found:
                    raise RuntimeError("Two programs of a Mosaic GPU kernel race for memory.")
                return results
            finally:
                module.gpu_callbacks.reset_gpu_interpret_mode_state()

    return run
