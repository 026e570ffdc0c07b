"""Kernels that only the passes make, each around a chain of the user's own steps."""

from collections.abc import Callable
from typing import Any

from jax import Array

from rlx_jax.ir.kinds import OpKind
from rlx_jax.lowering.common.chains import Chain
from rlx_jax.lowering.common.epilogue import FINISHED
from rlx_jax.lowering.common.row_norm import RowNorm
from rlx_jax.primitives.declaration import Declaration
from rlx_jax.primitives.factory import define
from rlx_jax.primitives.norm_variants import plain_norm
from rlx_jax.primitives.norms import LAYER_NORM, RMS_NORM


def _finished_signature(*, spec: RowNorm, chain: Chain, vectors: tuple[bool, ...]) -> str:
    sides = "".join(", features" if is_vector else ", ... features" for is_vector in vectors)
    return f"... features, features, features{sides} -> ... features | ...{', ...' * spec.center}"


def _norm_then_chain(*operands: Any, spec: RowNorm, chain: Chain, **_: Any) -> Array:
    return chain(plain_norm(*operands[:3], spec=spec), *operands[3:])


def _define_finished(norm: Declaration) -> Callable[..., Array]:
    kernel = Declaration(
        norm.kind,
        _finished_signature,
        FINISHED.forward,
        FINISHED.backward,
        dict.fromkeys(norm.natives, "row_norm:FINISHED"),
        backward_kinds=norm.backward_kinds,
        decomposed=_norm_then_chain,
    )
    return define(kernel, listed=False)


_finished_rms_norm, _finished_layer_norm = map(_define_finished, (RMS_NORM, LAYER_NORM))


def finished_norm(*operands: Any, spec: RowNorm, chain: Chain) -> Array:
    """`chain(norm(x, scale, bias), *sides)`. A side is a vector, or has the shape of `x`."""
    kernel = _finished_layer_norm if spec.center else _finished_rms_norm
    vectors = tuple(side.ndim == 1 for side in operands[3:])
    return kernel(*operands, spec=spec, chain=chain, vectors=vectors)


def _run(*inputs: Array, chain: Chain, dims: str) -> Array:
    return chain(*inputs)


def _define_region(kind: OpKind) -> Callable[..., Array]:
    """A region takes its `chain`, and its signature as `dims`."""
    return define(Declaration(kind, lambda chain, dims: dims, _run), listed=False)


elementwise_region = _define_region(OpKind.ELEMENTWISE_REGION)
transform_region = _define_region(OpKind.TRANSFORM_REGION)
