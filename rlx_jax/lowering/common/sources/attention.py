"""Attention as plain code computes it.

Beside ordinary scores a masked key has a weight of exactly 0, so skipping it changes nothing. That
fails if an operand is not finite, or if the visible scores are as low as the mask's fill. Both are
cheap to detect and rare. The queries that they touch are computed again by the dense formula, a few
at a time, in a loop that otherwise runs no step.

On a GPU such a loop would make the host wait for the device. There the tiles themselves give masked
keys their filled score (`Options.plain`), or the mask is one that needs next to nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rlx_jax.lowering.common.attention import masking
from rlx_jax.lowering.common.attention.operands import (
    OUTPUT,
    ROWS,
    Operands,
    Options,
    apply_dropout,
    arrange,
)
from rlx_jax.lowering.common.attention.passes import Attended
from rlx_jax.lowering.common.attention.plain_mask import PlainMask
from rlx_jax.lowering.common.numerics import accumulator, apply_cap
from rlx_jax.lowering.contract import Body
from rlx_jax.policy import targets

Carry = TypeVar("Carry")

# A step redoes only this many queries, as XLA reserves their scores' memory even if no step runs.
_QUERIES = 16
_HARMLESS_FILL = -1e9
_TIME_AXES = {"query": 1, "bias": 3, "mask": 3, "kept": 3}  # Each one's axis of queries.


_Sums = tuple[list[Any], Array]
"""Holds the gradients so far, and whether they are the kernel's and must be thrown away."""


@dataclasses.dataclass(frozen=True)
class PlainAttention(PlainMask):
    """The `Source` of a raised attention.

    Its calls have no lengths, no segments, and no window that leaves a row empty. Their residuals
    are the plain code's own top and total, in which masked keys count at their filled score.
    """

    def forward(
        self, run: Body, *operands: Array | None, options: Options
    ) -> tuple[Array, Attended]:
        """Runs the kernel, and redoes the rows for which the plain code could differ."""
        call = Operands(*operands)
        if targets.expects_gpu() and not self.is_harmless(call, options):
            return run(*operands, options=dataclasses.replace(options, plain=self))
        output, (_, top, total) = run(*operands, options=options)
        if targets.expects_gpu():
            output = jnp.where(self._spoilt(call, options, total), jnp.nan, output)
            return output, (output, top, total)
        unseeing = self._unseeing_rows(call, options)
        doubtful = self._doubtful_rows(call, options, top, total) & ~unseeing
        if skipped := self.skipped_operands(call, options):
            doubtful |= any_not_finite(*(getattr(call, name) for name in skipped))
        doubtful |= self.has_high_bias(call, options)
        if self.how == "softmax_where":
            output = jnp.where(arrange(total == 0, ROWS, OUTPUT), 0, output)
        elif self._averages(call, options):
            top, total = jnp.where(unseeing, self.fill, top), total + unseeing * call.sizes["s"]
            if call.kept is not None:
                output = _with_dropped_means(call, options, unseeing, output)
        attended = self.redo_outputs(call, options, doubtful, (output, top, total))
        return attended[0], attended

    def redo_outputs(
        self, call: Operands, options: Options, rows: Array, attended: Attended, *sinks: Array
    ) -> Attended:
        """Replaces the results of some rows by those of the dense formula."""

        def redo(start: Array, chosen: Array, attended: Attended) -> Attended:
            exact = self._dense(_cut(call, start), options, start, *_cut_sinks(sinks, start))
            places = zip(attended, exact, (OUTPUT, ROWS, ROWS), strict=True)
            output, top, total = (_overwrite(*each, start, chosen) for each in places)
            return output, top, total

        return _for_rows(rows, redo, attended)

    def backward(self, run: Body, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
        """Runs the kernel's backward, and takes doubtful rows' gradients from the dense formula."""
        call, (output, top, total), cotangent = Operands(*inputs[:-2]), *inputs[-2:]
        if targets.expects_gpu():
            plain = None if self.is_harmless(call, options) else self
            return run(*inputs, options=dataclasses.replace(options, plain=plain))
        unseeing = self._unseeing_rows(call, options)
        doubtful = self._doubtful_rows(call, options, top, total) & ~unseeing
        # A NaN may spoil the kernel's gradients anywhere, and then none of them is kept.
        is_spoilt = any_not_finite(output) | self.has_high_bias(call, options)
        if call.is_masked(options):  # The output shows whether the values are finite.
            is_spoilt |= any_not_finite(call.query, call.key, cotangent)
        # These rows' gradients are added below, or are 0, so the kernel must add none.
        left_out = doubtful
        if self.how == "softmax_where":
            left_out |= total == 0
        elif call.kept is not None:
            left_out |= unseeing
        seed = jnp.where(arrange(left_out, ROWS, OUTPUT), 0, cotangent)
        # The kernel knows a row with no key by its total of 0.
        saved = output, top, jnp.where(unseeing, 0, total)
        gradients = list(run(*call, saved, seed, options=options))
        if call.kept is not None and self._averages(call, options):
            gradients[2] = _with_dropped_shares(call, options, unseeing, cotangent, gradients[2])
        start = gradients[:4], is_spoilt
        sums = self.redo_gradients(call, options, doubtful | is_spoilt, cotangent, start)
        return *sums, *gradients[4:]

    def redo_gradients(
        self, call: Operands, options: Options, rows: Array, dy: Array, first: _Sums, *sinks: Array
    ) -> list[Any]:
        """Adds the dense formula's gradients of some rows, for four operands and any sinks."""
        axes = [*map(_TIME_AXES.get, Operands._fields[:4]), 3]

        def redo(start: Array, chosen: Array, carry: _Sums) -> _Sums:
            (sums, is_stale), piece = carry, _cut(call, start)

            def attend(*varied: Any) -> Array:
                own = Operands._make((*varied[:4], *piece[4:]))
                return self._dense(own, options, start, *varied[4:])[0]

            seed = jnp.where(arrange(chosen, ROWS, OUTPUT), _rows(dy, start, 1), 0)
            more = jax.vjp(attend, *piece[:4], *_cut_sinks(sinks, start))[1](seed)
            # Spoilt gradients are cleared here in the first step, which costs nothing if none runs.
            sums = jax.tree.map(lambda array: jnp.where(is_stale, 0, array), sums)
            places = zip(sums, more, axes, strict=False)
            return [_accumulate(*each, start) for each in places], jnp.zeros_like(is_stale)

        return _for_rows(rows, redo, first)[0]

    def differentiable(self, run: Body, *operands: Any, options: Options) -> tuple[Array, Attended]:
        """Gives every query the dense formula, as reverse mode needs a fixed number of steps."""
        call, sinks = _split(operands)
        output, residuals = run(*jax.tree.map(lax.stop_gradient, operands), options=options)
        if not isinstance(queries := call.sizes["t"], int):
            return self._dense(call, options, 0, *sinks)[0], residuals

        @jax.checkpoint
        def step(output: Array, start: Array) -> tuple[Array, None]:
            exact = self._dense(_cut(call, start), options, start, *_cut_sinks(sinks, start))[0]
            return lax.dynamic_update_slice_in_dim(output, exact, start, 1), None

        starts = jnp.arange(0, queries, _QUERIES).clip(max=max(queries - _QUERIES, 0))
        return lax.scan(step, jnp.zeros_like(output), starts)[0], residuals

    def decomposed(self, *operands: Any, options: Options) -> Array:
        call, sinks = _split(operands)
        return self._dense(call, options, 0, *sinks)[0]

    def is_harmless(self, call: Operands, options: Options) -> bool:
        """Returns whether a kernel that knows nothing of the fill can stand for the plain code.

        Every query must see a key, and the fill must be too low for any real score to come near.
        """
        if not call.is_masked(options):
            return not self.selects
        return call.mask is None and call.bias is None and self.has_harmless_fill(call.query.dtype)

    def has_harmless_fill(self, dtype: DTypeLike) -> bool:
        return self.fill <= max(_HARMLESS_FILL, float(jnp.finfo(dtype).min))

    def _spoilt(self, call: Operands, options: Options, total: Array) -> Array | bool:
        """Returns where plain code has NaNs in its output that such a kernel may not have."""
        # Every query sees a key here, so a total of 0 means that all its scores are -inf.
        is_checked = call.bias is not None or call.is_masked(options)
        spoilt = is_checked and arrange(total == 0, ROWS, OUTPUT)
        first, stop = masking.key_range(call, options, arrange(_positions(call, "t"), "t", OUTPUT))
        for name in self.skipped_operands(call, options):
            # A weight of 0 does not cancel a value that is not finite. Such a key spoils every one.
            is_bad = ~jnp.isfinite(getattr(call, name))
            is_bad = is_bad.any(-1, keepdims=True) if name == "key" else is_bad
            keys = arrange(_positions(call, "s"), "s", "bske")
            if stop is not None:
                spoilt |= arrange(jnp.where(is_bad, keys, -1).max(1), "bke", OUTPUT) >= stop
            if first is not None:
                earliest = jnp.where(is_bad, keys, jnp.iinfo(jnp.int32).max).min(1)
                spoilt |= arrange(earliest, "bke", OUTPUT) < first
        return spoilt

    def can_leak(self, call: Operands, options: Options) -> bool:
        """Returns whether low visible scores would give the masked keys some weight."""
        return self.fill > -math.inf and call.is_masked(options)

    def can_drop_nans(self, call: Operands) -> bool:
        """Returns whether a row's scores could all be -inf, and a `where` then hide its NaNs."""
        is_emptied = call.mask is not None and self.fill == -math.inf
        return self.selects and (is_emptied or call.bias is not None)

    def skipped_operands(self, call: Operands, options: Options) -> tuple[str, ...]:
        """Names the operands in whose masked part a NaN reaches the output of the plain code."""
        if not call.is_masked(options):
            return ()
        return ("value", "key") if self.how == "adds" else ("value",)

    def bias_limit(self, call: Operands, options: Options) -> float | None:
        """Returns what the bias must stay below for a masked key to have no weight, if anything."""
        is_added_to_fill = self.how in ("before_bias", "adds") and call.is_masked(options)
        return -self.fill / 4 if is_added_to_fill and call.bias is not None else None

    def has_high_bias(self, call: Operands, options: Options) -> Array | bool:
        limit = self.bias_limit(call, options)
        return limit is not None and ~(call.bias.astype(accumulator(call.bias)) < limit).all()

    def _averages(self, call: Operands, options: Options) -> bool:
        """Returns whether the mask can leave a row no key, which then weighs all keys alike."""
        return call.mask is not None and self.how == "replaces" and self.can_leak(call, options)

    def _unseeing_rows(self, call: Operands, options: Options) -> Array:
        """Returns the rows that the mask leaves no key, where those need no dense formula.

        They are usual in a padded batch, and get the mean of the values or 0.
        """
        rows = [call.sizes[dim] for dim in ROWS]
        if call.mask is None or not (self._averages(call, options) or self.how == "softmax_where"):
            return jnp.zeros(rows, bool)
        return jnp.broadcast_to(masking.sees_nothing(call, options), rows)

    def _doubtful_rows(self, call: Operands, options: Options, top: Array, total: Array) -> Array:
        """Returns the rows whose visible scores may not outweigh the fill."""
        # A top above half the fill is so far above the fill that masked keys get a weight of 0.
        return (total == 0) | ((top <= self.fill / 2) & self.can_leak(call, options))

    def _dense(
        self, call: Operands, options: Options, first: Array | int, sinks: Array | None = None
    ) -> Attended:
        """Attends as the plain code does. The first query is at position `first`."""
        wide, visible = accumulator(call.query), _visible(call, options, first)
        matmul = functools.partial(jnp.einsum, preferred_element_type=wide)
        scores = matmul("btkgh,bskh->bkgts", call.query, call.key) * options.scale
        scores = self.apply(apply_cap(scores, options.softcap), call.bias, visible)
        top = lax.stop_gradient(scores).max(-1, keepdims=True)
        sunk = None if sinks is None else sinks.astype(wide)[..., None]
        top = top if sunk is None else jnp.maximum(top, lax.stop_gradient(sunk))
        weights = jnp.exp(scores - top if self.shifts else scores)
        total = weights.sum(-1, keepdims=True)
        weights /= total if sunk is None else total + jnp.exp(sunk - top if self.shifts else sunk)
        if self.how == "softmax_where" and visible is not None:
            weights = jnp.where(visible, weights, 0.0)
        if self.selects:
            weights = jnp.where(call.kept, weights, 0.0)
        weights = apply_dropout(weights, call.kept, options)
        output = matmul("bkgts,bske->btkge", weights.astype(call.value.dtype), call.value)
        top = jnp.maximum(top, jnp.finfo(wide).min)  # As in a kernel, it is never -inf.
        total = jnp.exp(scores - top).sum(-1)
        total = total if sunk is None else total + jnp.exp(sunk - top)[..., 0]
        return output.astype(call.query.dtype), top[..., 0], total


def _equal_weights(call: Operands, options: Options) -> Array:
    """Returns the weights of a query that sees no key, after dropout."""
    share = jnp.full(call.sizes["s"], 1 / call.sizes["s"], accumulator(call.value))
    return apply_dropout(share, call.kept, options)


def _with_dropped_means(call: Operands, options: Options, rows: Array, output: Array) -> Array:
    """Gives the queries that see no key the mean of the values that dropout keeps."""

    def average(output: Array) -> Array:
        means = jnp.einsum("bkgts,bske->btkge", _equal_weights(call, options), call.value)
        return jnp.where(arrange(rows, ROWS, OUTPUT), means.astype(output.dtype), output)

    return lax.cond(rows.any(), average, lambda same: same, output)


def _with_dropped_shares(
    call: Operands, options: Options, rows: Array, cotangent: Array, dvalue: Array
) -> Array:
    """Adds the gradient that the values get through `_with_dropped_means`."""

    def add(dvalue: Array) -> Array:
        seed = jnp.where(arrange(rows, ROWS, OUTPUT), cotangent, 0)
        shares = jnp.einsum("bkgts,btkge->bske", _equal_weights(call, options), seed)
        return (dvalue + shares).astype(dvalue.dtype)

    return lax.cond(rows.any(), add, lambda same: same, dvalue)


def _positions(call: Operands, dim: str) -> Array:
    return jnp.arange(call.sizes[dim], dtype=jnp.int32)


def _visible(call: Operands, options: Options, first: Array | int) -> Any:
    rows = first + _positions(call, "t")
    return masking.visible(call, options, rows[:, None], _positions(call, "s"))


def any_not_finite(*arrays: Array) -> Array:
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


def _split(operands: Sequence[Any]) -> tuple[Operands, Sequence[Array]]:
    """Returns the usual operands, and the sinks if they follow."""
    count = len(Operands._fields)
    return Operands(*operands[:count]), operands[count:]


def _cut_sinks(sinks: Sequence[Array], start: Array) -> list[Array]:
    return [_rows(array, start, 3) for array in sinks]


def _overwrite(whole: Array, piece: Array, dims: str, start: Array, chosen: Array) -> Array:
    """Puts the chosen rows of a step's result in their place, in an array with axes `dims`."""
    axis = dims.index("t")
    piece = jnp.where(arrange(chosen, ROWS, dims), piece, _rows(whole, start, axis))
    return lax.dynamic_update_slice_in_dim(whole, piece, start, axis)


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
        work = functools.partial(visit, start, chosen)
        return pending, lax.cond(chosen.any(), work, lambda same: same, carry)

    return lax.while_loop(lambda state: state[0].any(), step, (wanted, carry))[1]
