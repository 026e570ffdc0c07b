import gc
import os
import tempfile

# The tests state their own policies, and several workers may share one GPU.
for variable in ("KERNEL_DISPATCH", "RLX_KERNEL_DISPATCH", "RLX_DISPATCH_REPORT"):
    os.environ.pop(variable, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_nothing_tuned = tempfile.TemporaryDirectory()
os.environ["RLX_TUNING_FILE"] = os.path.join(_nothing_tuned.name, "tuning.json")

import jax  # noqa: E402
import pytest  # noqa: E402

from rlx_jax.ir.compat import has_pallas_triton  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep them.
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def _on_the_host():
    """Tests run on the CPU, unless `support.on_backend` moves them to an accelerator."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def _quickly_compiled(request):
    """LLVM's optimisations take a quarter of the time. Splats run long enough to need them."""
    is_quick = jax.default_backend() == "cpu" and "splat" not in request.node.nodeid
    jax.config.update("jax_disable_most_optimizations", is_quick)


def pytest_unconfigure():
    _nothing_tuned.cleanup()


def pytest_collection_modifyitems(items):
    skip = pytest.mark.skipif(not has_pallas_triton(), reason="this JAX has no Pallas Triton")
    for item in items:
        if "triton" in item.name.partition("[")[2] or item.get_closest_marker("triton"):
            item.add_marker(skip)
