"""Group norm's two passes, on images that are cut into rows of whole pixels and whole strips."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common import group_norm
from rlx_jax.lowering.common.group_norm import Formula, GroupNorm, Terms, flatten
from rlx_jax.lowering.common.row_norm import Gradients, Stats
from rlx_jax.lowering.contract import Inlining, Launch, Lowering
from rlx_jax.lowering.mosaic_gpu import strips
from rlx_jax.lowering.mosaic_gpu.strips import Slabs, Strip
from rlx_jax.lowering.pallas import Ref, like
from rlx_jax.policy.configs import grid

_Values = TypeVar("_Values")

_WIDEST = 1024  # Strips are narrow, because the backward holds five vectors beside two images.


def unsupported_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, spec: GroupNorm
) -> str | None:
    if spec.activation == "relu" and launch.target.compute_capability < 80:
        return f"{launch.target.device_kind} lacks the instruction that Mosaic uses for relu"
    return strips.unsupported_reason(launch, *operands, spec=spec)


class _Cut:
    """A pass's images as `[samples, rows, length]`, and its vectors repeated to that length."""

    def __init__(self, launch: Launch, images: Sequence[Array], vectors: Sequence[Array]) -> None:
        images, vectors = flatten(images, vectors)
        self.launch, (self.samples, pixels, channels) = launch, images[0].shape
        # A row holds whole pixels, so that a column is always the same channel, and it divides
        # among the threads. Padding each pixel to 128 channels would instead inflate a thin image.
        period, self.size = math.lcm(channels, strips.THREADS), pixels * channels
        longest = max(_WIDEST // period, 1)
        # A row is as many periods as fit in a strip, rounded down to a power of 2 that divides
        # their count. So longer rows add no padding.
        self.length = period * math.gcd(-(-self.size // period), 1 << longest.bit_length() - 1)
        lines = (strips.pad(image.reshape(self.samples, -1), self.length) for image in images)
        self.images = [line.reshape(self.samples, -1, self.length) for line in lines]
        self.vectors = [jnp.tile(vector[:, 0], self.length // channels) for vector in vectors]
        self.slabs = Slabs.of(launch, self.images[0].shape[1], self.length, _WIDEST, self.samples)

    def run(
        self,
        f: Callable[..., _Values],
        finish: Callable[[Array, Array, Strip, Callable[[Array], _Values], Ref], None],
        output: ShapeDtypeStruct,
        name: str,
    ) -> Array:
        """Calls `finish(sample, slab, strip, evaluate, output_ref)` in each program.

        `evaluate(row)` loads the program's strip of that row of each image, and applies `f`.
        """

        def kernel(
            sample: Array,
            slab: Array,
            piece: Array,
            images: Sequence[Ref],
            vectors: Sequence[Ref],
            out: Ref,
        ) -> None:
            strip = self.slabs.strip(piece)
            lines = [strip.load(ref, sample) for ref in vectors]

            def evaluate(row: Array) -> _Values:
                return f(*(strip.load(ref, sample, row) for ref in images), *lines)

            finish(sample, slab, strip, evaluate, out)

        inputs, grid = [self.images, self.vectors], (self.samples, *self.slabs.grid)
        return strips.launch_kernel(self.launch, kernel, inputs, [output], name=name, grid=grid)[0]


class _Passes:
    """Implements `common.group_norm.Passes` with a program for each strip of each slab."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def sum(self, f: Terms, images: Sequence[Array], vectors: Sequence[Array]) -> Array:
        cut = _Cut(self.launch, images, vectors)

        def finish(
            sample: Array,
            slab: Array,
            strip: Strip,
            evaluate: Callable[[Array], Sequence[Array]],
            sums_ref: Ref,
        ) -> None:
            def add(row: Array, totals: list[Array]) -> list[Array]:
                terms = evaluate(row)
                # The last row's padding is zeros, but `f` subtracts a mean from it.
                if cut.size % cut.length:
                    terms = [strip.zero_from(term, cut.size - row * cut.length) for term in terms]
                return [total + term for total, term in zip(totals, terms, strict=True)]

            for index, total in enumerate(cut.slabs.fold_rows(slab, add, [strip.zeros()] * 2)):
                strip.store(sums_ref, index, sample, slab, values=total)

        output = ShapeDtypeStruct((2, cut.samples, cut.slabs.grid[0], cut.length), jnp.float32)
        *batch, channels = vectors[0].shape
        # Each pixel of a row has its own sums, which the caller adds up like further slabs.
        return cut.run(f, finish, output, "group_norm_sums").reshape(2, *batch, -1, channels)

    def map(
        self, f: Formula, images: Sequence[Array], vectors: Sequence[Array], dtype: np.dtype
    ) -> Array:
        cut = _Cut(self.launch, images, vectors)

        def finish(
            sample: Array, slab: Array, strip: Strip, evaluate: Callable[[Array], Array], ref: Ref
        ) -> None:
            cut.slabs.fold_rows(
                slab, lambda row, _: strip.store(ref, sample, row, values=evaluate(row))
            )

        result = cut.run(f, finish, like(cut.images[0], dtype), "group_norm_map")
        return result.reshape(cut.samples, -1)[:, : cut.size].reshape(images[0].shape)


def forward(launch: Launch, *operands: Any, **attrs: Any) -> tuple[group_norm.Outputs, Stats]:
    return group_norm.forward_with(_Passes(launch), *operands, **attrs)


def backward(launch: Launch, *inputs: Any, **attrs: Any) -> Gradients:
    return group_norm.backward_with(_Passes(launch), *inputs, **attrs)


LOWERING = Lowering(
    forward,
    backward,
    unsupported_reason=unsupported_reason,
    configs=grid(programs_per_core=(2, 8)),
    inlining=Inlining(frozenset()),
)
