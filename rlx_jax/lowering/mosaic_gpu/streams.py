"""Copies a matmul's operands into shared memory, several turns ahead of their use.

Hopper and Blackwell copy with the tensor memory accelerator (TMA), which reports to a barrier.
Ampere copies with `cp.async`, for which a thread can only wait until few enough are in flight.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.lowering.mosaic_gpu.launching import warpgroup
from rlx_jax.lowering.mosaic_gpu.tensor_cores import Planes, TensorCores
from rlx_jax.lowering.pallas import Index

SLACK = 2560
"""The barriers, and the scratch that Mosaic keeps for sums across warps, take up to this much."""


def windows(planes: Planes, *index: Any) -> Planes:
    """Returns the same view of each of an operand's planes."""
    return [plane.at[index] for plane in planes]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Slots in shared memory, each of which holds one tile of each of some operands."""

    cores: TensorCores
    shapes: Sequence[tuple[int, int]]
    slots: int
    warpgroups: int = 1
    """All of these read every tile. The first one starts the copies."""

    @property
    def copies(self) -> int:
        return len(self.shapes) * self.cores.planes

    @property
    def types(self) -> tuple[Any, Any, Any]:
        """The buffers, and the barriers that say when a slot is full and when it is free again."""
        buffers = [self.cores.buffers(self.slots, *shape) for shape in self.shapes]
        full = plgpu.Barrier(num_arrivals=self.copies, num_barriers=self.slots)
        is_shared = self.warpgroups > 1 and self.slots > 1
        free = plgpu.Barrier(num_barriers=self.slots) if is_shared else None
        return buffers, full if self.cores.has_tma else None, free


class Stream:
    """Takes `count` turns round a ring. It starts the first copies when it is made.

    `sources(turn)` gives the operands' windows in global memory. All turns must be taken in order.
    A ring of one slot has only one turn.
    """

    def __init__(
        self, ring: Ring, refs: Any, count: Index, sources: Callable[[Index], Sequence[Planes]]
    ) -> None:
        self.ring, self.count, self.sources = ring, count, sources
        self.buffers, self.full, self.free = refs
        self.ahead = max(ring.slots - 1, 1)
        self.leads = ring.warpgroups == 1 or warpgroup() == 0

        def start() -> None:
            first = jnp.minimum(count, self.ahead)
            lax.fori_loop(0, first, lambda turn, _: self._fetch(turn), None)

        pl.when(self.leads)(start)

    def take(self, turn: Index) -> list[Planes]:
        """Waits for a turn's tiles, and gives up the last turn's so that their slot is refilled."""
        cores, coming = self.ring.cores, turn + self.ahead
        slot = self._slot(turn)
        if cores.has_tma:
            self._refill(coming)
            plgpu.barrier_wait(self.full.at[slot])
        else:
            # This wait ends in a barrier, so every thread has then left the last turn's slot.
            self._await_copies(coming <= self.count)
            self._refill(coming)
        return [windows(planes, slot) for planes in self.buffers]

    def _slot(self, turn: Index) -> Index:
        slots = self.ring.slots
        return turn % slots if isinstance(turn, int) else lax.rem(turn, slots)

    def _refill(self, turn: Index) -> None:
        def as_leader() -> None:
            plgpu.barrier_wait(self.free.at[self._slot(turn)])
            self._fetch(turn)

        def refill() -> None:
            if self.ring.cores.has_tma:
                plgpu.commit_smem()  # This orders the copy after our own accesses to the slot.
            if self.free is None:
                self._fetch(turn)
            else:
                arrive = lambda: plgpu.barrier_arrive(self.free.at[self._slot(turn)])  # noqa: E731
                lax.cond(self.leads, as_leader, arrive)

        pl.when(turn < self.count)(refill)

    def _await_copies(self, is_full: Array | bool) -> None:
        """Waits for the oldest turn in flight. Near the end fewer follow, so it waits for all."""
        if self.ring.cores.launch.interpret:
            return
        later = (self.ahead - 1) * self.ring.copies
        if later:
            lax.cond(is_full, *(lambda n=n: plgpu.wait_gmem_to_smem(n) for n in (later, 0)))
        else:
            plgpu.wait_gmem_to_smem(0)

    def _fetch(self, turn: Index) -> None:
        cores, slot = self.ring.cores, self._slot(turn)
        for operand, buffers in zip(self.sources(turn), self.buffers, strict=True):
            for source, buffer in zip(operand, buffers, strict=True):
                if cores.has_tma:
                    plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.full.at[slot])
                elif cores.launch.interpret:  # No interpreter has `cp.async`.
                    buffer[slot] = source[...]
                else:
                    inside = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                    plgpu.copy_gmem_to_smem(source, buffer.at[slot], oob_mode=inside)
