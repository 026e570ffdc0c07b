"""Chooses attention's tiles: the largest that fit in the registers and in shared memory."""

import dataclasses
import itertools
import math
from typing import Literal

from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.mosaic_gpu.streams import SLACK, Ring
from rlx_jax.lowering.mosaic_gpu.tensor_cores import ROWS, TensorCores

KernelName = Literal["forward", "query", "key", "bias"]

# A thread has 255 registers. Addresses, statistics and the compiler's temporaries take the rest.
_REGISTERS = 184
_WIDEST_PAIR = 256  # The key kernel holds both of its gradients only up to this many features.


def padded_head(size: int) -> int:
    return -(-size // 32) * 32


def padded_length(length: int) -> int:
    """Returns the length to which every kernel pads, so that they can share their operands."""
    return ROWS if length <= ROWS else -(-length // (2 * ROWS)) * 2 * ROWS


def takes_both_gradients(h: int, e: int) -> bool:
    """Returns whether one kernel can sum the keys' gradient and the values'."""
    return h + e <= _WIDEST_PAIR


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A program keeps `kept` queries or keys, and goes through the others `step` at a time."""

    cores: TensorCores
    warpgroups: int
    step: int
    held: Ring
    streamed: Ring

    @property
    def kept(self) -> int:
        return ROWS * self.warpgroups


def choose_sizes(
    launch: Launch, call: Operands, options: Options, kernel: KernelName
) -> Sizes | None:
    """Returns the best sizes for one of the kernels, or None if even the smallest do not fit."""
    sizes, config = call.sizes, launch.config
    h, e = padded_head(sizes["h"]), padded_head(sizes["e"])
    own, other = (sizes["s"], sizes["t"]) if kernel == "key" else (sizes["t"], sizes["s"])
    is_decoding = kernel == "forward" and own <= FEW_QUERIES
    plain = TensorCores(launch, call.query.dtype)
    can_share = plain.has_tma and own > ROWS and kernel != "bias"
    groups = range(min(1 + can_share, config.size("warpgroups", 2)), 0, -1)
    longest = min(config.size("step", 128), ROWS if is_decoding else padded_length(other))
    steps = [step for step in (128, 64, 32, 16) if step <= max(longest, 16)]
    for step, warpgroups in itertools.product(steps, groups):
        cores = dataclasses.replace(plain, granule=math.gcd(64, step, h, e))
        if step > 16 and _registers(cores, call, options, kernel, step) > _REGISTERS:
            continue
        kept = [(ROWS * warpgroups, size) for size in ((h,) if kernel == "forward" else (h, e))]
        stepped = [(step, h), (step, e)]
        if kernel == "bias":  # It keeps a tile of the scores, so both sides change at every turn.
            kept, stepped = [], kept + stepped
        room = launch.target.scratch_bytes - cores.bytes(*kept) - SLACK
        slots = min(room // cores.bytes(*stepped), config.size("slots", 3))
        if slots >= 2:
            rings = Ring(cores, kept, 1, warpgroups), Ring(cores, stepped, slots, warpgroups)
            return Sizes(cores, warpgroups, step, *rings)
    return None


def _registers(
    cores: TensorCores, call: Operands, options: Options, kernel: KernelName, step: int
) -> float:
    """Estimates how many registers a thread needs for its tiles, of which it has two rows each."""
    h, e = padded_head(call.sizes["h"]), padded_head(call.sizes["e"])
    sums = {"forward": e, "query": h, "bias": step}.get(kernel)
    sums = sums or (h + e if takes_both_gradients(h, e) else max(h, e))
    # Tiles of scores, counted in float32: the products, and what is made of them for a matmul.
    tiles = (1 if kernel == "forward" else 2) + (cores.planes - (kernel != "forward")) / 2
    dense = [a for a in (call.bias, call.mask, call.kept) if a is not None and a.shape[-1] > 1]
    tiles += len(dense) / 2 + (kernel != "forward" and options.softcap is not None)
    tiles += (kernel == "key") * 0.75  # It has the statistics of each of a tile's queries.
    # `mma` has both operands in registers.
    operands = 0 if cores.has_wgmma else cores.planes * max(h, e) / 4 + 16
    return (sums + tiles * step) / 2 + operands
