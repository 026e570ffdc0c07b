"""The native backends, and the devices on which each runs."""

import dataclasses

import jax

from rlx_jax.ir.compat import has_pallas_triton, triton_knows_this_gpu
from rlx_jax.policy import llvm_support
from rlx_jax.policy.targets import NAMED_TARGETS, Target


@dataclasses.dataclass(frozen=True)
class Backend:
    """A way to run kernels natively. Its lowerings are in `rlx_jax.lowering.<name>`."""

    name: str
    platform: str
    interpreted_as: Target | None = None
    """The device that kernels are sized for when a CPU interprets them."""
    least_capability: int = 0
    """The oldest NVIDIA compute capability that it runs on, where 80 stands for 8.0."""
    element_limit: int | None = None
    """Arrays must have fewer elements than this, because the kernels index with 32 bits."""
    exportable: bool = True
    """Whether its kernels have a stable serialised form. If not, an export gets them only
    by force.
    """
    in_process: bool = False
    """Whether its code exists only in the process that made it, so that it cannot be exported."""
    needs_device: bool = False
    """Whether its kernels can only be built where the device is."""
    mapped_limit: int | None = None
    """The most calls that `vmap` can make one, if it gives them an axis of the CUDA grid."""
    partitions: bool = False
    """Whether XLA can split its calls over a mesh, which it does if a call names the backend."""

    def unsupported_reason(self, target: Target) -> str | None:
        """Returns why no kernel of this backend runs on a device of its platform, if none does."""
        if target.compute_capability < self.least_capability:
            needed = f"needs compute capability {self.least_capability / 10}"
            if not target.compute_capability:
                return f"{needed}, and that of {target.device_kind} is not known"
            return f"{needed}, and {target.device_kind} has {target.compute_capability / 10}"
        if self.name == "triton" and not has_pallas_triton():
            if jax.__version_info__ <= (0, 12, 1):
                return "Pallas Triton cannot be imported"
            return f"JAX {jax.__version__} has no Pallas Triton (0.12.1 is the last that has)"
        if self.name == "triton" and not triton_knows_this_gpu():
            return f"JAX {jax.__version__} does not know {target.device_kind}; upgrade JAX"
        if self.name == "llvm" and (reason := llvm_support.unavailable_reason()):
            return reason
        if self.needs_device and target.absent:
            return f"cannot build a kernel for {target.device_kind} without the device"
        if self.platform == "tpu" and not target.scratch_bytes:
            return f"needs a TPU from v4 to 7x, and this is {target.device_kind}"
        return None


# In order of preference.
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("llvm", "cpu", in_process=True),
        Backend("xla_cpu", "cpu"),
        Backend(
            "cudnn",
            "cuda",
            least_capability=80,
            element_limit=2**31,
            exportable=False,
            needs_device=True,
            partitions=True,
        ),
        Backend(
            "triton",
            "cuda",
            NAMED_TARGETS["h100"],
            least_capability=80,
            element_limit=2**31,
            exportable=False,
        ),
        Backend(
            "mosaic_gpu",
            "cuda",
            NAMED_TARGETS["h100"],
            least_capability=75,
            mapped_limit=65535,
            element_limit=2**31,
            exportable=False,
        ),
        Backend("mosaic_tpu", "tpu", NAMED_TARGETS["v5e"], element_limit=2**31),
    )
}
PALLAS_BACKENDS = tuple(name for name, backend in BACKENDS.items() if backend.interpreted_as)
"""The backends that have an interpreter, and that compile with no device."""
