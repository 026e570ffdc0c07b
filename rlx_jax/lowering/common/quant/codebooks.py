"""Weight matrices that are stored as indices into a codebook of short vectors."""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.numerics import accumulator, wide_index

# This many outputs are decoded at a time: enough for an efficient matmul, and 4 MiB at depth 4096.
_SLAB = 256


def _rows(indices: Array, codebook: Array) -> Array:
    """Returns the weights of some outputs as `[N, K]`, with NaN for an index that has no entry."""
    # The lookup is wide, so that its transpose sums an entry's many gradients in float32.
    wide = codebook.astype(accumulator(codebook))
    vectors = wide.at[wide_index(indices)].get(mode="fill", fill_value=jnp.nan)
    return lax.collapse(vectors, 1, 3)


def reconstruct(indices: Array, codebook: Array) -> Array:
    """Returns the dense matrix, `[K, N]`."""
    return _rows(indices, codebook).T.astype(codebook.dtype)


def _slabs(indices: Array) -> tuple[Array, Array]:
    """Splits the indices into whole slabs, `[slabs, _SLAB, J]`, and the rows that are left over.

    Padding would be simpler, but its zeros would turn an infinity into NaN in other gradients.
    """
    count = indices.shape[0] // _SLAB
    whole, rest = jnp.split(indices, [count * _SLAB])
    return whole.reshape(count, _SLAB, indices.shape[1]), rest


def matmul(x: Array, indices: Array, codebook: Array) -> Array:
    """Returns `x @ reconstruct(indices, codebook)`, a slab of outputs at a time."""

    def multiply(slab: Array) -> Array:
        rows = _rows(slab, codebook).astype(x.dtype)
        return jnp.inner(x, rows, preferred_element_type=accumulator(x)).astype(x.dtype)

    whole, rest = _slabs(indices)
    if not len(whole):
        return multiply(rest)
    columns = jnp.moveaxis(lax.map(multiply, whole), 0, -2)
    return jnp.concatenate([lax.collapse(columns, x.ndim - 1), multiply(rest)], -1)


def matmul_backward(
    x: Array, indices: Array, codebook: Array, dy: Array
) -> tuple[Array, None, Array]:
    """Returns the gradients of `x` and the codebook. It decodes each slab again, and keeps none."""
    wide = accumulator(x, codebook)

    def add(totals: tuple[Array, Array], slab: Array, seed: Array) -> tuple[Array, Array]:
        rows = _rows(slab, codebook).astype(x.dtype)
        dx = jnp.dot(seed, rows, preferred_element_type=wide)
        drows = jnp.einsum("...n,...k->nk", seed, x, preferred_element_type=wide)
        dvectors = drows.reshape(*slab.shape, codebook.shape[1])
        return totals[0] + dx, totals[1].at[wide_index(slab)].add(dvectors, mode="drop")

    def step(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        return add(totals, whole[index], lax.dynamic_slice_in_dim(dy, index * _SLAB, _SLAB, -1))

    whole, rest = _slabs(indices)
    totals = jnp.zeros(x.shape, wide), jnp.zeros(codebook.shape, wide)
    if len(whole):
        totals = lax.fori_loop(0, len(whole), step, totals)
    dx, dcodebook = add(totals, rest, dy[..., len(whole) * _SLAB :])
    return dx, None, dcodebook
