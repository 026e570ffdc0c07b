"""Pieces of code that are compiled once, and called by every kernel that has them.

A model may have dozens of matmuls and convolutions of different shapes. Their inner loops are the
same, and are what LLVM spends longest on.
"""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

import jax

from rlx_jax.lowering.llvm.language.builder import Builder, builder, machine
from rlx_jax.lowering.llvm.language.memory import Ref
from rlx_jax.lowering.llvm.language.values import INT64, POINTER, Value, as_value, call
from rlx_jax.lowering.llvm.machine import Machine

P = ParamSpec("P")

_NAME = re.compile(r"@(rlx_shared_\w+)")
_texts: dict[str, str] = {}
"""The module of each subroutine, by its name, which is a hash of that module."""


@dataclasses.dataclass(frozen=True)
class _Parameter:
    """Stands for an argument that is known only when the subroutine runs."""

    kind: str
    like: tuple[Any, ...] | None = None
    """For a `Ref`, its dtype and strides, with None for a stride that is passed too."""


def subroutine(body: Callable[P, None]) -> Callable[P, None]:
    """Makes a function generate a call to shared code, and not a copy of its body.

    Integers, scalar `Value`s and `Ref`s, or lists of them, are passed when it runs. The body
    sees no shape of a `Ref`, and may use the stride of its first axis only by indexing. Any other
    argument must be hashable, and each value of it gets code of its own.
    """

    @functools.wraps(body)
    def generate_call(*args: P.args, **kwargs: P.kwargs) -> None:
        leaves, structure = jax.tree.flatten((args, kwargs))
        parameters, arguments = zip(*map(_as_parameter, leaves), strict=True)
        name = _define(body, structure, parameters, machine())
        call(name, "void", 1, *itertools.chain(*arguments))

    return generate_call


def _as_parameter(leaf: Hashable) -> tuple[Hashable, list[Value]]:
    """Returns what the code depends on, and what is passed to it."""
    if isinstance(leaf, Ref):
        pitch = [as_value(leaf.strides[0])] * (leaf.strides[0] > 1)
        strides = None if pitch else leaf.strides[0], *leaf.strides[1:]
        return _Parameter(POINTER, (leaf.dtype, strides)), [leaf.pointer, *pitch]
    if isinstance(leaf, Value) or type(leaf) is int:
        return _Parameter(as_value(leaf).kind), [as_value(leaf)]
    return leaf, []


@functools.cache
def _define(
    body: Callable[..., None], structure: Any, parameters: tuple[Hashable, ...], target: Machine
) -> str:
    """Writes a subroutine's module, and returns its name."""
    received: list[Value] = []

    def receive(kind: str) -> Value:
        received.append(Value(kind, 1, f"%argument{len(received)}"))
        return received[-1]

    def stand_in(parameter: Hashable) -> object:
        if not isinstance(parameter, _Parameter):
            return parameter
        value = receive(parameter.kind)
        if parameter.like is None:
            return value
        dtype, strides = parameter.like
        strides = tuple(receive(INT64) if stride is None else stride for stride in strides)
        return Ref(value, dtype, (0,) * len(strides), strides)  # pyright: ignore[reportArgumentType]

    args, kwargs = structure.unflatten(map(stand_in, parameters))
    module = Builder(target)
    with module.function(f"void @own_name({', '.join(map(str, received))})"):
        body(*args, **kwargs)
        builder().emit("ret void")
    digest = hashlib.sha256(f"{target.cpu} {target.features} {module.text()}".encode()).hexdigest()
    name = f"rlx_shared_{body.__name__.strip('_')}_{digest[:20]}"
    _texts[name] = module.text().replace("@own_name", f"@{name}")
    return name


def subroutines_in(text: str) -> dict[str, str]:
    """Returns the module of each subroutine that a kernel calls. They call no others."""
    return {name: _texts[name] for name in _NAME.findall(text)}
