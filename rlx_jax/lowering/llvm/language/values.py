"""Scalars and vectors of the generated code, with Python's operators.

A Python number takes the type of the value beside it, and a scalar is broadcast to a vector.
Nothing is reassociated or contracted, so one expression gives the same bits wherever it stands.
"""

import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rlx_jax.lowering.llvm.language.builder import builder

FLOAT, BOOL, INT32, INT64, POINTER = "float", "i1", "i32", "i64", "ptr"
LOWEST = float(np.finfo(np.float32).min)
"""A running maximum starts here. Were it -inf, subtracting it from -inf would give NaN."""

Index: TypeAlias = "int | Value"
"""An index or a count is known either while the code is written, or only when it runs."""
Operand: TypeAlias = "float | Value"


def _operator(integer: str, real: str = "", *, swap: bool = False) -> Callable[..., "Value"]:
    """Returns a method that emits the opcode `integer`, or `real` for floats."""

    def apply(self: "Value", other: Operand) -> "Value":
        a, b = unify(other, self) if swap else unify(self, other)
        opcode = real if a.kind == FLOAT else integer
        return instruction(BOOL if "cmp" in opcode else a.kind, a.lanes, f"{opcode} {a}, {b.name}")

    return apply


class Value:
    """An SSA value. `kind` is LLVM's name for the type of one lane, and a scalar has one lane."""

    def __init__(self, kind: str, lanes: int, name: str) -> None:
        self.kind, self.lanes, self.name = kind, lanes, name

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known yet. Use `when` or `where`.")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    # These are for counts and indices, which are never negative.
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __rfloordiv__, __rmod__ = _operator("udiv", swap=True), _operator("urem", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__, __lshift__, __rshift__ = _operator("xor"), _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    # These are methods, so that `==` and hashing still compare the Python objects.
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def __neg__(self) -> "Value":
        return instruction(FLOAT, self.lanes, f"fneg {self}") if self.kind == FLOAT else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.kind == FLOAT else maximum(self, -self)

    def cast(self, opcode: str, kind: str) -> "Value":
        """Applies one of LLVM's conversions, such as "sitofp" or "bitcast", to each lane."""
        return instruction(kind, self.lanes, f"{opcode} {self} to {type_name(kind, self.lanes)}")


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def mangle(kind: str, lanes: int) -> str:
    """Returns a type as the names of LLVM's intrinsics spell it."""
    return f"v{lanes}" * (lanes > 1) + {FLOAT: "f32", "half": "f16"}.get(kind, kind)


def instruction(kind: str, lanes: int, text: str) -> Value:
    """Emits an instruction that has a result."""
    name = f"%{builder().fresh()}"
    builder().emit(f"{name} = {text}")
    return Value(kind, lanes, name)


def constant(number: float, kind: str, lanes: int = 1) -> Value:
    if kind == FLOAT:  # LLVM writes a float as the bits of the double that equals it.
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", np.float32(number)).hex()
    else:
        text = str(bool(number)).lower() if kind == BOOL else str(int(number))
    return Value(kind, lanes, text if lanes == 1 else f"splat ({kind} {text})")


def as_value(x: Operand) -> Value:
    """Returns `x` as a `Value`. A Python int becomes an int64, and a float a float32."""
    if isinstance(x, Value):
        return x
    return constant(x, BOOL if isinstance(x, bool) else FLOAT if isinstance(x, float) else INT64)


def convert(x: Operand, kind: str, lanes: int) -> Value:
    """Converts `x` to a type. Only the width of an integer and the number of lanes can change."""
    if not isinstance(x, Value):
        return constant(x, kind, lanes)
    if x.kind != kind:
        x = x.cast("trunc" if kind == INT32 else "sext", kind)
    if x.lanes == lanes:
        return x
    whole = type_name(kind, lanes)
    first = instruction(kind, lanes, f"insertelement {whole} poison, {x}, i32 0")
    text = f"shufflevector {first}, {whole} poison, <{lanes} x i32> zeroinitializer"
    return instruction(kind, lanes, text)


def unify(*operands: Operand, lanes: int = 1) -> list[Value]:
    """Converts the operands to one type: that of the vectors among them, or the widest scalar's."""
    values = [x for x in operands if isinstance(x, Value)] or [as_value(operands[0])]
    leader = max(values, key=lambda x: (x.lanes, x.kind == INT64))
    return [convert(x, leader.kind, max(leader.lanes, lanes)) for x in operands]


def call(name: str, kind: str, lanes: int, *args: Value) -> Value:
    """Calls an intrinsic or a C function, whose `kind` may be "void"."""
    result = type_name(kind, lanes)
    builder().define(f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
    return call_pointer(f"@{name}", kind, lanes, *args)


def call_pointer(callee: str, kind: str, lanes: int, *args: Value) -> Value:
    """Calls a function that needs no declaration."""
    text = f"call {type_name(kind, lanes)} {callee}({', '.join(map(str, args))})"
    if kind != "void":
        return instruction(kind, lanes, text)
    builder().emit(text)
    return Value(kind, 1, "")


def intrinsic(name: str, *operands: Operand) -> Value:
    """Calls an intrinsic whose operands and result all have one type."""
    first, *_ = args = unify(*operands)
    return call(f"llvm.{name}.{mangle(first.kind, first.lanes)}", first.kind, first.lanes, *args)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """Returns `a · b + c`, rounded once."""
    return intrinsic("fma", a, b, c)


def where(condition: Value | bool, a: Operand, b: Operand) -> Value:
    condition = as_value(condition)
    a, b = unify(a, b, lanes=condition.lanes)
    return instruction(a.kind, a.lanes, f"select {condition}, {a}, {b}")


def maximum(a: Operand, b: Operand) -> Any:
    """Returns the larger, or `b` if either is NaN, which takes one instruction on x86.

    Two Python numbers give a Python number, and anything else gives a `Value`.
    """
    if not isinstance(a, Value) and not isinstance(b, Value):
        return max(a, b)
    a, b = unify(a, b)
    return where(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Any:
    """Returns the smaller, or `b` if either is NaN. Two Python numbers give a Python number."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        return min(a, b)
    a, b = unify(a, b)
    return where(a < b, a, b)


def ceil_div(count: Index, size: int) -> Any:
    """Divides and rounds up. A Python int gives an int, and a `Value` gives a `Value`."""
    return (count + (size - 1)) // size


def round_up(count: Index, multiple: int) -> Any:
    """Rounds up to a multiple. A Python int gives an int, and a `Value` gives a `Value`."""
    return ceil_div(count, multiple) * multiple
