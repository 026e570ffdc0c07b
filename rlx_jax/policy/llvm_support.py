"""Checks whether this process can generate vector code and have XLA call it."""

import functools
import importlib
import platform
import re
import sys
from pathlib import Path

import jax

OLDEST_LLVMLITE = (0, 45)
FFI_VERSIONS = ((0, 3), (0, 4), (0, 5), (0, 6))
"""The versions of XLA's FFI whose structs `lowering/llvm/runtime/abi.py` describes."""
_X86_FEATURES = ("avx2", "fma", "f16c")


def ffi_header() -> Path:
    """Returns the path of the C header of XLA's FFI, as jaxlib ships it."""
    return Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")


@functools.cache
def ffi_version() -> tuple[int, ...]:
    """Returns the major and the minor version of the FFI that this jaxlib was built with."""
    found = re.findall(rb"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", ffi_header().read_bytes())
    return tuple(map(int, found))


def is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


@functools.cache
def unavailable_reason() -> str | None:
    """Returns why the `llvm` backend cannot run here, if it cannot."""
    if sys.platform not in ("linux", "darwin") or not (is_arm() or platform.machine() == "x86_64"):
        return f"needs Linux or macOS on x86-64 or Arm, not {sys.platform} on {platform.machine()}"
    try:
        version = ffi_version()
    except OSError as error:
        return f"cannot read the version of XLA's FFI ({error})"
    if version not in FFI_VERSIONS:
        return (
            f"does not know version {'.'.join(map(str, version))} of XLA's FFI, which JAX "
            f"{jax.__version__} has (upgrade rlx-jax)"
        )
    try:
        installed = importlib.import_module("llvmlite").__version__
        if tuple(map(int, re.findall(r"\d+", installed)[:2])) < OLDEST_LLVMLITE:
            return (
                f"needs llvmlite {'.'.join(map(str, OLDEST_LLVMLITE))} or later, and this is "
                f"{installed} (pip install -U llvmlite, and numba with it if you use that)"
            )
        binding = importlib.import_module("llvmlite.binding")
        binding.check_jit_execution()
    except ImportError as error:
        return f"needs llvmlite, which cannot be imported ({error}; pip install llvmlite)"
    except OSError as error:
        return f"llvmlite cannot run here ({error})"
    if not is_arm():
        features = binding.get_host_cpu_features()
        if lacking := [name for name in _X86_FEATURES if not features.get(name)]:
            return f"needs a CPU with {', '.join(lacking)}"
    return None
