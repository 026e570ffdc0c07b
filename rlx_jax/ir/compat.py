"""What differs between the supported versions of JAX."""

import contextlib
import dataclasses
import functools
import importlib.util
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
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


def triton_knows_this_gpu() -> bool:
    """Returns False on a GPU that Pallas Triton refuses because it is not in its list of names."""
    triton = importlib.import_module("jax.experimental.pallas.triton")
    try:
        return not hasattr(triton, "get_gpu_info") or bool(triton.get_gpu_info())
    except ValueError:
        return not triton.is_gpu_device()


def without_manual_axis_checks() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which a `pallas_call` in a `shard_map` need not say how it varies."""
    return importlib.import_module("jax._src.config")._check_vma(False)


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


def cudnn_version() -> tuple[int, int, int] | None:
    """Returns the version of the cuDNN that JAX has loaded, if any. There is no public way."""
    versions = importlib.import_module("jax._src.lib").cuda_versions
    try:
        number = versions and versions.cudnn_get_version()
    except (RuntimeError, SystemError):  # The plugin is installed, and cuDNN is not.
        return None
    return (number // 10000, number // 100 % 100, number % 100) if number else None


MOSAIC_GPU_HAS_MMA = jax.__version_info__ >= (0, 11, 2)
"""Earlier versions of Mosaic GPU lack Ampere's matmul and its asynchronous copy."""
MOSAIC_GPU_WIDENS_STORES = jax.__version_info__ >= (0, 12)
"""From here on, a matmul's result can be rearranged so that a thread holds four neighbours."""
MOSAIC_GPU_INTERPRETS_ANY_WGMMA = jax.__version_info__ >= (0, 12)
"""The interpreter of earlier versions takes no left operand that is in registers."""


@dataclasses.dataclass(frozen=True)
class _DescribedGpu(jax.sharding.AbstractDevice):
    compute_capability: str


def mosaic_gpu_building_for(capability: int) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which Mosaic GPU builds for an absent GPU, and not for Hopper."""
    mesh: Any = jax.sharding.get_abstract_mesh()
    named = mesh.abstract_device
    if named is None or not mesh.empty:  # A mesh of devices has them as its default too.
        return contextlib.nullcontext()
    device = _DescribedGpu(named.device_kind, named.num_cores, "gpu", str(capability / 10))
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def mosaic_gpu_shared_memory(limit: int) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which a kernel for an absent GPU may take only that many bytes."""
    core = importlib.import_module("jax.experimental.mosaic.gpu.core")
    return core.artificial_shared_memory_limit(limit)


_interpreting = threading.Lock()  # The interpreter's memory is global.


@functools.cache
def _interpreter_device() -> Any:
    """Returns a CPU device with a thread pool of its own.

    A warpgroup that waits at a barrier blocks a thread of the pool, and so does the callback that
    started the interpreter. JAX's own pool has one for each core, so on two cores it deadlocks.
    """
    client = importlib.import_module("jax._src.lib").xla_client
    return client.make_cpu_client(asynchronous=False, num_devices=8).devices()[0]


def _on_interpreter_device(f: Callable[..., T]) -> Callable[..., T]:
    def run(*args: Any) -> T:
        on_host = [np.asarray(arg) if isinstance(arg, jax.Array) else arg for arg in args]
        with jax.default_device(_interpreter_device()), jax.enable_x64(False):
            return jax.device_get(f(*on_host))

    return run


def mosaic_gpu_interpreter(build: Callable[[object], Callable[..., T]]) -> Callable[..., T]:
    """Returns a host function that runs `build(interpret_params)`, checking bounds and races.

    JAX has no public name for this interpreter.
    """
    module = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call")
    threads: Any = importlib.import_module("jax._src.pallas.mosaic.interpret.thread_map")
    kernel = _on_interpreter_device(jax.jit(build(module.InterpretGPUParams(detect_races=True))))

    def run(*arrays: ArrayLike) -> T:
        with _interpreting:
            # Each warpgroup has a Python thread, which does not inherit the default device.
            run_warpgroup = threads._run_jaxpr
            threads._run_jaxpr = _on_interpreter_device(run_warpgroup)
            try:
                results = kernel(*arrays)
                if module.get_races().races_found:
                    raise RuntimeError("Two threads of a Mosaic GPU kernel race for memory.")
                return results
            finally:
                threads._run_jaxpr = run_warpgroup
                module.gpu_callbacks.reset_gpu_interpret_mode_state()

    return run
