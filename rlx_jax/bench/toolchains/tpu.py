"""`libtpu`'s compiler, with no TPU."""

import functools
import importlib.util
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from rlx_jax.bench.errors import UsageError
from rlx_jax.bench.toolchains import entry_computation, lower_for, shared_figures

COLUMNS = {"layout_copies": "layout copies", "estimated_cycles": "estimated cycles"}

_ACCELERATOR_TYPES = {"v5e": "v5litepod-4", "v6e": "v6e-4"}


def open_devices(name: str, count: int) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise UsageError('Compiling for a TPU needs libtpu. Run: pip install "jax[tpu]!=0.12.2"')
    # Without these, libtpu asks a cloud metadata server for its settings as it loads.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE=_ACCELERATOR_TYPES[name],
        TPU_LOG_DIR="disabled",
    )
    return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices[:count]


def _total(figure: str, hlo: str) -> int:
    return sum(map(int, re.findall(rf'"{figure}":"?(\d+)', hlo)))


@functools.cache
def _cycles_per_byte(device: Any) -> float:
    """Returns what XLA's cost model charges for streaming memory."""
    x = jax.ShapeDtypeStruct((2**14, 2**12), "float32")
    hlo = entry_computation(lower_for([device], lambda x: x + 1, x).compile())
    return _total("estimated_cycles", hlo) / (2 * 4 * x.size)


def inspect(device: Any, lowered: jax.stages.Lowered) -> dict[str, int]:
    """Compiles a program. XLA cannot estimate a Pallas kernel, so that counts as its traffic."""
    compiled = lowered.compile()
    entry = entry_computation(compiled)
    pallas_cycles = round(_total("bytes_accessed", entry) * _cycles_per_byte(device))
    return {
        **shared_figures(compiled),
        "layout_copies": len(re.findall(r" copy\(", entry)),
        "estimated_cycles": _total("estimated_cycles", entry) + pallas_cycles,
    }
