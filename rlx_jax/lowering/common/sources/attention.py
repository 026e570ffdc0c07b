"""Attention as plain code computes it.

Beside ordinary scores a masked key has a weight of exactly 0, so skipping it changes nothing. That
fails if an operand is not finite, or if the visible scores are as low as the mask's fill. Both are
cheap to detect and rare. The queries that they touch are computed again by the dense formula, a few
at a time, in a loop that otherwise runs no step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.lowering.common.attention import masking
from rlx_jax.lowering.common.attention.operands import OUTPUT, ROWS, Operands, Options, arrange
from rlx_jax.lowering.common.attention.passes import Attended
from rlx_jax.lowering.common.numerics import accumulator, apply_cap
from rlx_jax.lowering.contract import Body

Carry = TypeVar("Carry")

# A step redoes only this many queries, as XLA reserves their scores' memory even if no step runs.
_QUERIES = 16
_TIME_AXES = {"query": 1, "bias": 3, "mask": 3}  # The axis of each that goes over the queries.


_Sums = tuple[list[Any], Array]
"""Holds the gradients so far, and whether they are the kernel's and must be thrown away."""


@dataclasses.dataclass(frozen=True)
class PlainAttention:
    """The `Source` of a raised attention, which records how the plain code masks its scores.

    Its calls have no lengths, no segments, and no window that leaves a row empty.
    """

    fill: float = -math.inf
    how: Literal["replaces", "before_bias", "adds", "softmax_where"] = "replaces"
    """The fill replaces a masked score, replaces it before the bias is added, or is added to it.
    `jax.nn.softmax(where=)` replaces it, and then also sets the weight to 0."""
    shifts: bool = True
    """If true, the softmax subtracts the largest score."""

    def forward(
        self, run: Body, *operands: Array | None, options: Options
    ) -> tuple[Array, Attended]:
        """Runs the kernel, and redoes the rows for which the plain code could differ."""
        call = Operands(*operands)
        output, (_, top, total) = run(*operands, options=options)
        doubtful = self._doubtful_rows(call, options, top, total)
        if skipped := self.skipped_operands(call, options):
            doubtful |= _any_not_finite(*(getattr(call, name) for name in skipped))
            if self.how == "before_bias" and call.bias is not None:
                doubtful |= ~(call.bias < jnp.inf).all()
        if self.how == "softmax_where":
            output = jnp.where(arrange(total == 0, ROWS, OUTPUT), 0, output)

        def redo(start: Array, chosen: Array, output: Array) -> Array:
            exact = self._dense(_cut(call, start), options, start)
            piece = jnp.where(chosen, exact, _rows(output, start, 1))
            return lax.dynamic_update_slice_in_dim(output, piece, start, 1)

        output = _for_rows(doubtful, redo, output)
        return output, (output, top, total)

    def backward(self, run: Body, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
        """Runs the kernel's backward, and takes doubtful rows' gradients from the dense formula."""
        call, (output, top, total), cotangent = Operands(*inputs[:-2]), *inputs[-2:]
        doubtful, seed = self._doubtful_rows(call, options, top, total), cotangent
        # A NaN may spoil the kernel's gradients anywhere, and then none of them is kept.
        is_spoilt = _any_not_finite(output)
        if is_masked(call, options):  # The output shows whether the values are finite.
            is_spoilt |= _any_not_finite(call.query, call.key, cotangent)
        if call.bias is None:  # No row is doubtful unless something overflowed.
            is_spoilt |= doubtful.any()
        else:
            # The dense formula will add these rows' gradients, so the kernel must add none.
            seed = jnp.where(arrange(doubtful, ROWS, OUTPUT), 0, seed)
        if self.how == "softmax_where":
            seed = jnp.where(arrange(total == 0, ROWS, OUTPUT), 0, seed)
        gradients = run(*inputs[:-1], seed, options=options)

        def redo(start: Array, chosen: Array, carry: _Sums) -> _Sums:
            (sums, is_stale), piece = carry, _cut(call, start)

            def attend(*varied: Array | None) -> Array:
                return self._dense(Operands._make((*varied, *piece[4:])), options, start)

            more = jax.vjp(attend, *piece[:4])[1](jnp.where(chosen, _rows(cotangent, start, 1), 0))
            # Spoilt gradients are cleared here in the first step, which costs nothing if none runs.
            sums = jax.tree.map(lambda array: jnp.where(is_stale, 0, array), sums)
            places = zip(sums, more, map(_TIME_AXES.get, Operands._fields), strict=False)
            return [_accumulate(*each, start) for each in places], jnp.zeros_like(is_stale)

        sums, _ = _for_rows(doubtful | is_spoilt, redo, (list(gradients[:4]), is_spoilt))
        return *sums, *gradients[4:]

    def differentiable(
        self, run: Body, *operands: Array | None, options: Options
    ) -> tuple[Array, Attended]:
        """Gives every query the dense formula, as reverse mode needs a fixed number of steps."""
        call = Operands(*operands)
        output, residuals = run(*jax.tree.map(lax.stop_gradient, operands), options=options)
        if not isinstance(queries := call.sizes["t"], int):
            return self._dense(call, options, 0), residuals

        @jax.checkpoint
        def step(output: Array, start: Array) -> tuple[Array, None]:
            exact = self._dense(_cut(call, start), options, start)
            return lax.dynamic_update_slice_in_dim(output, exact, start, 1), None

        starts = jnp.arange(0, queries, _QUERIES).clip(max=max(queries - _QUERIES, 0))
        return lax.scan(step, jnp.zeros_like(output), starts)[0], residuals

    def decomposed(self, *operands: Array | None, options: Options) -> Array:
        return self._dense(Operands(*operands), options, 0)

    def can_leak(self, call: Operands, options: Options) -> bool:
        """Returns whether low visible scores would give the masked keys some weight."""
        return self.fill > -math.inf and is_masked(call, options)

    def skipped_operands(self, call: Operands, options: Options) -> tuple[str, ...]:
        """Names the operands in whose masked part a NaN reaches the output of the plain code."""
        if not is_masked(call, options):
            return ()
        return ("value", "key") if self.how == "adds" else ("value",)

    def _doubtful_rows(self, call: Operands, options: Options, top: Array, total: Array) -> Array:
        """Returns the rows whose visible scores may not outweigh the fill."""
        is_empty = total == 0
        can_leak = self.can_leak(call, options)
        if call.mask is not None and (can_leak or self.how == "softmax_where"):
            # A row that the mask alone empties is usual in a padded batch, and the kernel's mean of
            # the values is right for it. The barrier keeps XLA from slowly folding a constant mask.
            shielded = call._replace(mask=lax.optimization_barrier(call.mask))
            is_empty &= _visible(shielded, options, 0).any(-1)
        # A top above half the fill is so far above the fill that masked keys get a weight of 0.
        return jnp.where(total == 0, is_empty, top <= self.fill / 2) if can_leak else is_empty

    def _dense(self, call: Operands, options: Options, first: Array | int) -> Array:
        """Computes the output as the plain code does. The first query is at position `first`."""
        wide, visible = accumulator(call.query), _visible(call, options, first)
        matmul = functools.partial(jnp.einsum, preferred_element_type=wide)
        scores = matmul("btkgh,bskh->bkgts", call.query, call.key) * options.scale
        scores = apply_cap(scores, options.softcap)
        bias = 0.0 if call.bias is None else call.bias.astype(wide)
        if visible is None:
            scores += bias
        elif self.how == "adds":
            scores += jnp.where(visible, 0.0, self.fill)
        elif self.how == "before_bias":
            scores = jnp.where(visible, scores, self.fill) + bias
        else:
            scores = jnp.where(visible, scores + bias, self.fill)
        if self.shifts:
            scores -= lax.stop_gradient(scores).max(-1, keepdims=True)
        weights = jnp.exp(scores)
        weights /= weights.sum(-1, keepdims=True)
        if self.how == "softmax_where" and visible is not None:
            weights = jnp.where(visible, weights, 0.0)
        output = matmul("bkgts,bske->btkge", weights.astype(call.value.dtype), call.value)
        return output.astype(call.query.dtype)


def is_masked(call: Operands, options: Options) -> bool:
    return any(part is not None for part in (call.mask, options.before, options.after))


def _visible(call: Operands, options: Options, first: Array | int) -> Any:
    rows, columns = (jnp.arange(call.sizes[dim], dtype=jnp.int32) for dim in "ts")
    return masking.visible(call, options, (first + rows)[:, None], columns)


def _any_not_finite(*arrays: Array) -> Array:
    """Returns whether any element may be NaN or infinite."""
    # One sum is the fastest way to ask. If it merely overflows, that costs only time.
    sums = (array.sum(dtype=accumulator(array)) for array in arrays)
    return ~jnp.isfinite(lax.stop_gradient(sum(sums)))


def _height(length: int) -> int:
    """Returns how many queries a step takes. With a symbolic length, it takes them all."""
    return min(length, _QUERIES) if isinstance(length, int) else length


def _rows(array: Array, start: Array, axis: int) -> Array:
    """Cuts out one step's queries. An array that is the same for all queries stays as it is."""
    return lax.dynamic_slice_in_dim(array, start, _height(array.shape[axis]), axis)


def _cut(call: Operands, start: Array) -> Operands:
    given = ((name, getattr(call, name), axis) for name, axis in _TIME_AXES.items())
    return call._replace(**{n: _rows(a, start, axis) for n, a, axis in given if a is not None})


def _accumulate(total: Array | None, more: Array, axis: int | None, start: Array) -> Array | None:
    """Adds a step's gradient to the total: at its queries, or everywhere if `axis` is None."""
    if total is None:
        return None
    if axis is None:
        return (total + more.reshape(total.shape)).astype(total.dtype)
    piece = (_rows(total, start, axis) + more).astype(total.dtype)
    return lax.dynamic_update_slice_in_dim(total, piece, start, axis)


def _for_rows(wanted: Array, visit: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
    """Calls `visit(start, chosen, carry)` until each wanted row has been chosen once.

    It is a loop because, unlike a `cond`, a loop with no steps still does nothing under `vmap`.
    """
    length = wanted.shape[-1]

    def step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        pending, carry = state
        first = pending.any((0, 1, 2)).argmax().astype(jnp.int32)
        start = jnp.minimum(first, length - _height(length))
        chosen = _rows(pending, start, 3)
        pending = lax.dynamic_update_slice_in_dim(pending, jnp.zeros_like(chosen), start, 3)
        # XLA would move what is the same in each step out of the loop, where it would always run.
        work = functools.partial(visit, start, arrange(chosen, ROWS, OUTPUT))
        return pending, lax.cond(chosen.any(), work, lambda same: same, carry)

    return lax.while_loop(lambda state: state[0].any(), step, (wanted, carry))[1]
