"""The three splat kernels. A backend supplies only a `Blender`, which blends one pass.

The backward runs the same passes again, near to far. What lies behind a Gaussian is the finished
pixel less what has been blended so far, so it needs nothing saved but the image and the order.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from rlx_jax.lowering.common.splats import dense, projection
from rlx_jax.lowering.common.splats.binning import Bins, Tiling, depth_order, in_passes, take
from rlx_jax.lowering.common.splats.footprints import CHANNELS, Footprint, Moments
from rlx_jax.lowering.contract import Launch, Lowering

Image = tuple[Array, Array, Array]
"""Holds the colour, the alpha and the depth."""
Residuals = tuple[Array, Array, Array]
"""Holds the footprints from near to far, the index that each had, and the image's five planes."""


class Blender(Protocol):
    """Blends the Gaussians of one pass into the tiles. Each backend has its own.

    `table` holds a footprint in each row. `state` and `seeds` are `[tiles, planes, pixels]`. `side`
    and `entries` are the blender's choice of those fields of `Tiling`.
    """

    side: int
    entries: int

    def forward(self, tiling: Tiling, table: Array, bins: Bins, state: Array) -> Array:
        """Updates the state, which is the transmittance and then the channels."""
        ...

    def backward(
        self, tiling: Tiling, table: Array, bins: Bins, state: Array, seeds: Array, moments: Array
    ) -> tuple[Array, Array]:
        """Updates the state, and adds to each Gaussian's row of `Moments`.

        The state is the transmittance and `pull`'s `behind`. The seeds are the image's cotangents.
        """
        ...


def prepare(*operands: Array, **view: Any) -> tuple[Array, ...]:
    """Returns a scene's projected centres, factors, depths, colours, opacities and extents."""
    f = projection.project(*operands, **view)
    seen = f.opacity > 0
    extents = f._replace(opacity=jnp.where(seen, f.opacity, 1)).extents()
    return *_arrays(f), jnp.where(seen[:, None], jnp.stack(extents, -1), 0)


def _arrays(f: Footprint) -> tuple[Array, ...]:
    centers, factors, colors = (jnp.stack(part, -1) for part in (f[:2], f[2:5], f[6:9]))
    return centers, factors, f.depth, colors, f.opacity


class Rasterize:
    """A kernel that draws what `prepare` returns, less the extents."""

    def footprints(self, *operands: Array, **view: Any) -> Footprint:
        """Returns the footprints that the operands describe."""
        centers, factors, depths, colors, opacities = operands
        parts = [centers, factors, opacities[:, None], colors, depths[:, None]]
        return projection.hide_undrawable(Footprint.of(jnp.concatenate(parts, -1)))

    def pull_back(
        self, gradient: Footprint, seen: Array, *operands: Array, **view: Any
    ) -> tuple[Array, ...]:
        """Returns the operands' gradients, given that of the footprints."""
        return _arrays(gradient)

    def forward(self, blender: Blender, *operands: Array, **view: Any) -> tuple[Image, Residuals]:
        table, order = _sort_by_depth(self.footprints(*operands, **view))
        tiling = _tiling(blender, view)
        state = _start(tiling, jnp.zeros((CHANNELS, tiling.height, tiling.width), table.dtype))

        def blend(bins: Bins, state: Array, other: None) -> tuple[Array, None]:
            return blender.forward(tiling, table, bins, state), None

        planes = tiling.join(in_passes(table, tiling, blend, state, None)[0][:, 1:])
        return _image(planes), (table, order, planes)

    def backward(self, blender: Blender, *inputs: Any, **view: Any) -> tuple[Array, ...]:
        *operands, (table, order, planes), color, alpha, depth = inputs
        tiling = _tiling(blender, view)
        cotangents = jnp.concatenate([jnp.moveaxis(color, -1, 0), depth[None], alpha[None]])
        # An empty pixel depends on nothing, and `depth / alpha` gives it a cotangent of NaN.
        cotangents = jnp.where(planes[-1] == 0, 0, cotangents)
        # At first all the Gaussians lie behind, so `behind` starts as the finished pixel's worth.
        seeds, state = tiling.split(cotangents), (planes * cotangents).sum(0, keepdims=True)

        def blend(bins: Bins, state: Array, moments: Array) -> tuple[Array, Array]:
            return blender.backward(tiling, table, bins, state, seeds, moments)

        moments = in_passes(table, tiling, blend, _start(tiling, state), jnp.zeros_like(table))[1]
        footprint = Footprint.of(table)
        gradient = Moments(*jnp.unstack(moments, axis=-1)).gradient(footprint)
        # The inverse permutation takes the gradients from depth order back to the order given.
        rank = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype))
        gradient, seen = take(jnp.stack(gradient, -1), rank), take(footprint.opacity > 0, rank)
        return self.pull_back(Footprint.of(gradient), seen, *operands, **view)

    def differentiable(self, *operands: Array, **view: Any) -> tuple[Image, Residuals]:
        """Runs the forward densely, since JAX cannot reverse the passes' `while` loops."""
        table, order = _sort_by_depth(self.footprints(*operands, **view))
        planes = dense.blend(table, view["width"], view["height"])
        return _image(planes), (table, order, planes)


class Render(Rasterize):
    """A kernel that projects a scene first."""

    def footprints(self, *operands: Array, **view: Any) -> Footprint:
        return projection.project(*operands, **view)

    def pull_back(
        self, gradient: Footprint, seen: Array, *operands: Array, **view: Any
    ) -> tuple[Array, ...]:
        size = {name: view[name] for name in ("width", "height")}
        return jax.vjp(functools.partial(projection.project_seen, seen, **size), *operands)[1](
            gradient
        )


def with_blender(
    kernel: Rasterize,
    blender: Callable[[Launch], Blender],
    limit: Callable[[Launch, Tiling, int], str | None],
) -> Lowering:
    """Returns the lowering that runs one of those kernels on a backend's blender.

    `limit` says why the blender cannot take that many Gaussians on that tiling, if it cannot.
    """

    def forward(launch: Launch, *operands: Array, **view: object) -> tuple[Image, Residuals]:
        return kernel.forward(blender(launch), *operands, **view)

    def backward(launch: Launch, *inputs: object, **view: object) -> tuple[Array, ...]:
        return kernel.backward(blender(launch), *inputs, **view)

    def unsupported_reason(
        launch: Launch, first: ShapeDtypeStruct, *others: ShapeDtypeStruct, **view: object
    ) -> str | None:
        return limit(launch, _tiling(blender(launch), view), first.shape[0])

    return Lowering(forward, backward, unsupported_reason=unsupported_reason)


def too_large_for_gpu(launch: Launch, tiling: Tiling, count: int) -> str | None:
    """Is the `limit` of a blender that indexes the image's planes with 32 bits."""
    if tiling.tiles * tiling.pixels * (1 + CHANNELS) >= 2**31:
        return f"an image of {tiling.width}×{tiling.height} is too large for 32-bit offsets"
    return None


def _tiling(blender: Blender, view: dict[str, Any]) -> Tiling:
    return Tiling(view["width"], view["height"], blender.side, blender.entries)


def _sort_by_depth(footprint: Footprint) -> tuple[Array, Array]:
    """Returns the table of footprints from near to far, and the index that each had."""
    order = depth_order(footprint)
    return take(jnp.stack(footprint, -1), order), order


def _start(tiling: Tiling, planes: Array) -> Array:
    """Returns the first state: a transmittance of 1, and then `planes`, cut into tiles."""
    # Pixels outside the image get no transmittance, so they hold no tile open.
    return tiling.split(jnp.concatenate([jnp.ones_like(planes[:1]), planes]))


def _image(planes: Array) -> Image:
    return jnp.moveaxis(planes[:3], 0, -1), planes[4], planes[3]
