"""XLA's CUDA compiler and `ptxas`, with no GPU."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jax.interpreters import mlir

from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.toolchains import counts, shared_figures
from rlx_jax.policy.targets import KIB, MIB, named_target

COLUMNS = {
    "moved_bytes": "bytes moved",
    "host_syncs": "host syncs",
    "registers": "registers",
    "spill_bytes": "spilled bytes",
    "shared_bytes": "shared bytes",
}

# From NVIDIA's data sheets: threads and float32 units a core, GB/s, MiB of L2, GHz, GiB.
_DATA_SHEETS = {
    "h100": (2048, 128, 3352, 50, 1.98, 80),
    "b200": (2048, 128, 8000, 126, 1.96, 180),
    "a100": (2048, 64, 1555, 40, 1.41, 40),
    "l4": (1536, 128, 300, 48, 2.04, 24),
    "t4": (1024, 64, 320, 4, 1.59, 16),
}
_INSTALL = 'Run: pip install "jax[cuda13]<0.12.2" (or "jax[cuda13-local]" beside a CUDA toolkit).'


def _ptxas() -> str:
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    bundled = (str(path) for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    if found := next(bundled, None) or shutil.which("ptxas"):
        return found
    raise UsageError(f"Compiling for a GPU needs ptxas, and there is none on PATH. {_INSTALL}")


def _text_proto(fields: Mapping[str, object]) -> str:
    """Writes nested fields in the text format of protocol buffers."""
    return " ".join(
        f"{key} {{ {_text_proto(value)} }}" if isinstance(value, dict) else f"{key}: {value}"
        for key, value in fields.items()
    )


def open_devices(name: str, count: int) -> list[Any]:
    """Returns devices that XLA knows only from a description, as it has no GPU to ask."""
    target = named_target(name)
    threads, units, bandwidth, cache, clock, memory = _DATA_SHEETS[name]
    major, minor = divmod(target.compute_capability, 10)
    extension = {"feature_extension": "ACCELERATED_FEATURES"} if major >= 9 else {}
    device = {
        "name": f'"{target.device_kind}"',
        "cuda_compute_capability": {"major": major, "minor": minor, **extension},
        "core_count": target.cores,
        "fpus_per_core": units,
        "clock_rate_ghz": clock,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "shared_memory_per_block": 48 * KIB,
        "shared_memory_per_block_optin": target.scratch_bytes,
        "shared_memory_per_core": target.scratch_bytes + (KIB if major >= 8 else 0),
        "l2_cache_size": cache * MIB,
        "memory_bandwidth": bandwidth * 10**9,
        "device_memory_size": memory * 2**30,
        **{
            f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)
        },
        **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "dnn_version": '"9.12.0"',
    }
    config = {
        "gpu_device_info": device,
        "platform_name": '"CUDA"',
        "device_description_str": device["name"],
        "dnn_version_info": {"major": 9, "minor": 12},
    }
    jax.devices()  # Discovers the plugins.
    try:
        topology = topologies.get_topology_desc(
            "", "cuda", target_config=_text_proto(config), topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise UsageError(
            f"Compiling for a GPU needs JAX's CUDA plugin ({error}). {_INSTALL}"
        ) from None
    _ptxas()
    return topology.devices


def _assemble(path: Path) -> str:
    """Assembles a PTX file, and returns what `ptxas` reports of its resources."""
    architecture = re.findall(r"\.target (\w+)", path.read_text())[0]
    command = [_ptxas(), "-v", f"-arch={architecture}", str(path), "-o", os.devnull]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


@contextlib.contextmanager
def _dumping_mosaic(folder: str) -> Iterator[None]:
    """Makes Mosaic GPU's kernels appear in `folder`, as a PTX file each.

    It prints them here. If it were given the folder, it would also write 100 MB on its passes.
    """
    printed = Path(folder, "printed")
    sys.stdout.flush()
    os.environ["MOSAIC_GPU_DUMP_PTX"], output = "1", os.dup(1)
    try:
        with printed.open("w") as file:
            os.dup2(file.fileno(), 1)
            yield
    finally:
        os.dup2(output, 1)
        os.close(output)
        del os.environ["MOSAIC_GPU_DUMP_PTX"]
    for index, text in enumerate(re.split(r"(?m)^(?=\.version )", printed.read_text())[1:]):
        Path(folder, f"mosaic_{index}.ptx").write_text(text)


def _mosaic_shared_bytes(lowered: jax.stages.Lowered) -> Iterator[int]:
    """Yields the shared memory of each Mosaic GPU kernel, which it asks for when it is launched."""
    for text in re.findall(r'@mosaic_gpu.*? module = ("[^"]*")', lowered.as_text()):
        with mlir.make_ir_context() as context:
            context.allow_unregistered_dialects = True
            serialized = mlir.ir.StringAttr(mlir.ir.Attribute.parse(text)).value_bytes
            module = str(mlir.ir.Module.parse(serialized))
        # It is the last operand of the launch, and a constant.
        for name in re.findall(r'gpu\.launch"\(.*?(%\d+)\)', module):
            yield int(re.findall(rf"{name} = .*value = (\d+)", module)[0])


def run_figures(compiled: jax.stages.Compiled) -> dict[str, int]:
    """Returns the `shared_figures`, and what one run of the program launches and moves."""
    return shared_figures(compiled) | counts.count(compiled.as_text() or "")


def inspect(device: Any, lowered: jax.stages.Lowered) -> dict[str, int]:
    """Compiles a program. Its registers and shared memory are the most that any kernel uses."""
    with tempfile.TemporaryDirectory() as folder:
        with _dumping_mosaic(folder):
            compiled = lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "^ptx$"})
        thunks = "".join(path.read_text() for path in Path(folder).glob("*thunk_sequence.txt"))
        kernels = [path for path in Path(folder).glob("*.ptx") if ".entry" in path.read_text()]
        log = "".join(map(_assemble, kernels))

    def numbers(pattern: str, text: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, text)]

    mosaic = list(_mosaic_shared_bytes(lowered))
    registers = numbers(r"Used (\d+) registers", log)
    # A program may be nothing but calls of cuBLAS.
    if not registers and re.search(r" fusion\(|mosaic_gpu|triton", compiled.as_text() or ""):
        raise RuntimeError("XLA dumped no PTX, so registers and spills cannot be checked")
    return {
        **run_figures(compiled),
        # `ptxas` makes each `wgmma` wait for the last if it cannot prove that overlap is safe.
        "serialized": log.count("wgmma.mma_async instructions are serialized"),
        "registers": max(registers, default=0),
        "spill_bytes": sum(numbers(r"(\d+) bytes spill stores", log)),
        "shared_bytes": max(
            numbers(r"shmem_bytes=(\d+)", thunks) + numbers(r"(\d+) bytes smem", log) + mosaic,
            default=0,
        ),
    }
