"""Running the `llvm` kernels at other vector widths, and with guard pages around each buffer."""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import struct

import jax
import numpy as np
import pytest
from jax.interpreters import mlir

from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.llvm import machine
from rlx_jax.lowering.llvm.runtime import abi, compiler, launch
from rlx_jax.policy.llvm_support import ffi_version, unavailable_reason
from rlx_jax.policy.targets import named_target

LAUNCH = Launch(named_target("cpu"))
WIDTHS = (4, 8, 16)
every_width = pytest.mark.parametrize("lanes", WIDTHS)
needs_llvm = pytest.mark.skipif(bool(unavailable_reason()), reason=str(unavailable_reason()))

_libc = ctypes.CDLL(None)
_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_ERROR = 8  # Any pointer but null.


def on_lanes(lanes):
    """Generates for NEON's, AVX2's or AVX-512's shape. On x86, 8 lanes get AVX2's instructions."""
    target = dataclasses.replace(machine.host(), lanes=lanes, registers=16 if lanes == 8 else 32)
    if lanes == 8 and target.is_x86:
        target = dataclasses.replace(target, cpu="x86-64-v3", features="")
    return machine.generating_for(target)


def _fenced(array, at_end):
    """A copy whose last byte, or whose first, borders on a guard page."""
    inside = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inside):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inside - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class FakeXla:
    """Calls a handler as XLA does when it has no thread pool. `changes` spoil the frame."""

    def __init__(self, **changes):
        self.changes, self.kept, self.messages = changes, [], []
        self.failures = self.open_errors = 0

    def _struct(self, name, **fields):
        memory = self._keep(ctypes.create_string_buffer(256))
        for field, value in (fields | self.changes.get(name, {})).items():
            offset, dtype = abi.FIELDS[f"{name}.{field}"]
            struct.pack_into(np.dtype(dtype).char, memory, offset, value)
        return ctypes.addressof(memory)

    def _keep(self, item):
        self.kept.append(item)
        return item

    def _function(self, f):
        return ctypes.cast(self._keep(_Function(f)), ctypes.c_void_p).value

    def _fail(self, args):
        self.failures += 1
        self.open_errors += 1
        return _ERROR

    def _create(self, args):
        self.messages.append(ctypes.c_char_p.from_address(args + 16).value.decode())
        return _ERROR

    def _destroy(self, args):
        self.open_errors -= 1

    def _threads(self, args):
        ctypes.c_int64.from_address(ctypes.c_void_p.from_address(args + 24).value).value = 4

    def call(self, name, operands, results, *, claims_threads=False):
        """Whether the handler succeeded. If it is told of threads, none can be scheduled."""
        api = {
            "struct_size": 256,
            "api_version.major_version": ffi_version()[0],
            "api_version.minor_version": ffi_version()[1],
            "XLA_FFI_Error_Create": self._function(self._create),
            "XLA_FFI_Error_Destroy": self._function(self._destroy),
            "XLA_FFI_ThreadPool_Schedule": self._function(self._fail),
            "XLA_FFI_ThreadPool_NumThreads": self._function(
                self._threads if claims_threads else self._fail
            ),
        }
        frame = {"struct_size": 256, "api": self._struct("Api", **api)}
        for side, arrays in (("args", operands), ("rets", results)):
            buffers = [self._struct("Buffer", data=array.ctypes.data) for array in arrays]
            listed = self._keep(np.array(buffers, np.uint64))
            frame |= {f"{side}.size": len(arrays), f"{side}.{side}": listed.ctypes.data}
        return _Function(compiler.handlers[name])(self._struct("CallFrame", **frame)) is None


def _run(name, types, scratch, *operands):
    """Results and scratch start as NaN in one run and as numbers in the other, to no effect."""
    runs = []
    for at_end, garbage in ((True, np.nan), (False, 3.0)):
        given = [_fenced(np.asarray(array), at_end) for array in operands]
        made = [np.full(t.shape, garbage, t.dtype) for t in types]
        made += [np.full(size, garbage, np.float32) for size in scratch]
        made = [_fenced(array, at_end) for array in made]
        assert FakeXla().call(name, given, made)
        for before, after in zip(operands, given, strict=True):
            assert np.asarray(before).tobytes() == after.tobytes(), f"{name} changed an operand"
        runs.append([array.copy() for array in made[: len(types)]])
    assert [a.tobytes() for a in runs[0]] == [a.tobytes() for a in runs[1]], f"{name} read garbage"
    return runs[0]


def _lower(ctx, *operands, kernel):
    # With one thread's worth of work, each scratch buffer has one copy, which ends at the guard.
    name, scratch = launch.compile_kernel(dataclasses.replace(kernel, work=0))
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]
    run = functools.partial(_run, name, types, scratch)
    return mlir.lower_fun(lambda *arrays: jax.pure_callback(run, types, *arrays))(ctx, *operands)


_marker = jax.make_user_context(False)  # It keeps these programs apart in JAX's caches.


@contextlib.contextmanager
def guard_pages():
    """A kernel that is compiled in this block kills the process if it leaves a buffer."""
    mlir.register_lowering(launch._kernel_p, _lower)
    try:
        with _marker(True):
            yield
    finally:
        mlir.register_lowering(launch._kernel_p, launch._lower)
