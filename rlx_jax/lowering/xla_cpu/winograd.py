"""Both gradients of a 3×3 convolution by Winograd's F(2×2, 3×3) (Lavin and Gray, 2016).

A 2×2 tile of results takes 16 multiplications in place of 36. The input's gradient is a convolution
of the cotangent, and the kernel's is the transpose of that one, so they share the cotangent's
transform. Strips of rows go in turn, to stay in the cache.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import largest_divisor
from rlx_jax.lowering.contract import Launch

Line = Callable[..., list[Array]]
Grid = Sequence[Sequence[Array]]

_STRIP_ELEMENTS = 2**17  # A strip of an image is about 512 KiB.


# These are the transforms along one axis. In the paper's notation they multiply by Bᵀ, G, Gᵀ, A and
# Aᵀ, in that order.
def _from_data(a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    return [a - c, b + c, c - b, b - d]


def _from_kernel(a: Array, b: Array, c: Array) -> list[Array]:
    return [a, (a + c + b) / 2, (a + c - b) / 2, c]


def _to_kernel(a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    return [a + (b + c) / 2, (b - c) / 2, (b + c) / 2 + d]


def _from_output(a: Array, b: Array) -> list[Array]:
    return [a, a + b, a - b, -b]


def _to_output(a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    return [a + b + c, b - c - d]


def _both_ways(line: Line, grid: Grid) -> list[list[Array]]:
    """Applies a transform down the columns of a grid, and then along its rows."""
    columns = [line(*column) for column in zip(*grid, strict=True)]
    return [line(*row) for row in zip(*columns, strict=True)]


def _stack(grid: Grid) -> Array:
    return jnp.stack([item for row in grid for item in row])


def _unstack(array: Array) -> Grid:
    return [[array[4 * row + column] for column in range(4)] for row in range(4)]


def _tiles(strip: Array, size: int) -> Grid:
    """Returns, for each place in a tile of `size`, that pixel of every tile. Tiles are 2 apart."""
    height, width = (n - size + 1 for n in strip.shape[1:3])
    return [
        [
            strip[:, i : i + height : 2, j : j + width : 2].reshape(-1, strip.shape[-1])
            for j in range(size)
        ]
        for i in range(size)
    ]


def gradients(
    launch: Launch, x: Array, kernel: Array, dz: Array, padding: Sequence[tuple[int, int]]
) -> tuple[Array, Array]:
    """Returns the float32 gradients of `x` and `kernel`, for strides and dilations of 1."""
    batch, height, width, channels = x.shape
    columns = width + width % 2
    depth = max(channels, dz.shape[-1])
    # Each strip reads the whole kernel, so a deep kernel gets larger strips.
    elements = launch.config.size("strip_elements", max(_STRIP_ELEMENTS, 2 * depth**2))
    fitting = max(elements // (columns * depth), 2)
    strips = -(-height // fitting)
    # A strip holds whole tiles, so its height is even. Small images share a strip.
    rows = 2 * -(-height // (2 * strips))
    images = largest_divisor(batch, fitting // rows)
    extra = strips * rows - height, columns - width
    x = jnp.pad(x, [(0, 0), (0, extra[0]), (0, extra[1]), (0, 0)])
    # The input's gradient convolves the padded cotangent with the kernel, flipped and transposed.
    halo = [(2 - low, 2 - high + more, 0) for (low, high), more in zip(padding, extra, strict=True)]
    dz = lax.pad(dz, jnp.float32(0), [(0, 0, 0), *halo, (0, 0, 0)])
    flipped = [[kernel[2 - i, 2 - j].T for j in range(3)] for i in range(3)]
    filters = _stack(_both_ways(_from_kernel, flipped))

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        dx, dfilters = carry
        start = index // strips * images, index % strips * rows, 0, 0
        wide = lax.dynamic_slice(dz, start, (images, rows + 2, *dz.shape[2:]))
        own = lax.dynamic_slice(x, start, (images, rows, *x.shape[2:]))
        data = _stack(_both_ways(_from_data, _tiles(wide, 4)))
        outputs = _stack(_both_ways(_from_output, _tiles(own, 2)))
        # Each of the 16 places in a transformed tile is one matmul over the channels.
        piece = _stack(_both_ways(_to_output, _unstack(data @ filters)))
        piece = piece.reshape(2, 2, images, rows // 2, columns // 2, channels)
        piece = piece.transpose(2, 3, 0, 4, 1, 5).reshape(own.shape)
        return lax.dynamic_update_slice(dx, piece, start), dfilters + data.mT @ outputs

    zeros = jnp.zeros_like(x), jnp.zeros_like(filters)
    dx, dfilters = lax.fori_loop(0, batch // images * strips, step, zeros)
    dflipped = _stack(_both_ways(_to_kernel, _unstack(dfilters)))
    return dx[:, :height, :width], dflipped[::-1].mT.reshape(kernel.shape)
