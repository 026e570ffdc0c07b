"""The CPU that code is generated for."""

import contextlib
import dataclasses
import functools

import jax
import llvmlite.binding as llvm

from rlx_jax.policy.llvm_support import is_arm


@dataclasses.dataclass(frozen=True)
class Machine:
    """An instruction set, and the shape of its vector registers."""

    lanes: int
    """The number of float32 values in a vector."""
    registers: int
    """The number of vector registers."""
    triple: str
    cpu: str
    features: str = dataclasses.field(repr=False)
    """The instruction set's extensions in LLVM's notation, such as "+avx2,+fma"."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        """Whether a vector is one AVX-512 register."""
        return self.lanes == 16 and "+avx512f" in self.features.split(",")


@functools.cache
def host() -> Machine:
    """Returns the CPU of this process."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if is_arm():  # Every 64-bit Arm core has NEON, and LLVM cannot list the features on macOS.
        return Machine(4, 32, triple, cpu, "+neon")
    features = llvm.get_host_cpu_features()
    is_wide = all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl"))
    return Machine(*((16, 32) if is_wide else (8, 16)), triple, cpu, features.flatten())


# A user context is part of jit's cache key, so a jitted function is compiled for each machine.
_chosen = jax.make_user_context(None)


def current() -> Machine:
    """Returns the machine for which kernels are being generated."""
    return _chosen.value or host()


def generating_for(machine: Machine) -> contextlib.AbstractContextManager[object]:
    """Lets tests run other vector widths than the host's, which LLVM splits or pads to fit."""
    return _chosen(machine)
