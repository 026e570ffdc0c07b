"""Workloads for the splat kernels. They are float32 whatever is asked for, as scenes are."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import rlx_jax as rlx
from rlx_jax.bench.formulas import AnyArray
from rlx_jax.bench.specs.splats import padded
from rlx_jax.bench.workload import Function, Shape, Workload
from rlx_jax.primitives.splats import Prepared, Rendering


def _cloud(count: int, width: int, height: int, color: Shape) -> list[np.ndarray]:
    """Returns a scene and a camera. As in a trained scene, splats are small and spread unevenly."""
    rng = np.random.default_rng(0)
    arrays = (
        rng.normal([0, 0, 4], [0.9, 0.9 * height / width, 0.7], (count, 3)),
        rng.normal(size=(count, 4)),
        4 / width * rng.lognormal(0, 0.7, (count, 3)),
        rng.uniform(0, 1, count),
        rng.uniform(-0.5 if len(color) == 2 else 0, 1, (count, *color)),
        np.eye(4),
        [[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]],
    )
    return [np.asarray(array, np.float32) for array in arrays]


@dataclasses.dataclass(frozen=True)
class View:
    """A scene and a camera, with a workload for each kernel."""

    operands: Sequence[AnyArray]
    width: int
    height: int

    @property
    def _size(self) -> dict[str, int]:
        return {"width": self.width, "height": self.height}

    @functools.cached_property
    def _prepared(self) -> Prepared:
        return jax.jit(self._stock_prepare)(*self.operands)

    @functools.cached_property
    def _capacity(self) -> padded.Capacity:
        return padded.capacity(self._prepared, **self._size)

    def _stock_prepare(self, *operands: Array) -> Prepared:
        return padded.prepare(*operands, **self._size)

    def _stock_rasterize(self, *prepared: Array) -> Rendering:
        return padded.rasterize(Prepared(*prepared), **self._size, capacity=self._capacity)

    def _workload(self, ours: Function, stock: Function, takes_prepared: bool = False) -> Workload:
        def values() -> Sequence[ArrayLike]:
            _ = self._capacity  # It cannot be worked out later, inside a trace.
            return self._prepared if takes_prepared else self.operands

        types = jax.eval_shape(self._stock_prepare if takes_prepared else _same, *self.operands)
        count, *color = self.operands[4].shape
        label = f"{count:,} on {self.width}×{self.height}, colours {color}, float32"
        ours = functools.partial(ours, **self._size)
        return Workload(label, tuple(types), ours, stock, values=values)

    def prepare(self) -> Workload:
        return self._workload(rlx.gaussian_splat_prepare, self._stock_prepare)

    def rasterize(self) -> Workload:
        def ours(*prepared: Array, width: int, height: int) -> Rendering:
            return rlx.gaussian_splat_rasterize(Prepared(*prepared), width=width, height=height)

        return self._workload(ours, self._stock_rasterize, takes_prepared=True)

    def render(self) -> Workload:
        def stock(*operands: Array) -> Rendering:
            return self._stock_rasterize(*self._stock_prepare(*operands))

        return self._workload(rlx.gaussian_splat_render, stock)


def _same(*operands: Array) -> tuple[Array, ...]:
    return operands


def cloud_workload(
    stage: Callable[[View], Workload],
    dtype: str,
    count: int,
    size: tuple[int, int],
    color: Shape = (16, 3),
) -> Workload:
    """Returns the workload of one stage for `count` random Gaussians. It ignores `dtype`."""
    return stage(View(_cloud(count, *size, color), *size))
