"""A kernel's tasks and buffers.

A kernel is a list of stages. The tasks of one stage run in any order on any thread, and a stage
starts when the one before has ended. No task may depend on which thread runs it, nor add to what
another task of its stage adds to. So the results have the same bits on every run.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from rlx_jax.lowering.llvm.language.builder import builder
from rlx_jax.lowering.llvm.language.control import when
from rlx_jax.lowering.llvm.language.memory import Ref
from rlx_jax.lowering.llvm.language.values import INT64, POINTER, Index, Value, call, round_up

TASK_PARAMETERS = {
    "buffers": POINTER,
    "job": POINTER,
    "worker": INT64,
    "ticket": INT64,
    "round": INT64,
    "task": INT64,
    "sample": INT64,
}
"""The function that runs one task takes these. `runtime/scheduler.py` explains jobs and tickets."""
WAIT = "rlx_wait"
_buffers, _job, _worker, _ticket, _round, _task, _sample = (
    Value(kind, 1, f"%{name}") for name, kind in TASK_PARAMETERS.items()
)


class Program:
    """Collects the stages and the scratch of a kernel while its Python runs.

    A kernel is written for one sample. Under `vmap`, every task is run for each sample.
    """

    def __init__(self, mapped: Sequence[int], cores: int) -> None:
        self.cores = cores
        self.slots = max(cores, 4)
        """Plan for this many threads where the split of the work changes a sum. Up to 4 cores
        then give the same bits."""
        self.mapped = tuple(mapped)
        """The size of each `vmap`, outermost first."""
        self.task_count = 0
        self.round_count = 1
        self.buffer_count = 0
        self.scratch: dict[int, tuple[int, bool]] = {}
        """Maps a scratch buffer to its size in floats, and whether each thread has a copy."""
        self._private: list[int] = []
        self._private_in_use = 0
        self._stage_start = 0

    def tasks(self, *counts: int) -> Iterator[Any]:
        """Adds tasks to the stage. A `for` statement gets the index of one, or its indices."""
        first, count = self.task_count, math.prod(counts)
        self.task_count, self._private_in_use = first + count, 0
        with when((_task >= first) & (_task < first + count)):
            if self._stage_start or self.round_count > 1:
                # `earlier` counts this stage's tickets before ours. So the task waits until as many
                # tasks are done as came before the stage.
                earlier = (_task - self._stage_start) * math.prod(self.mapped) + _sample
                call(WAIT, "void", 1, _job, _ticket - earlier)
            indices = _unravel(_task - first, counts)
            yield indices if len(counts) > 1 else indices[0]

    def barrier(self) -> None:
        """Starts a new stage, whose tasks can read what all earlier ones wrote."""
        self._stage_start = self.task_count

    def rounds(self, count: int) -> Index:
        """Has all the stages run `count` times over, and gives the number of the round."""
        self.round_count = count
        return _round if count > 1 else 0

    def buffer(
        self, dtype: DTypeLike, shape: Sequence[int], is_mapped: Sequence[bool] | None = None
    ) -> Ref:
        """Returns this sample's part of the call's next buffer. By default every `vmap` maps it."""
        is_mapped = [True] * len(self.mapped) if is_mapped is None else is_mapped
        sizes = [size if on else 1 for size, on in zip(self.mapped, is_mapped, strict=True)]
        whole = Ref.dense(self._pointer(self.buffer_count), dtype, *sizes, math.prod(shape))
        self.buffer_count += 1
        own = whole.broadcast().address(*_unravel(_sample, self.mapped))
        return Ref.dense(own, dtype, *shape)

    def shared(self, *shape: int) -> Ref:
        """Allocates float32 scratch in which one stage leaves results for a later one."""
        self.scratch[self.buffer_count] = math.prod(shape), False
        return self.buffer(np.float32, shape)

    def private(self, *shape: int) -> Ref:
        """Allocates float32 scratch for the open task. It holds garbage when the task starts."""
        if self._private_in_use == len(self._private):  # Else an earlier stage's buffer serves.
            self._private.append(self.buffer_count)
            self.buffer_count += 1
        index = self._private[self._private_in_use]
        self._private_in_use += 1
        size = round_up(math.prod(shape), 16)  # Threads do not share a cache line.
        self.scratch[index] = max(size, self.scratch.get(index, (0,))[0]), True
        copies = Ref.dense(self._pointer(index), np.float32, 1, 1)
        return Ref.dense(copies.address(0, _worker * _size_of(index)), np.float32, *shape)

    def finish(self) -> None:
        """Ends the task function. Only now are the sizes of the private buffers known."""
        for index in self._private:
            builder().entry.append(f"{_size_of(index).name} = add i64 0, {self.scratch[index][0]}")
        builder().emit("ret void")

    def _pointer(self, index: int) -> Value:
        return Ref.dense(_buffers, np.uint64, index + 1)[index]


def _size_of(buffer: int) -> Value:
    """Returns the size of a private buffer, as a value that `Program.finish` defines later."""
    return Value(INT64, 1, f"%size{buffer}")


def _unravel(index: Value, sizes: Sequence[int]) -> list[Index]:
    return [
        index // math.prod(sizes[axis + 1 :]) % size if size > 1 else 0
        for axis, size in enumerate(sizes)
    ]
