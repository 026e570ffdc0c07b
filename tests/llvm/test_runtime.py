"""Machine code in the user's process: XLA's ABI, threads, other processes, and falling back."""

import ctypes
import dataclasses
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import llvmlite
import numpy as np
import pytest
import references
from guarded import LAUNCH, FakeXla, needs_llvm
from support import (
    assert_close,
    backends_used,
    like,
    normal,
    on_backend,
    param,
    widen,
    with_gradients,
)

import rlx_jax as rlx
from rlx_jax.bench.specs import DIFFERENTIABLE, SPECS
from rlx_jax.lowering.llvm import machine
from rlx_jax.lowering.llvm.language import Span
from rlx_jax.lowering.llvm.language.subroutines import subroutines_in
from rlx_jax.lowering.llvm.runtime import abi, compiler, launch, scheduler
from rlx_jax.policy import llvm_support

pytestmark = needs_llvm


def header_structs():
    """Each struct of the header that has fields, laid out by `ctypes`."""
    text = re.sub(r"//.*", "", llvm_support.ffi_header().read_text())
    text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)
    types = dict.fromkeys(("size_t", "int64_t"), ctypes.c_int64)
    enums = re.findall(r"typedef enum \{[^}]*\} (\w+);", text)
    words = re.findall(r"typedef uint32_t (\w+);", text)
    types |= dict.fromkeys(("int", "int32_t", *enums, *words), ctypes.c_int32)
    for name, body in re.findall(r"struct (\w+) \{([^}]*)\}", text):
        fields = [
            (
                re.findall(r"\w+", line)[-1],
                ctypes.c_void_p if "*" in line else types[line.split()[0]],
            )
            for line in body.split(";")[:-1]
        ]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types


def test_the_offsets_are_those_of_jaxlibs_header():
    structs = header_structs()
    for path, (offset, dtype) in abi.FIELDS.items():
        name, *fields = path.split(".")
        kind, found = structs[f"XLA_FFI_{name}"], 0
        for field in fields:
            found, kind = found + getattr(kind, field).offset, dict(kind._fields_)[field]
        assert (offset, np.dtype(dtype).itemsize) == (found, ctypes.sizeof(kind)), path
    for name, fields in abi.ARGUMENTS.items():
        struct = structs[f"XLA_FFI_{name}_Args"]
        found = [(field, getattr(struct, field).offset) for field, _ in struct._fields_[2:]]
        assert found == [(field, 16 + 8 * index) for index, field in enumerate(fields)]
    text = llvm_support.ffi_header().read_text()
    assert f"XLA_FFI_Extension_Metadata = {abi.METADATA_EXTENSION}," in text
    assert f"XLA_FFI_Error_Code_FAILED_PRECONDITION = {abi.FAILED_PRECONDITION}," in text


def kernels_of(f, *args):
    """The kernels that lowering `f` asks for, which are not compiled."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            launch, "compile_kernel", lambda kernel: (found.append(kernel) or "unused", [])
        )
        jax.jit(lambda *args: f(*args)).lower(*args)
    return found


def _double(program, x, y):
    for row in program.tasks(len(x)):
        y[row, Span.of(0, 3)] = 2 * x[row, Span.of(0, 3)]


def call_directly(xla, **options):
    x, y = normal(50, 3), np.zeros((50, 3), "f4")
    run = lambda x: launch.launch_kernel(LAUNCH, _double, [x], [launch.like(x)], work=2**40)  # noqa: E731
    kernel = dataclasses.replace(kernels_of(run, x)[0], cores=4)
    return xla.call(launch.compile_kernel(kernel)[0], [x], [y], **options), x, y


@pytest.mark.parametrize("claims_threads", [False, True])
def test_the_caller_does_all_the_work_if_no_thread_comes(claims_threads):
    succeeded, x, y = call_directly(xla := FakeXla(), claims_threads=claims_threads)
    assert succeeded
    assert (xla.failures, xla.open_errors) == (3 if claims_threads else 1, 0)
    np.testing.assert_array_equal(y, 2 * x)


@pytest.mark.parametrize(
    "changes",
    [
        {"Api": {"api_version.minor_version": 99}},
        {"Api": {"struct_size": 144}},
        {"CallFrame": {"struct_size": 112}},
        {"CallFrame": {"rets.size": 0}},
    ],
)
def test_a_frame_that_is_not_as_expected_is_refused(changes):
    succeeded, _, y = call_directly(xla := FakeXla(**changes))
    assert not succeeded
    assert not y.any()
    assert "Reinstall jaxlib" in xla.messages[0]


STEP = """
import jax, jax.numpy as jnp, numpy as np, rlx_jax as rlx

def loss(x, w):
    heads = rlx.layer_norm(x, w[0], w[1]).reshape(1, -1, 2, 96)
    y = rlx.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)
    return rlx.linear_cross_entropy(jax.nn.gelu(y @ w), w, jnp.arange(len(x)) % 192).sum()

step = jax.jit(jax.value_and_grad(rlx.fuse(loss), (0, 1)))
random = np.random.default_rng(0)
args = random.standard_normal((700, 192), "f4"), random.standard_normal((192, 192), "f4") / 14

def bits():
    return b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(step(*args)[1]))
"""


def test_many_threads_get_the_same_bits():
    exec(STEP, names := {})
    assert {backend for _, backend in backends_used(names["step"], *names["args"])} == {"llvm"}
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: names["bits"](), range(48)))) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores cannot be taken away")
def test_a_second_process_hits_the_cache_and_one_core_gives_the_same_bits(tmp_path):
    script = f"""
import hashlib, os, sys
if sys.argv[1] == "one core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
{STEP}
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
print(hashlib.sha256(bits()).hexdigest(), events.count("cache_hits"), events.count("cache_misses"))
"""
    settings = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second, alone = (
        subprocess.check_output(
            [sys.executable, "-c", script, mode], env=settings, timeout=300
        ).split()
        for mode in ("", "", "one core")
    )
    assert first[1:] + second[1:] == [b"0", b"1", b"1", b"0"]
    assert first[0] == second[0] == alone[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc what is allocated")
def test_memory_does_not_grow_over_10000_calls():
    class Usage(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t * 3))

    usage, x = ctypes.CDLL(None).mallinfo2, jnp.asarray(normal(300, 512))
    usage.restype = Usage
    f = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: rlx.rms_norm(x), x))

    def after(calls):
        for _ in range(calls // 100):
            f(x).block_until_ready()
        gc.collect()
        return usage().in_use[0], len(compiler.handlers)

    before, later = after(1000), after(10_000)
    assert later[0] - before[0] < 500_000  # A job that leaked would make it 2 MB.
    assert later[1] == before[1]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch: patch.setitem(sys.modules, "llvmlite", None), "pip install llvmlite"),
        (lambda patch: patch.setattr(llvmlite, "__version__", "0.43.0"), "this is 0.43.0"),
        (lambda patch: patch.setattr(llvm_support, "ffi_version", lambda: (0, 99)), "version 0.99"),
        (lambda patch: patch.setattr(sys, "platform", "win32"), "needs Linux or macOS"),
    ],
)
def test_where_it_cannot_run_the_call_falls_back_and_says_why(spoil, reason, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        spoil(patch)
        found = llvm_support.unavailable_reason.__wrapped__()
    monkeypatch.setattr(llvm_support, "unavailable_reason", lambda: found)
    x, f = normal(3, 70), jax.jit(lambda x: rlx.rms_norm(x))
    (entry,) = rlx.explain(f, x)
    assert entry.backend == "xla_cpu"
    assert reason in entry.reason
    assert "rlx_llvm" not in f.lower(x).as_text()
    assert_close(f(x), references.rms_norm(widen(x)))


@pytest.mark.parametrize("policy", ["prefer_native", "force_native"])
def test_an_export_gets_none_of_it(policy, capsys, monkeypatch):
    monkeypatch.setenv("RLX_DISPATCH_REPORT", "1")
    x, f = normal(3, 70), jax.jit(lambda x: rlx.rms_norm(x))
    with rlx.dispatch(policy):
        assert "rlx_llvm" in f.lower(x).as_text()
        exported = jax.export.export(f)(x)
    assert "rlx_llvm" not in exported.mlir_module()
    assert_close(exported.call(x), references.rms_norm(widen(x)))
    with rlx.dispatch(policy, exportable=True):
        (entry,) = rlx.explain(f, x)
        assert "rlx_llvm" not in f.lower(x).as_text()
    assert "exists only in this process" in entry.reason
    assert entry.reason in capsys.readouterr().err


NEON = machine.Machine(4, 32, "aarch64-unknown-linux-gnu", "generic", "+neon")
NATIVES = [kind for kind, spec in DIFFERENTIABLE.items() if "llvm" in spec.kernel.backends()]


@pytest.mark.parametrize("kind", [param(k, extended=k != "layer_norm") for k in NATIVES])
def test_kernels_compile_for_arm_and_call_no_library(kind):
    ours, operands = (
        SPECS[kind].functions("small")[0],
        SPECS[kind].cases["small"].operands("float16"),
    )
    with on_backend("llvm"), machine.generating_for(NEON):
        kernels = kernels_of(with_gradients(ours), like(jax.eval_shape(ours, *operands)), *operands)
    assert len(kernels) >= 1 + ("llvm" in SPECS[kind].kernel.backends("backward"))
    allowed = {scheduler.RUN, "rlx_wait", "malloc", "free", "sched_yield", "work"}
    texts = [launch.generate(kernel)[0] for kernel in kernels]
    shared = subroutines_in("\n".join(texts))
    allowed |= shared.keys()
    for text in (scheduler.module_text(NEON), *texts, *shared.values()):
        with compiler.optimize(text, NEON) as (module, target):
            assembly = target.emit_assembly(module)
        called = re.findall(r"\bbl\s+(\w+)|:got:(\w+)|:abs_g0_nc:([a-z_]\w+)", assembly)
        assert set(map("".join, called)) <= allowed | {"task", "help"}
        assert ".4s" in assembly or "fpcr" in assembly.lower()
