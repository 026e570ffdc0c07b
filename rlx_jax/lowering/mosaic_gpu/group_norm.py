"""Group norm's two passes. An image is cut into rows of whole pixels and whole strips."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.group_norm import Formula, GroupNorm, Terms, flatten
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import strips
from rlx_jax.lowering.mosaic_gpu.strips import Slabs, Strip
from rlx_jax.lowering.pallas import like
from rlx_jax.policy.configs import grid

_WIDEST = 1024  # The backward holds five vectors beside two images.


def unsupported_reason(launch: Launch, *operands: Any, spec: GroupNorm) -> str | None:
    if spec.activation == "relu" and launch.target.compute_capability < 80:
        return f"{launch.target.device_kind} lacks the instruction that Mosaic uses for relu"
    return strips.unsupported_reason(launch, *operands, spec=spec)


class _Cut:
    """Images as `[samples, rows, length]`, and vectors repeated to that length."""

    def __init__(self, launch: Launch, images: Sequence[Array], vectors: Sequence[Array]) -> None:
        images, vectors = flatten(images, vectors)
        self.launch, (self.samples, pixels, channels) = launch, images[0].shape
        period, self.size = math.lcm(channels, strips.THREADS), pixels * channels
        longest = max(_WIDEST // period, 1)
        self.length = period * math.gcd(-(-self.size // period), 1 << longest.bit_length() - 1)
        lines = (strips.padded(image.reshape(self.samples, -1), self.length) for image in images)
        self.images = [line.reshape(self.samples, -1, self.length) for line in lines]
        self.vectors = [jnp.tile(vector[:, 0], self.length // channels) for vector in vectors]
        self.slabs = Slabs.of(launch, self.images[0].shape[1], self.length, _WIDEST, self.samples)

    def run(
        self, f: Callable[..., Any], finish: Callable[..., None], output: Any, name: str
    ) -> Any:
        """`finish(sample, slab, strip, evaluate, output_ref)` gets `f` as a function of the row."""

        def kernel(sample: Any, slab: Any, piece: Any, images: Any, vectors: Any, out: Any) -> None:
            strip = self.slabs.strip(piece)
            lines = [strip.load(ref, sample) for ref in vectors]

            def evaluate(row: Array) -> Any:
                return f(*(strip.load(ref, sample, row) for ref in images), *lines)

            finish(sample, slab, strip, evaluate, out)

        inputs, grid = [self.images, self.vectors], (self.samples, *self.slabs.grid)
        return strips.launch_kernel(self.launch, kernel, inputs, [output], name=name, grid=grid)[0]


class _Passes:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        cut = _Cut(self.launch, images, vectors)

        def finish(sample: Any, slab: Any, strip: Strip, evaluate: Any, sums_ref: Any) -> None:
            def add(row: Array, totals: list[Array]) -> list[Array]:
                terms = evaluate(row)
                if cut.size % cut.length:
                    terms = [strip.masked(term, cut.size - row * cut.length) for term in terms]
                return [total + term for total, term in zip(totals, terms, strict=True)]

            for index, total in enumerate(cut.slabs.down(slab, add, [strip.zeros()] * 2)):
                strip.store(sums_ref, index, sample, slab, values=total)

        output = ShapeDtypeStruct((2, cut.samples, cut.slabs.grid[0], cut.length), jnp.float32)
        *batch, channels = vectors[0].shape
        return cut.run(f, finish, output, "group_norm_sums").reshape(2, *batch, -1, channels)

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        cut = _Cut(self.launch, images, vectors)

        def finish(sample: Any, slab: Any, strip: Strip, evaluate: Any, ref: Any) -> None:
            cut.slabs.down(slab, lambda row, _: strip.store(ref, sample, row, values=evaluate(row)))

        result = cut.run(f, finish, like(cut.images[0], dtype), "group_norm_map")
        return result.reshape(cut.samples, -1)[:, : cut.size].reshape(images[0].shape)


def forward(launch: Launch, *operands: Any, **attrs: Any) -> Any:
    return group_norm.forward_with(_Passes(launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Any:
    return group_norm.backward_with(_Passes(launch), *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    configs=grid(programs_per_core=(2, 8)),
    inlining=Inlining(frozenset()),
)
