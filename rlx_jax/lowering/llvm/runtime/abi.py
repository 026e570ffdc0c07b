"""The parts of XLA's FFI that we use, from `xla/ffi/api/c_api.h`.

A test derives every offset from the header that jaxlib ships. The structs only grow at the end, and
each starts with its own size.
"""

import numpy as np
from jax.typing import DTypeLike

from rlx_jax.lowering.llvm.language import Ref, Value

POINTER = np.uint64

FIELDS: dict[str, tuple[int, DTypeLike]] = {
    "CallFrame.struct_size": (0, np.int64),
    "CallFrame.extension_start": (8, POINTER),
    "CallFrame.api": (16, POINTER),
    "CallFrame.ctx": (24, POINTER),
    "CallFrame.args.size": (56, np.int64),
    "CallFrame.args.args": (72, POINTER),
    "CallFrame.rets.size": (96, np.int64),
    "CallFrame.rets.rets": (112, POINTER),
    "Buffer.data": (24, POINTER),
    "Metadata_Extension.extension_base.type": (8, np.int32),
    "Metadata_Extension.metadata": (24, POINTER),
    "Metadata.api_version.major_version": (24, np.int32),
    "Metadata.api_version.minor_version": (28, np.int32),
    "Metadata.traits": (32, np.int32),
    "Api.struct_size": (0, np.int64),
    "Api.api_version.major_version": (32, np.int32),
    "Api.api_version.minor_version": (36, np.int32),
    "Api.XLA_FFI_Error_Create": (48, POINTER),
    "Api.XLA_FFI_Error_Destroy": (64, POINTER),
    "Api.XLA_FFI_ThreadPool_Schedule": (136, POINTER),
    "Api.XLA_FFI_ThreadPool_NumThreads": (144, POINTER),
}
"""Maps each field to its offset in bytes and its dtype. Names lack their prefix `XLA_FFI_`."""

ARGUMENTS = {
    "Error_Create": ("message", "errc"),
    "Error_Destroy": ("error",),
    "ThreadPool_Schedule": ("ctx", "task", "data"),
    "ThreadPool_NumThreads": ("ctx", "num_threads"),
}
"""Lists the fields of each function's struct of arguments. They follow its size and a null pointer,
and start 8 bytes apart."""

METADATA_EXTENSION = 1
FAILED_PRECONDITION = 9


def field(struct: Value, name: str) -> Ref:
    """Returns a field of the struct at a pointer, as an array of one element."""
    offset, dtype = FIELDS[name]
    return Ref.dense(Ref.dense(struct, np.bool_, offset + 1).address(offset), dtype, 1)


def holds(struct: Value, name: str) -> Value:
    """Returns whether the struct is large enough to have this field."""
    offset, dtype = FIELDS[name]
    size = field(struct, f"{name.partition('.')[0]}.struct_size")[0]
    return size >= offset + np.dtype(dtype).itemsize
