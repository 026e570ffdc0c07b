"""What stands behind each kind of the capability table, and how far each backend is checked."""

from typing import NamedTuple

import rlx_jax as rlx
from rlx_jax.bench.record import Record
from rlx_jax.core.kernel import KERNELS, Kernel
from rlx_jax.ir.kinds import OpKind
from rlx_jax.policy.backends import BACKENDS


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


STRUCTURAL = frozenset(
    {OpKind.INPUT, OpKind.PARAM, OpKind.CONSTANT, OpKind.CUSTOM, OpKind.CUSTOM_FN}
    | {OpKind.IF, OpKind.WHILE, OpKind.SCAN, OpKind.TRANSFORM_REGION}
    | {OpKind.ELEMENTWISE_REGION, OpKind.BATCH_ELEMENTWISE_REGION}
)
"""These kinds describe the shape of a program, and are not functions."""

# An entry is "kind:function", or one word where the two are the same.
_IN_MODULE = {
    "lax": (
        "cast:convert_element_type stop_gradient dot_general reshape transpose "
        "narrow:dynamic_slice "
        "concat:concatenate kv_append:dynamic_update_slice expand:broadcast_in_dim reverse:rev pad "
        "slice clamp sort cumsum cumprod cummax top_k conv:conv_general_dilated "
        "conv_3d:conv_general_dilated im2col:conv_general_dilated_patches "
        "conv_transpose_2d:conv_transpose conv_transpose_3d:conv_transpose pool:reduce_window "
        "conjugate:conj scatter_nd:scatter gather_nd:gather"
    ),
    "lax.linalg": "cholesky triangular_solve svd qr eigh eigh_batch:eigh",
    "numpy": (
        "binary:add compare:less where fma:multiply matmul argsort gather:take tile trilu:tril "
        "histogram argmax argmin scatter_elements:put_along_axis gather_elements:take_along_axis"
    ),
    "numpy.linalg": "dense_solve:solve batched_dense_solve:solve det logdet:slogdet",
    "nn": "activation:gelu softmax scaled_matmul",
    "ops": "scatter_add:segment_sum",
    "random": "rng_normal:normal rng_uniform:uniform",
}
JAX_FUNCTIONS = {
    OpKind(entry.partition(":")[0]): f"jax.{module}.{entry.rpartition(':')[2]}"
    for module, entries in _IN_MODULE.items()
    for entry in entries.split()
}
"""This names JAX's function for each kind that has one, or an example for a family of them."""

_MODULES = {"rlx": rlx, "rlx.signal": rlx.signal, "rlx.spd": rlx.spd}
_VARIANTS = {OpKind.SPD_KARCHER_MEAN_WEIGHTED: OpKind.SPD_KARCHER_MEAN}
"""A call has one of these kinds if it gives the function of the other an optional array."""

_FORWARDS = {
    "relu": "activation",
    "max_pool_2d": "pool",
    "max_pool_3d": "pool",
    "conv_2d": "conv",
    "softmax_cross_entropy": "softmax_cross_entropy_with_logits",
}


def forward_of(kind: OpKind) -> OpKind | None:
    """Returns the kind that `kind` is a derivative of, if it is one."""
    name, is_derivative, _ = kind.partition("_backward")
    return OpKind(_FORWARDS.get(name, name)) if is_derivative else None


def backend_status(op: str, backend: str, record: Record) -> str:
    """Returns the furthest that one backend's lowering of an op has been checked.

    The conformance tests cover every op on each of its backends, and `tests/test_specs.py` fails
    if they do not. They run a CPU's kernels, interpret those that have an interpreter, and only
    lower the rest. The record says which went on to machine code.
    """
    if backend == "common" or BACKENDS[backend].platform == "cpu":
        return "run"
    if record.devices(op, backend):
        return "compiled"
    return "interpreted" if BACKENDS[backend].interpreted_as else "lowered"


def _kind_status(kind: OpKind, record: Record) -> tuple[str, str]:
    for name, kernel in KERNELS.items():
        if kernel.kind == _VARIANTS.get(kind, kind):
            backends = ("common", *kernel.backends())
            statuses = [f"{b} ({backend_status(name, b, record)})" for b in backends]
            module = next(
                (key for key, own in _MODULES.items() if name in own.__all__), "rlx.quant"
            )
            return "rlx kernel", f"{module}.{name}: {', '.join(statuses)}"
    if kind in JAX_FUNCTIONS:
        return "JAX's own", JAX_FUNCTIONS[kind]
    if forward := forward_of(kind):
        return "derivative", f"of {forward}"
    return "structural" if kind in STRUCTURAL else "classified only", "-"


def kinds_table() -> Table:
    """Returns the flags and the status of every kind."""
    record = Record.load()
    rows = [
        [
            kind.value,
            ", ".join(str(flag.name) for flag in kind.caps) or "-",
            *_kind_status(kind, record),
        ]
        for kind in OpKind
    ]
    return Table(["kind", "flags", "status", "detail"], rows)


def kernels_table() -> Table:
    """Returns the passes that each backend has for each kernel. "yes" stands for both."""

    def roles(kernel: Kernel, backend: str) -> str:
        own = [role for role in ("forward", "backward") if backend in kernel.backends(role)]
        return "yes" if len(own) == 2 else "".join(own) or "-"

    rows = [
        [name, "yes", *(roles(kernel, backend) for backend in BACKENDS)]
        for name, kernel in sorted(KERNELS.items())
    ]
    return Table(["kernel", "common", *BACKENDS], rows)
