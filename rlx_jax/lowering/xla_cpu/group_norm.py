"""Group norm whose sums over pixels read the image once."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.group_norm import PlainPasses, Terms, flatten
from rlx_jax.lowering.contract import Launch
from rlx_jax.lowering.xla_cpu.chunks import in_chunks


class _Passes(PlainPasses):
    def __init__(self, launch: Launch) -> None:
        self.target = launch.target

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Sequence[Array]:
        flat_images, flat_vectors = flatten(images, vectors)

        def totals(*pieces: Array) -> tuple[list[Array], None]:
            terms = f(*(piece.astype(vectors[0].dtype) for piece in pieces), *flat_vectors)
            return [term.sum(1).reshape(vectors[0].shape) for term in terms], None

        return in_chunks(totals, flat_images, 1, self.target)[0]


def forward(launch: Launch, *operands: Any, **attrs: Any) -> Any:
    return group_norm.forward_with(_Passes(launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Any:
    return group_norm.backward_with(_Passes(launch), *inputs, **attrs)
