"""What stands behind each kind of the table."""

from rlx_jax.ir.kinds import OpKind

STRUCTURAL = frozenset(
    {OpKind.INPUT, OpKind.PARAM, OpKind.CONSTANT, OpKind.CUSTOM, OpKind.CUSTOM_FN}
    | {OpKind.IF, OpKind.WHILE, OpKind.SCAN, OpKind.TRANSFORM_REGION}
    | {OpKind.ELEMENTWISE_REGION, OpKind.BATCH_ELEMENTWISE_REGION}
)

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
"""JAX's function for each kind that it has. For a family, such as `binary`, it is an example."""

_FORWARDS = {
    "relu": "activation",
    "max_pool_2d": "pool",
    "max_pool_3d": "pool",
    "conv_2d": "conv",
    "softmax_cross_entropy": "softmax_cross_entropy_with_logits",
}


def forward_of(kind: OpKind) -> OpKind | None:
    """The kind that `kind` is a derivative of, if it is one."""
    name, is_derivative, _ = kind.partition("_backward")
    return OpKind(_FORWARDS.get(name, name)) if is_derivative else None


_ONLY_INTERPRETED = {("reduce", "mosaic_tpu"), ("selective_scan", "mosaic_tpu")}


def checked(kernel: str, backend: str) -> str:
    """The furthest that one of our lowerings has been checked."""
    usual = {"common": "run", "llvm": "run", "xla_cpu": "run", "cudnn": "lowered"}.get(
        backend, "compiled"
    )
    return "interpreted" if (kernel, backend) in _ONLY_INTERPRETED else usual
