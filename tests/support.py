"""Random inputs, float64 references and tolerances, shared by the tests."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import rlx_jax as rlx
from rlx_jax.bench.case import TOLERANCES, normal
from rlx_jax.ir.compat import has_pallas_triton
from rlx_jax.ir.equations import kind_of
from rlx_jax.ir.walk import walk
from rlx_jax.lowering.common.attention import bands
from rlx_jax.policy import targets
from rlx_jax.policy.backends import BACKENDS
from rlx_jax.policy.config import only_backend
from rlx_jax.policy.llvm_support import unavailable_reason
from rlx_jax.policy.targets import device_target

ALL_BACKENDS = ("common", "llvm", "xla_cpu", "triton", "mosaic_tpu")
COMMON_ON_GPU = "common_on_gpu"
"""`on_backend` takes this name for the form that the common lowering has on a GPU."""
CPU_NATIVE = "xla_cpu" if unavailable_reason() else "llvm"
"""The backend that a norm or attention gets on this CPU."""
INTERPRETER = "triton" if has_pallas_triton() else "mosaic_tpu"
"""Any one Pallas backend. A test that runs it needs it in its id, or the `interpreter` marker."""


def is_present(name):
    backend, target = BACKENDS[name], device_target(jax.devices()[0])
    return backend.platform == target.platform and not backend.unsupported_reason(target)


@contextlib.contextmanager
def _as_on_a_gpu():
    """Has the common lowerings expect a T4, and cut attention of more than 1,000 scores up."""
    # No cache of JAX's knows of these patches, but every one is keyed by this context.
    with (
        mock.patch.object(targets, "expected_target", return_value=targets.NAMED_TARGETS["t4"]),
        mock.patch.object(bands, "FEW_SCORES", 1000),
        _patched(True),
    ):
        yield


_patched = jax.make_user_context(False)


@contextlib.contextmanager
def on_backend(name):
    """Forces a backend: on the real device if there is one, and else in its interpreter."""
    if name == COMMON_ON_GPU:
        with _as_on_a_gpu(), on_backend("common"):
            yield
        return
    backend = BACKENDS.get(name)
    if name == "llvm" and (reason := unavailable_reason()):
        pytest.skip(reason)
    is_real = backend is None or is_present(name)
    interpret = name if not is_real and backend.interpreted_as else None
    with (
        jax.default_device(jax.devices()[0] if is_real else jax.devices("cpu")[0]),
        jax.default_matmul_precision("highest"),
        rlx.dispatch("force_native" if backend else "force_common", interpret=interpret),
        only_backend(name),
    ):
        yield


def native_calls(backend, f, *args):
    """Lowers `f` for a backend's device, and counts its kernels."""
    target = BACKENDS[backend].interpreted_as
    device = AbstractDevice(target.device_kind, 1, "tpu" if backend == "mosaic_tpu" else "gpu")
    mesh = AbstractMesh((), (), abstract_device=device)
    with rlx.dispatch("force_native"), only_backend(backend), jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(f).trace(*args).lower(lowering_platforms=(target.platform,)).as_text()
    calls = {
        "triton": "xla.gpu.triton",
        "mosaic_gpu": "@mosaic_gpu",
        "mosaic_tpu": "tpu_custom_call",
    }
    return text.count(calls[backend])


def runnable(natives):
    """cuDNN has no interpreter and Mosaic GPU a slow one, so each has a test module of its own."""
    return [name for name in natives if name not in ("cudnn", "mosaic_gpu")]


def two_devices():
    return jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])


def param(*values, extended, id=None):
    return pytest.param(*values, marks=[pytest.mark.extended] if extended else [], id=id)


def like(tree, seed=1):
    """Random arrays of the same types, for use as tangents or cotangents."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [normal(*a.shape, dtype=a.dtype, seed=100 * seed + i) for i, a in enumerate(leaves)]
    return jax.tree.unflatten(structure, arrays)


def widen(tree):
    return jax.tree.map(lambda array: np.asarray(array).astype(np.float64), tree)


def in_float64(f, *args):
    """Evaluates a JAX function in float64 on the host."""
    args = widen(args)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, run_once(f, *args))


def with_gradients(f):
    """From `(cotangent, *operands)` to the result and every operand's gradient."""

    def run(cotangent, *operands):
        result, pull_back = jax.vjp(f, *operands)
        return result, pull_back(cotangent)

    return run


def assert_close(got, want, tolerance=None):
    """Each element is within the tolerance of its own size plus that of a typical non-zero one."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(widen(want)), strict=True):
        assert a.shape == b.shape
        assert np.isfinite(b).all()
        bound = tolerance or TOLERANCES[a.dtype.name]
        typical = np.sqrt(np.mean(b[b != 0] ** 2)) if b.any() else 0
        np.testing.assert_allclose(widen(a), b, rtol=bound, atol=bound * typical)


def assert_close_overall(got, want, tolerance):
    """‖got − want‖ / ‖want‖, for 16-bit arrays whose rows differ widely in size."""
    for a, b in zip(*(jax.tree.leaves(widen(tree)) for tree in (got, want)), strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def backends_used(f, *args, **options):
    return [(entry.role, entry.backend) for entry in rlx.explain(f, *args, **options)]


def kinds_of(f, *args, **options):
    return [entry.kind for entry in rlx.explain(f, *args, **options)]


def primitives_of(f, *args):
    """The names of the primitives in `f`, but for the calls."""
    visits = walk(jax.make_jaxpr(f)(*args))
    return {visit.eqn.primitive.name for visit in visits if kind_of(visit.eqn)}


def quick_jit(f, **options):
    """Without the optimisations that take most of a small program's time."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0, **options})


def run_once(f, *args, **options):
    return quick_jit(f, **options)(*args)


def spoilt(arrays, seed):
    """Copies, in one of which an element, a row or a slice is NaN or infinite, or a row is 0."""
    random, arrays = np.random.default_rng(seed), [np.array(array) for array in arrays]
    array = arrays[seed % len(arrays)]
    value = [np.nan, np.inf, -np.inf, -np.inf, 0.0][seed // len(arrays) % 5]
    # The first and the last place along an axis are where masks leave fewest keys.
    place = [random.choice([0, size - 1, random.integers(size)]) for size in array.shape]
    if array.ndim and (value == 0 or seed // len(arrays) % 5 == 3 or random.random() < 0.2):
        place[random.choice([-1, random.integers(array.ndim)])] = slice(None)
    array[tuple(place)] = value
    return arrays


def assert_same_even_if_not_finite(got, want, tolerance, note=""):
    """Each is a result and its gradients. Whether a gradient that is not finite is NaN depends on
    the order of its sums, which XLA may change in plain code too."""
    (got, got_gradients), (want, want_gradients) = widen((got, want))
    pairs = list(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True))
    for pair in zip(*map(jax.tree.leaves, (got_gradients, want_gradients)), strict=True):
        pairs.append([np.where(np.isfinite(array), array, np.nan) for array in pair])
    for index, (a, b) in enumerate(pairs):
        largest = abs(b[np.isfinite(b)]).max(initial=1e-3)
        bound = tolerance * largest
        # A test comes here hundreds of times, and `allclose` is the quicker way to pass.
        if a.shape != b.shape or not np.allclose(a, b, 0, bound, equal_nan=True):
            np.testing.assert_allclose(a, b, 0, bound, err_msg=f"array {index} {note}")


def assert_same_function(got, want, *args, tolerance=None, spoil=0, **options):
    """The same types, values, and gradients for a random cotangent. `options` go to XLA.

    Then the same program compares them on `spoil` inputs for each array that are not all finite.
    """
    args = like(jax.eval_shape(want, *args)), *args
    run = quick_jit(lambda *a: [with_gradients(f)(*a) for f in (got, want)], **options)
    results = run(*args)
    types = [[(a.shape, a.dtype, a.weak_type) for a in jax.tree.leaves(r)] for r in results]
    assert types[0] == types[1]
    if is_narrow := any(dtype.itemsize == 2 for _, dtype, _ in types[0]):
        assert_close_overall(*results, 2e-2)
    else:
        assert_close(*results, tolerance or 1e-4)
    arrays, tree = jax.tree.flatten(args)
    for seed in range(spoil * len(arrays)):
        results = run(*tree.unflatten(spoilt(arrays, seed)))
        bound = 5e-2 if is_narrow else tolerance or 1e-4
        note = (
            f"with NaN or inf put into array {seed % len(arrays)} of the cotangents and operands "
            f"(seed {seed}). A raised kernel that differs there needs a Source: see "
            "docs/adding-a-kernel.md."
        )
        assert_same_even_if_not_finite(*results, bound, note)
