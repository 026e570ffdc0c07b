"""Compiles a module's text to machine code, and registers that with XLA."""

import contextlib
import ctypes
import functools
import hashlib
import threading
from collections.abc import Iterator

import jax
import llvmlite.binding as llvm

from rlx_jax.lowering.llvm.language.subroutines import subroutines_in
from rlx_jax.lowering.llvm.machine import Machine, host
from rlx_jax.lowering.llvm.runtime import scheduler

HANDLER = "rlx_handler"
"""What a module calls its entry point. It is renamed when the module is loaded."""

_lock = threading.Lock()
handlers: dict[str, int] = {}
"""Maps each registered target to its address. Code is never unloaded: an executable may call it."""
_subroutines: set[str] = set()


def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)


@contextlib.contextmanager
def optimize(text: str, machine: Machine) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    """Parses and optimises a module. It yields that, and the target that generates its code."""
    with (
        _target_machine(machine) as target,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        # Kernels are vectorised and unrolled as they are written, so a few passes are enough.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        yield module, target


def _load(engine: llvm.ExecutionEngine, text: str, machine: Machine) -> None:
    with optimize(text, machine) as (module, target):
        engine.add_object_file(llvm.ObjectFileRef.from_data(target.emit_object(module)))
    engine.finalize_object()


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()))


def register(label: str, text: str, machine: Machine) -> str:
    """Makes a module's handler an FFI target, and returns the target's name.

    The name depends on the text alone. So layers of one shape share their code, and a program in
    JAX's persistent cache finds its kernels again, since each process lowers before it looks there.
    """
    digest = hashlib.sha256(f"{machine.cpu} {machine.features} {text}".encode()).hexdigest()
    name = f"rlx_llvm_{label}_{digest[:20]}"
    with _lock:
        if name not in handlers:
            # Every kernel calls the scheduler, so that is loaded once, before the first of them.
            if not handlers:
                _load(_engine(), scheduler.module_text(host()), host())
            for shared, module in subroutines_in(text).items():
                if shared not in _subroutines:
                    _load(_engine(), module, machine)
                    _subroutines.add(shared)
            _load(_engine(), text.replace(f"@{HANDLER}", f"@{name}"), machine)
            address = _engine().get_function_address(name)
            capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
            handlers[name] = address
    return name
