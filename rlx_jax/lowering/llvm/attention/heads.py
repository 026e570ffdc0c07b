"""One key head of one sequence, as a kernel sees it."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlx_jax.lowering.common.attention.operands import Operands, Options
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.lowering.llvm.language import (
    Index,
    Ref,
    Span,
    Value,
    Variable,
    lane_any,
    loop,
    machine,
    maximum,
    minimum,
    round_up,
    soft_cap,
    spans,
    splat,
    when,
    where,
)


def work_of(call: Operands) -> int:
    """Returns the size of a forward, in the unit of `launch_kernel`'s `work`."""
    sizes = call.sizes
    return (call.key.size + call.value.size) * (1 + sizes["t"] * sizes["g"] // 16)


def keys_in_a_tile(call: Operands, wanted: int) -> int:
    """Returns how many keys a tile has, which is a multiple of every vector width."""
    sizes = call.sizes
    # Wide heads get half as many, so that the packed tile stays in the second-level cache.
    return round_up(min(wanted // (1 + (sizes["h"] + sizes["e"] > 256)), sizes["s"]), 16)


class Scores(NamedTuple):
    """One vector of a row's scores."""

    span: Span
    values: Value
    """They are -inf where a key does not exist. A hidden key's is that too, or the source's."""
    slope: Value | None
    """The derivative of the soft cap."""
    seen: Value | None
    """The keys whose scores were not replaced by a fill, if any may have been."""


class Head:
    """One key head of one sequence, with the queries of its whole group as rows.

    Row `t · G + g` is the query at position `t` of the `g`-th head of the group. So positions never
    fall from one row to the next, and a range of rows sees a range of keys.
    """

    def __init__(
        self,
        call: Operands,
        options: Options,
        source: PlainAttention | None,
        batch: Index,
        head: Index,
    ) -> None:
        self.source = source
        self.is_filled = bool(source) and call.is_masked(options)
        """Whether it masks as plain code does, so that `source.py` must say what it may skip."""
        self.bias_limit = source.bias_limit(call, options) if source else None
        self.options, self._batch, self._head, sizes = options, batch, head, call.sizes
        self.group, self.all_keys = sizes["g"], sizes["s"]
        self.key, self.value = self.of_keys(call.key), self.of_keys(call.value)
        self.bias, self.mask, self._kept = (
            ref and ref.broadcast()[batch, head] for ref in (call.bias, call.mask, call.kept)
        )
        queries, keys, offset, self._query_segments, self._key_segments = (
            ref and ref.broadcast()[batch] for ref in call[5:10]
        )
        self.rows: Index = self.group * (sizes["t"] if queries is None else _wide(queries))
        """The number of rows that are not padding. Nothing of the others is read."""
        self.keys: Index = sizes["s"] if keys is None else _wide(keys)
        """The number of keys that are not padding."""
        self._offset: Index = 0 if offset is None else _wide(offset)

    def of_keys(self, array: Ref) -> Ref:
        """Returns this head's matrix in an array that is laid out like the keys."""
        return array.transpose(0, 2, 1, 3)[self._batch, self._head]

    def vector(self, array: Ref, row: Index) -> Ref:
        """Returns a row's part of an array that is laid out like the queries."""
        return array[self._batch, row // self.group, self._head, row % self.group]

    def place(self, row: Index) -> tuple[Index, ...]:
        """Returns a row's index in an array of statistics, or that of its line of the bias."""
        return self._batch, self._head, row % self.group, row // self.group

    def window(self, row: Index) -> "tuple[Index | None, Index | None]":
        """Returns the first key that a row's position allows, and one past the last.

        Either is None if there is no such limit.
        """
        # A causal mask is the window with `after` = 0 and no `before`.
        position, before, after = row // self.group + self._offset, *self._reach
        return (
            None if before is None else position - before,
            None if after is None else position + (after + 1),
        )

    @property
    def _reach(self) -> tuple[int | None, int | None]:
        return self.options.before, self.options.after

    def allowed(self, top: Index, rows: Index, first: Index, stop: Index) -> tuple[Index, Index]:
        """Narrows a range of keys to those that the positions of some rows allow."""
        # The window only moves forward, so the first and the last row bound it for all.
        low, high = self.window(top)[0], self.window(top + rows - 1)[1]
        first, stop = first if low is None else maximum(first, low), minimum(stop, self.keys)
        return first, maximum(stop if high is None else minimum(stop, high), first)

    def live(self, top: Index, rows: Index, first: Index, stop: Index) -> tuple[Index, Index]:
        """Narrows a range of keys to those that some rows' positions, mask and segments allow.

        The range may still hold hidden keys. It is empty if the rows see none at all.
        """
        first, stop = self.allowed(top, rows, first, stop)
        if not self.mask and not self._key_segments:
            return first, stop
        ids = self._segment_range(top, rows) if self._key_segments else None
        lowest, highest = Variable(stop), Variable(first)
        for span in spans(stop - first, first):
            seen = self._seen_by_any(top, rows, span)
            if ids:
                # A key whose id lies outside the rows' range of ids matches none of them.
                seen &= (self._key_segments[span] >= ids[0]) & (self._key_segments[span] <= ids[1])
            with when(lane_any(span.keep(seen, False))):
                lowest.value = minimum(lowest.value, span.start)
                highest.value = minimum(span.start + machine().lanes, stop)
        return lowest.value, highest.value

    def _segment_range(self, top: Index, rows: Index) -> tuple[Value, Value]:
        low, high = (Variable(self._query_segments[top // self.group]) for _ in range(2))
        for row in loop(top, top + rows):
            own = self._query_segments[row // self.group]
            low.value, high.value = minimum(low.value, own), maximum(high.value, own)
        return low.value, high.value

    def _seen_by_any(self, top: Index, rows: Index, span: Span) -> Value:
        seen = Variable(splat(not self.mask))
        if self.mask:
            # If all rows share the mask, one of them is enough.
            for row in loop(top, top + (rows if any(self.mask.strides[:2]) else 1)):
                seen.value |= self.mask[*self.place(row)[2:], span]
        return seen.value

    @property
    def changes_products(self) -> bool:
        """Whether a score is anything but the scaled dot product of a query and a key."""
        parts = *self._reach, self.options.softcap, self.bias, self.mask, self._key_segments
        return any(part is not None for part in parts)

    def scores(self, row: Index, products: Ref, first: Index, count: Index) -> Iterator[Scores]:
        """Loops over a row's scores, given its dot products with the keys from `first` on."""
        bias, sees = self.bias and self.bias[self.place(row)[2:]], self.sees(row)
        source = self.source if self.is_filled else None
        for span in spans(count):
            scores, slope = soft_cap(products[Span(span.start)], self.options.softcap)
            seen = sees(span + first)
            if source and source.how == "before_bias":
                scores = where(seen, scores, source.fill)
            if bias:
                scores += bias[span + first]
            if not source:
                hidden = scores if seen is None else where(seen, scores, -math.inf)
                yield Scores(span, hidden, slope, None)
                continue
            if source.how != "before_bias":
                filled = scores + source.fill if source.how == "adds" else source.fill
                scores = where(seen, scores, filled)
            seen = None if source.how == "adds" else seen
            yield Scores(span, span.keep(scores, -math.inf), slope, seen)

    def dropout(self, row: Index) -> Callable[[Value, Span], Value]:
        """Returns a function that applies a row's dropout to its weights for some keys."""
        if not self._kept:
            return lambda weights, keys: weights
        kept = self._kept[self.place(row)[2:]]
        return lambda weights, keys: weights * where(kept[keys], self.options.dropout_scale, 0.0)

    def sees(self, row: Index) -> Callable[[Span], Any]:
        """Returns a function that says which keys of a span exist and are visible to a row.

        That function returns None if all of them are.
        """
        mask = self.mask and self.mask[self.place(row)[2:]]
        own = self._query_segments[row // self.group] if self._key_segments else None
        low, high = self.window(row)

        def seen(keys: Span) -> Value | None:
            conditions = [
                keys.mask,
                None if low is None else keys.indices >= low,
                None if high is None else keys.indices < high,
                mask and mask[keys],
                None if own is None else self._key_segments[keys].equals(own),
            ]
            given = [condition for condition in conditions if condition is not None]
            return functools.reduce(operator.and_, given) if given else None

        return seen


def _wide(number: Value) -> Value:
    return number.cast("sext", "i64")
