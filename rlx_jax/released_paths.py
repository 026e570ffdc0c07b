"""Keeps alive the import paths that users' pickles name.

A pickle of an accelerated model names the functions that rebuild its class, and any function of
ours that the model holds as an attribute. `tests/test_released_pickles.py` opens such pickles.

The functions `_subclass`, `_memory_saving_subclass`, `_unfused_subclass` and `_replacement` in
`nnx`, `linen` and `third_party`, and the layer classes, are named too. If one of them moves, add
its module here.
"""

import functools
import importlib
import sys
import types

_MOVED = {
    "_accelerate": "api.accelerate",
    "_compile": "api.fuse",
    "_layers": "flax_common",
    "_layers.pickling": "flax_common.pickling",
    "_tuning": "tuning",
    "_tuning.tune": "tuning.tune",
    "passes.legalization": "passes.legalize.check",
    "primitives.custom.declaration": "primitives.custom.kernel",
    "primitives.products": "primitives.matmuls",
}


def _find(path: str, name: str) -> object:
    if name.startswith("__"):  # Tools that scan `sys.modules` ask for these, and import nothing.
        raise AttributeError(name)
    return getattr(importlib.import_module(f"rlx_jax.{path}"), name)


def install() -> None:
    """Puts a module under each old path, which looks its names up under the new one."""
    for old, new in _MOVED.items():
        module = sys.modules[f"rlx_jax.{old}"] = types.ModuleType(f"rlx_jax.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, new)
