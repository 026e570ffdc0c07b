"""Group norm whose sums over pixels write nothing of the image's size."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.group_norm import Formula, GroupNorm, PlainPasses, Terms, flatten
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.xla_cpu.fusion import disguise, precompute


class _Passes(PlainPasses):
    """The common passes, arranged so that XLA:CPU makes one loop of each sum and each map."""

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        flat_images, lines = flatten(images, vectors)
        sums = []
        # Each sum evaluates `f` on its own copy of the vectors, so the two share no large term.
        for index in range(2):
            lines = [disguise(line) for line in lines]
            terms = f(*(image.astype(jnp.float32) for image in flat_images), *lines)
            sums.append(terms[index].sum(1))
        return jnp.stack(sums).reshape(2, *vectors[0].shape)[..., None, :]

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        # Fused into the loop, the arithmetic on groups would stop it from being vectorised.
        return super().map(f, images, [precompute(vector) for vector in vectors], dtype)


def forward(
    launch: Launch, x: Array, scale: Array | None, bias: Array | None, *, spec: GroupNorm
) -> tuple[group_norm.Outputs, Stats]:
    return group_norm.forward_with(_Passes(), x, scale, bias, spec=spec)


def backward(
    launch: Launch,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    stats: Stats,
    dy: Array,
    *dmoments: Array,
    spec: GroupNorm,
) -> Gradients:
    if spec.activation:  # Three passes need this, and on a CPU it is cheaper to store than to redo.
        vectors = group_norm.coefficients(x, stats, scale, bias, spec)
        formula = functools.partial(group_norm.before_activation, spec)
        dy = lax.optimization_barrier(_Passes().map(formula, [x, dy], vectors, stats[0].dtype))
    plain = dataclasses.replace(spec, activation=None)
    return group_norm.backward_with(_Passes(), x, scale, bias, stats, dy, *dmoments, spec=plain)


LOWERING = Lowering(forward, backward)
