"""A small language for vector kernels. Running a kernel's Python writes its LLVM IR.

    def scale_rows(program, x, factors, y):
        for row in program.tasks(len(x)):
            for columns in spans(x.shape[1]):
                y[row, columns] = x[row, columns] * factors[row]

Python's own loops and conditions are unrolled and decided while the code is written. `loop`,
`spans` and `when` are those of the generated code, and a `Variable` carries a value through them.
Every floating-point value is float32: loads widen, and stores round.
"""

from rlx_jax.lowering.llvm.language.builder import machine
from rlx_jax.lowering.llvm.language.control import Variable, block_length, blocks, loop, when
from rlx_jax.lowering.llvm.language.lanes import (
    iota,
    lane_any,
    lane_max,
    lane_sum,
    lane_sums,
    splat,
    swap_pairs,
    transpose,
)
from rlx_jax.lowering.llvm.language.maths import exp, log, rsqrt, soft_cap, sqrt, tanh
from rlx_jax.lowering.llvm.language.memory import (
    PADDING,
    Ref,
    Span,
    copy,
    copy_transposed,
    fill,
    round_to,
    spans,
    sums_over,
)
from rlx_jax.lowering.llvm.language.program import Program
from rlx_jax.lowering.llvm.language.subroutines import subroutine
from rlx_jax.lowering.llvm.language.values import (
    LOWEST,
    Index,
    Value,
    ceil_div,
    fma,
    maximum,
    minimum,
    round_up,
    where,
)

__all__ = [
    "LOWEST",
    "PADDING",
    "Index",
    "Program",
    "Ref",
    "Span",
    "Value",
    "Variable",
    "block_length",
    "blocks",
    "ceil_div",
    "copy",
    "copy_transposed",
    "exp",
    "fill",
    "fma",
    "iota",
    "lane_any",
    "lane_max",
    "lane_sum",
    "lane_sums",
    "log",
    "loop",
    "machine",
    "maximum",
    "minimum",
    "round_to",
    "round_up",
    "rsqrt",
    "soft_cap",
    "spans",
    "splat",
    "sqrt",
    "subroutine",
    "sums_over",
    "swap_pairs",
    "tanh",
    "transpose",
    "when",
    "where",
]
