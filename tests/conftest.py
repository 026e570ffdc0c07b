"""The settings that every test runs under, and the tier that each belongs to.

The default tier covers every op and every CPU backend. Two more are deselected unless asked for:
`interpreter` has the tests of GPU and TPU backends, and `extended` has further combinations.
"""

import gc
import os
import re
import tempfile

# The tests state their own policies, and several workers may share one GPU.
for variable in ("KERNEL_DISPATCH", "RLX_KERNEL_DISPATCH", "RLX_DISPATCH_REPORT"):
    os.environ.pop(variable, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_nothing_tuned = tempfile.TemporaryDirectory()
os.environ["RLX_TUNING_FILE"] = os.path.join(_nothing_tuned.name, "tuning.json")

import jax  # noqa: E402
import pytest  # noqa: E402

from rlx_jax.ir.compat import MOSAIC_GPU_HAS_MMA, has_pallas_triton  # noqa: E402

# Much of the tests' time goes into compiling small programs for the CPU. XLA's older loop emitters,
# writing one LLVM module, do that in half the time. JAX 0.12 has only the newer emitters, so CI
# tests those there. XLA reads its flags when first used, and the user's own come last.
if jax.__version_info__ < (0, 12):
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
        f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}"
    )
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep them.
pytest.register_assert_rewrite("support")

_DEVICE_BACKEND = re.compile("triton|mosaic|cudnn|on_gpu")


@pytest.fixture(autouse=True)
def _on_the_host():
    """Tests run on the CPU, unless `support.on_backend` moves them to an accelerator."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def _quickly_compiled(request):
    """Skips LLVM's optimisations, which take longer than all but the largest programs run."""
    is_quick = jax.default_backend() == "cpu" and not request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", is_quick)


def pytest_unconfigure():
    _nothing_tuned.cleanup()


@pytest.hookimpl(tryfirst=True)  # The markers must be there before `-m` deselects by them.
def pytest_collection_modifyitems(items):
    skip = pytest.mark.skipif(not has_pallas_triton(), reason="this JAX has no Pallas Triton")
    lacks_mma = pytest.mark.skipif(not MOSAIC_GPU_HAS_MMA, reason="this Mosaic GPU has no mma")
    for item in items:
        if _DEVICE_BACKEND.search(item.nodeid):
            item.add_marker(pytest.mark.interpreter)
        if "triton" in item.name.partition("[")[2] or item.get_closest_marker("triton"):
            item.add_marker(skip)
        if "mosaic_gpu" in item.name and item.get_closest_marker("tensor_cores"):
            item.add_marker(lacks_mma)
