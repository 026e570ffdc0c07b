"""Operations on vectors of int32 words that each hold four bytes."""

import functools
from collections.abc import Callable, Sequence

from rlx_jax.lowering.llvm.language.builder import machine
from rlx_jax.lowering.llvm.language.lanes import shuffle
from rlx_jax.lowering.llvm.language.values import (
    INT32,
    Value,
    call,
    constant,
    instruction,
    type_name,
)


def _view(x: Value, kind: str) -> Value:
    """Returns the same bits as a vector of integers of another width."""
    lanes = x.lanes * int(x.kind[1:]) // int(kind[1:])
    return instruction(kind, lanes, f"bitcast {x} to {type_name(kind, lanes)}")


def _has(feature: str) -> bool:
    return f"+{feature}" in machine().features.split(",")


def _widest_lanes() -> int:
    """Returns how many words the CPU's own byte instructions take at once."""
    return min(16 if _has("avx512bw") else 8 if _has("avx2") else 4, machine().lanes)


def _in_registers(f: Callable[..., Value], *vectors: Value) -> Value:
    """Applies an instruction to vectors that may be wider than a register, as they are in tests."""
    lanes = vectors[0].lanes
    if lanes <= _widest_lanes():
        return f(*vectors)
    halves = (range(lanes // 2), range(lanes // 2, lanes))
    low, high = (_in_registers(f, *(shuffle(v, v, half) for v in vectors)) for half in halves)
    return shuffle(low, high, range(lanes))


def byte(words: Value, index: int) -> Value:
    """Returns one unsigned byte of each word, in a single instruction."""
    if index in (0, 3):
        return words >> 24 if index else words & 255
    source = _view(words, "i8")
    picks = (i + index if i % 4 == 0 else source.lanes + i for i in range(source.lanes))
    return _view(shuffle(source, constant(0, "i8", source.lanes), picks), INT32)


def look_up_bytes(table: Sequence[int], words: Value) -> Value:
    """Replaces each byte, which is below 16, by its entry in a table of bytes."""

    def one_register(own: Value) -> Value:
        count = 4 * own.lanes
        entries = Value("i8", count, f"<{', '.join(f'i8 {table[i % 16]}' for i in range(count))}>")
        x86 = {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}[own.lanes]
        name = f"llvm.x86.{x86}" if machine().is_x86 else "llvm.aarch64.neon.tbl1.v16i8"
        return _view(call(name, "i8", count, entries, _view(own, "i8")), INT32)

    return _in_registers(one_register, words)


def dot_bytes(total: Value, unsigned: Value, signed: Value, *, largest: int) -> Value:
    """Adds the four products of bytes in each lane to `total`. `largest` bounds the unsigned."""
    if machine().is_x86:
        return _in_registers(functools.partial(_x86_dot, largest), total, unsigned, signed)
    for index in range(4):
        total += byte(unsigned, index) * ((byte(signed, index) ^ 128) - 128)
    return total


def _x86_dot(largest: int, total: Value, unsigned: Value, signed: Value) -> Value:
    lanes = total.lanes
    if _has("avx512vnni") or _has("avxvnni"):
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", INT32, lanes, total, unsigned, signed)
    if largest > 127:  # The sum of two products would saturate in 16 bits.
        high = _x86_dot(127, constant(0, INT32, lanes), (unsigned >> 1) & 0x7F7F7F7F, signed)
        return _x86_dot(1, total + high + high, unsigned & 0x01010101, signed)
    pairs, quads = {
        4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
        8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[lanes]
    halves = call(f"llvm.x86.{pairs}", "i16", 2 * lanes, _view(unsigned, "i8"), _view(signed, "i8"))
    return total + call(f"llvm.x86.{quads}", INT32, lanes, halves, constant(1, "i16", 2 * lanes))
