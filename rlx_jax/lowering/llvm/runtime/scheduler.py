"""The generated code that every kernel shares: it answers XLA, and deals tasks out to threads.

A call is a job, whose tasks are numbered by tickets in the order of their stages. The calling
thread and some helpers from XLA's pool each take the next ticket until none is left. Whatever a
task waits for has a lower ticket, and so is held by a thread that is running: a busy pool cannot
deadlock it. A helper may start after the call has returned. So the job is on the heap, its last
owner frees it, and a thread touches no buffer unless it holds a ticket.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from rlx_jax.lowering.llvm.language import Ref, Value, Variable, loop, machine, minimum, when
from rlx_jax.lowering.llvm.language.builder import Builder, builder
from rlx_jax.lowering.llvm.language.control import repeat_while
from rlx_jax.lowering.llvm.language.program import WAIT
from rlx_jax.lowering.llvm.language.values import (
    INT32,
    INT64,
    POINTER,
    as_value,
    call,
    call_pointer,
    constant,
    instruction,
)
from rlx_jax.lowering.llvm.machine import Machine
from rlx_jax.lowering.llvm.runtime import abi
from rlx_jax.lowering.llvm.runtime.abi import field
from rlx_jax.policy.llvm_support import ffi_version

RUN = "rlx_run"
_NULL = Value(POINTER, 1, "null")
_MISMATCH = "rlx-jax: XLA's FFI is not the one in jaxlib's headers. Reinstall jaxlib."
_SPINS = 2000  # Some 50 µs. After that, the thread that we wait for may need our core.

# These index the 8-byte words of a job. `_NEXT` is the next ticket and `_DONE` counts finished
# tasks. Every task changes both, so each has a cache line to itself.
_NEXT, _DONE, _OWNERS, _WORKERS, _TASKS, _ROUNDS, _SAMPLES, _FUNCTION, _BUFFERS = (
    0,
    8,
    *range(16, 23),
)
_JOB_WORDS = 24


def _parameter(name: str, kind: str = POINTER) -> Value:
    return Value(kind, 1, f"%{name}")


def _words(job: Value, dtype: type = np.int64) -> Ref:
    return Ref.dense(job, dtype, _JOB_WORDS)


def _add(job: Value, word: int, amount: int, ordering: str) -> Value:
    """Adds to a word of the job atomically, and gives what it held before."""
    text = f"atomicrmw add {_words(job).address(word)}, i64 {amount} {ordering}"
    return instruction(INT64, 1, text)


def _return(value: Value) -> None:
    """Emits an early return, and opens a block for whatever is written after it."""
    builder().emit(f"ret {value}\n{builder().fresh()}:")


def _write_wait(job: Value, count: Value) -> None:
    """Writes the function that returns once `count` tasks are done and their writes are visible."""

    def is_early() -> Value:
        text = f"load atomic i64, {_words(job).address(_DONE)} acquire, align 8"
        return instruction(INT64, 1, text) < count

    again, spins = Variable(is_early()), Variable(0)
    with repeat_while(again):
        if machine().is_x86:
            call("llvm.x86.sse2.pause", "void", 1)
        else:
            call("llvm.aarch64.hint", "void", 1, constant(1, INT32))  # YIELD
        spins.value += 1
        with when(spins.value > _SPINS):
            call("sched_yield", INT32, 1)
        again.value = is_early()
    builder().emit("ret void")


@contextlib.contextmanager
def _flush_subnormals() -> Iterator[None]:
    """Flushes subnormal numbers to zero within the block, and then restores the thread's mode.

    XLA has this mode on its own threads, and a result must not depend on which thread made it.
    """
    if machine().is_x86:
        modes = Ref.on_stack(np.int32, 2)
        call("llvm.x86.sse.stmxcsr", "void", 1, modes.address(0))
        modes[1] = modes[0] | 0x8040  # Flush to zero, and denormals are zero.
        call("llvm.x86.sse.ldmxcsr", "void", 1, modes.address(1))
        yield
        call("llvm.x86.sse.ldmxcsr", "void", 1, modes.address(0))
    else:
        mode = call("llvm.aarch64.get.fpcr", INT64, 1)
        call("llvm.aarch64.set.fpcr", "void", 1, mode | 1 << 24)  # Bit 24 is flush-to-zero.
        yield
        call("llvm.aarch64.set.fpcr", "void", 1, mode)


def _ticket_count(job: Value) -> Value:
    return _words(job)[_ROUNDS] * _words(job)[_TASKS] * _words(job)[_SAMPLES]


def _write_work(job: Value) -> None:
    """Writes the function that runs tasks until no ticket is left."""
    worker, count = _add(job, _WORKERS, 1, "monotonic"), _ticket_count(job)
    tasks, samples = _words(job)[_TASKS], _words(job)[_SAMPLES]
    function, buffers = (_words(job, abi.POINTER)[word] for word in (_FUNCTION, _BUFFERS))
    ticket = Variable(_add(job, _NEXT, 1, "monotonic"))
    again = Variable(ticket.value < count)
    with _flush_subnormals(), repeat_while(again):
        # Tickets count the samples fastest, then the tasks, and then the rounds.
        step = ticket.value // samples
        place = step // tasks, step % tasks, ticket.value % samples
        call_pointer(function.name, "void", 1, buffers, job, worker, ticket.value, *place)
        # This release pairs with the acquire in `_write_wait`, and publishes the task's writes.
        _add(job, _DONE, 1, "release")
        ticket.value = _add(job, _NEXT, 1, "monotonic")
        again.value = ticket.value < count
    builder().emit("ret void")


def _release(job: Value) -> None:
    """Gives up one share of the job. The last owner frees it."""
    with when(_add(job, _OWNERS, -1, "acq_rel").equals(1)):
        call("free", "void", 1, job)


def _call_api(frame: Value, name: str, **fields: Value) -> Value:
    """Calls a function of XLA's, and gives its error, which is null if it succeeded."""
    values = [fields[each] for each in abi.ARGUMENTS[name]]
    struct = Ref.on_stack(np.int64, 2 + len(values))
    struct[0], struct[1] = 8 * len(struct), 0
    for word, value in enumerate(values, 2):
        builder().emit(f"store {value}, {struct.address(word)}")
    function = field(field(frame, "CallFrame.api")[0], f"Api.XLA_FFI_{name}")[0]
    result = "void" if name == "Error_Destroy" else POINTER
    return call_pointer(function.name, result, 1, struct.pointer)


def _fails(frame: Value, name: str, **fields: Value) -> Value:
    """Calls a function of the thread pool, and returns whether it failed.

    It fails if there is no pool. That does no harm, as the calling thread then runs every task.
    """
    error = _call_api(frame, name, ctx=field(frame, "CallFrame.ctx")[0], **fields)
    with when(error.differs(_NULL)):
        _call_api(frame, "Error_Destroy", error=error)
    return error.differs(_NULL)


def _answer_query(frame: Value) -> None:
    """Answers the call that XLA makes at registration, to ask which FFI version we are for."""
    extension = field(frame, "CallFrame.extension_start")[0]
    with when(extension.differs(_NULL)):
        sort = field(extension, "Metadata_Extension.extension_base.type")[0]
        with when(sort.equals(abi.METADATA_EXTENSION)):
            metadata = field(extension, "Metadata_Extension.metadata")[0]
            for part, number in zip(("major", "minor"), ffi_version(), strict=True):
                field(metadata, f"Metadata.api_version.{part}_version")[0] = number
            field(metadata, "Metadata.traits")[0] = 0
            _return(_NULL)


def _require(frame: Value, condition: Value) -> None:
    """Returns an error to XLA from the generated function, unless the condition holds."""
    with when(~condition):
        message, code = Value(POINTER, 1, "@mismatch"), constant(abi.FAILED_PRECONDITION, INT32)
        _return(_call_api(frame, "Error_Create", message=message, errc=code))


def _gather_buffers(frame: Value, buffers: Ref, count: Value) -> None:
    """Lists the data of the operands and then of the results, if the frame is as we expect."""
    api = field(frame, "CallFrame.api")[0]
    _require(frame, abi.holds(frame, "CallFrame.rets.rets"))
    _require(frame, abi.holds(api, "Api.XLA_FFI_ThreadPool_NumThreads"))
    for part, number in zip(("major", "minor"), ffi_version(), strict=True):
        _require(frame, field(api, f"Api.api_version.{part}_version")[0].equals(number))
    operands, results = (field(frame, f"CallFrame.{side}.size")[0] for side in ("args", "rets"))
    _require(frame, count.equals(operands + results))
    for side, first, size in (("args", 0, operands), ("rets", operands, results)):
        listed = Ref.dense(field(frame, f"CallFrame.{side}.{side}")[0], abi.POINTER, 1)
        for index in loop(size):
            buffers[first + index] = field(listed[index], "Buffer.data")[0]


def _write_run(frame: Value, function: Value, buffers: Value, *counts: Value) -> None:
    """Writes the function that starts a job, works on it, and waits until it is done."""
    buffer_count, most_workers, *shape = counts
    _answer_query(frame)
    _gather_buffers(frame, Ref.dense(buffers, abi.POINTER, 1), buffer_count)

    threads = Ref.on_stack(np.int64, 1)
    threads[0] = 1
    with when(most_workers > 1):
        _fails(frame, "ThreadPool_NumThreads", num_threads=threads.pointer)
    helpers, heap = minimum(threads[0], most_workers) - 1, Variable(_NULL)
    with when(helpers > 0):
        heap.value = call("malloc", POINTER, 1, as_value(8 * _JOB_WORDS))
    # With no helper, or if `malloc` failed, the job is on this stack and this thread runs it alone.
    is_shared, own = heap.value.differs(_NULL), Ref.on_stack(np.int64, _JOB_WORDS)
    job = instruction(POINTER, 1, f"select {is_shared}, {heap.value}, {own.pointer}")

    words = _words(job)
    words[_NEXT], words[_DONE], words[_WORKERS], words[_OWNERS] = 0, 0, 0, helpers + 1
    words[_TASKS], words[_ROUNDS], words[_SAMPLES] = shape
    pointers = _words(job, abi.POINTER)
    pointers[_FUNCTION], pointers[_BUFFERS] = function, buffers
    with when(is_shared):
        # Each helper already counts as an owner, so one that cannot start gives its share up.
        for _ in loop(helpers):
            with when(
                _fails(frame, "ThreadPool_Schedule", task=Value(POINTER, 1, "@help"), data=job)
            ):
                _release(job)
    call_pointer("@work", "void", 1, job)
    call_pointer(f"@{WAIT}", "void", 1, job, _ticket_count(job))
    with when(is_shared):
        _release(job)
    builder().emit("ret ptr null")


def module_text(target: Machine) -> str:
    """Returns the text of the module that defines `RUN` and `WAIT`."""
    module, job = Builder(target), _parameter("job")
    module.define(f'@mismatch = private constant [{len(_MISMATCH) + 1} x i8] c"{_MISMATCH}\\00"')
    with module.function(f"void @{WAIT}({job}, i64 %count)"):
        _write_wait(job, _parameter("count", INT64))
    with module.function(f"internal void @work({job})"):
        _write_work(job)
    with module.function(f"internal void @help({job})"):
        call_pointer("@work", "void", 1, job)
        _release(job)
        module.emit("ret void")
    parameters = [_parameter(name) for name in ("frame", "function", "buffers")]
    parameters += [
        _parameter(name, INT64) for name in ("count", "workers", "tasks", "rounds", "samples")
    ]
    with module.function(f"ptr @{RUN}({', '.join(map(str, parameters))})"):
        _write_run(*parameters)
    return module.text()


def write_handler(module: Builder, name: str, buffer_count: int, *counts: int) -> None:
    """Adds the function that XLA calls, to a module whose function `@task` runs one task.

    `counts` are the most threads to use, the tasks of a round, the rounds, and the samples.
    """
    with module.function(f"ptr @{name}(ptr %frame)"):
        buffers = Ref.on_stack(abi.POINTER, buffer_count).pointer
        given = _parameter("frame"), Value(POINTER, 1, "@task"), buffers
        module.emit(f"ret {call(RUN, POINTER, 1, *given, *map(as_value, (buffer_count, *counts)))}")
