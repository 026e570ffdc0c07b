"""Classifies jaxpr equations: which `OpKind` each one is, and so which capabilities it has."""

from collections.abc import Callable
from typing import Literal

from jax.extend.core import JaxprEqn, Primitive

from rlx_jax.ir.kinds import OpCaps, OpKind
from rlx_jax.ir.shapes import Atom, aval_of

Role = Literal["forward", "backward", "tangent"]
"""Which of a kernel's three primitives a call binds: the op itself, its VJP or its JVP."""


class KernelPrimitive(Primitive):
    """One of a logical kernel's primitives. Derivatives carry their forward's kind."""

    multiple_results = True

    def __init__(self, kind: OpKind, role: Role, kernel_caps: Callable[[], OpCaps]) -> None:
        super().__init__(f"rlx_{kind}" if role == "forward" else f"rlx_{kind}_{role}")
        self.kind, self._kernel_caps = kind, kernel_caps
        self.role: Role = role

    @property
    def caps(self) -> OpCaps:
        """The kernel's row of the table. It is read anew each time, so no copy can go stale."""
        if self.role == "forward":
            return self._kernel_caps()
        # A derivative has other operands and results, so only what forbids a rewrite carries over.
        return self._kernel_caps() & (OpCaps.FUSION_BOUNDARY | OpCaps.NONDETERMINISTIC)


# Primitives go by name: many have no public object, and some exist in only some JAX versions.
_CALLS = "jit pjit closed_call core_call eval_jaxpr checkpoint remat remat2 shard_map"
_ANNOTATIONS = (
    "name copy device_put reshard sharding_constraint layout_constraint optimization_barrier "
    "pvary pcast rlx_forbid_derivative"
)
_TRANSPARENT = frozenset(f"{_CALLS} {_ANNOTATIONS}".split())

_PRIMITIVES = {
    OpKind.CONSTANT: "iota",
    OpKind.ACTIVATION: (
        "logistic tanh exp exp2 expm1 log log2 log1p sqrt rsqrt cbrt square neg abs not sin cos "
        "tan asin acos atan sinh cosh asinh acosh atanh round floor ceil sign erf erfc erf_inv "
        "is_finite one_minus_square polynomial"
    ),
    OpKind.CAST: "convert_element_type",
    OpKind.STOP_GRADIENT: "stop_gradient",
    OpKind.BINARY: (
        "add add_any sub mul div max min pow integer_pow rem and or xor shift_left "
        "shift_right_arithmetic shift_right_logical atan2"
    ),
    OpKind.COMPARE: "eq ne lt le gt ge",
    OpKind.WHERE: "select_n",
    OpKind.FMA: "fma",
    OpKind.CLAMP: "clamp",
    OpKind.CONJUGATE: "conj",
    OpKind.RESHAPE: "reshape squeeze",
    OpKind.TRANSPOSE: "transpose",
    OpKind.NARROW: "dynamic_slice split unstack",
    OpKind.CONCAT: "concatenate stack",
    OpKind.KV_APPEND: "dynamic_update_slice",
    OpKind.EXPAND: "broadcast_in_dim",
    OpKind.REVERSE: "rev",
    OpKind.PAD: "pad",
    OpKind.TILE: "tile",
    OpKind.REDUCE: "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or",
    OpKind.SORT: "sort",
    OpKind.CUMSUM: "cumsum",
    OpKind.CUMPROD: "cumprod",
    OpKind.CUMMAX: "cummax",
    OpKind.ARGMAX: "argmax",
    OpKind.ARGMIN: "argmin",
    OpKind.TOP_K: "top_k",
    OpKind.RNG_UNIFORM: "random_bits rng_uniform rng_bit_generator",
    OpKind.POOL: "reduce_window reduce_window_max reduce_window_min reduce_window_sum",
    OpKind.GROUPED_MATMUL: "ragged_dot_general",
    OpKind.SCALED_MATMUL: "scaled_dot",
    OpKind.CHOLESKY: "cholesky",
    OpKind.TRIANGULAR_SOLVE: "triangular_solve",
    OpKind.SVD: "svd",
    OpKind.QR: "qr",
    OpKind.FFT: "fft",
    OpKind.IF: "cond",
    OpKind.WHILE: "while",
    OpKind.SCAN: "scan",
    OpKind.CUSTOM_FN: "custom_jvp_call custom_vjp_call",
}
_BY_NAME = {name: kind for kind, names in _PRIMITIVES.items() for name in names.split()}


def _rank(atom: Atom) -> int:
    return aval_of(atom).ndim


def _dot(eqn: JaxprEqn) -> OpKind:
    """Returns MATMUL for `[*batch, ..., k] @ [*batch, k, ...]`, and else DOT_GENERAL."""
    (left, right), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    leading = tuple(range(len(left_batch)))
    is_matmul = (
        tuple(left_batch) == tuple(right_batch) == leading
        and tuple(left) == (_rank(eqn.invars[0]) - 1,)
        and tuple(right) == (len(leading),)
    )
    return OpKind.MATMUL if is_matmul else OpKind.DOT_GENERAL


def _conv(eqn: JaxprEqn) -> OpKind:
    # JAX writes a strided transposed convolution as a convolution of a dilated input.
    transposed = any(step > 1 for step in eqn.params["lhs_dilation"])
    if len(eqn.params["window_strides"]) == 3:
        return OpKind.CONV_TRANSPOSE_3D if transposed else OpKind.CONV_3D
    return OpKind.CONV_TRANSPOSE_2D if transposed else OpKind.CONV


def _gather(eqn: JaxprEqn) -> OpKind:
    numbers = eqn.params["dimension_numbers"]
    # This is the form that `take_along_axis` takes: one index for each element of the result.
    if numbers.operand_batching_dims and not numbers.offset_dims:
        return OpKind.GATHER_ELEMENTS
    return OpKind.GATHER_ND if len(numbers.start_index_map) > 1 else OpKind.GATHER


def _scatter(eqn: JaxprEqn) -> OpKind:
    numbers = eqn.params["dimension_numbers"]
    if numbers.operand_batching_dims and not numbers.update_window_dims:
        return OpKind.SCATTER_ELEMENTS
    if eqn.primitive.name == "scatter-add" and len(numbers.scatter_dims_to_operand_dims) == 1:
        return OpKind.SCATTER_ADD
    return OpKind.SCATTER_ND


def _slice(eqn: JaxprEqn) -> OpKind:
    return OpKind.SLICE if any(step != 1 for step in eqn.params["strides"] or ()) else OpKind.NARROW


def _solve(eqn: JaxprEqn) -> OpKind:
    batched = any(_rank(operand) > 2 for operand in eqn.invars)
    return OpKind.BATCHED_DENSE_SOLVE if batched else OpKind.DENSE_SOLVE


def _eigh(eqn: JaxprEqn) -> OpKind:
    return OpKind.EIGH_BATCH if _rank(eqn.invars[0]) > 2 else OpKind.EIGH


def _pool_backward(eqn: JaxprEqn) -> OpKind:
    pooled = sum(size > 1 for size in eqn.params["window_dimensions"])
    return OpKind.MAX_POOL_3D_BACKWARD if pooled == 3 else OpKind.MAX_POOL_2D_BACKWARD


_BY_PARAMETERS: dict[str, Callable[[JaxprEqn], OpKind]] = {
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "gather": _gather,
    "slice": _slice,
    "lu": _solve,
    "custom_linear_solve": _solve,
    "eigh": _eigh,
    "select_and_scatter_add": _pool_backward,
    **{f"scatter{op}": _scatter for op in ("", "-add", "-sub", "-mul", "-min", "-max")},
}


def kind_of(eqn: JaxprEqn) -> OpKind | None:
    """Returns an equation's kind, or None for a transparent one, which computes nothing itself.

    Calls (`jit`, `remat`, `shard_map`) and annotations are transparent. A primitive that the table
    does not know is `CUSTOM`: opaque, and with no capabilities.
    """
    if isinstance(eqn.primitive, KernelPrimitive):
        return eqn.primitive.kind
    name = eqn.primitive.name
    if name in _TRANSPARENT:
        return None
    if name in _BY_PARAMETERS:
        return _BY_PARAMETERS[name](eqn)
    return _BY_NAME.get(name, OpKind.CUSTOM)


def caps_of(eqn: JaxprEqn) -> OpCaps:
    """Returns an equation's row of the table. A custom op has the row that it registered."""
    if isinstance(eqn.primitive, KernelPrimitive):
        return eqn.primitive.caps
    kind = kind_of(eqn)
    return OpCaps.NONE if kind is None else kind.caps
