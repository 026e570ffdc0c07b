"""cuDNN's flash attention, through `jax.nn.dot_product_attention`."""

import dataclasses
import functools
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from rlx_jax.ir import compat
from rlx_jax.lowering.borrowed import Linearized, without_dead_code
from rlx_jax.lowering.common.attention import masking, passes
from rlx_jax.lowering.common.attention.loops import FEW_QUERIES
from rlx_jax.lowering.common.attention.operands import (
    OUTPUT,
    ROWS,
    SCORES,
    Operands,
    Options,
    arrange,
)
from rlx_jax.lowering.common.attention.tile import Saved
from rlx_jax.lowering.common.sources.attention import PlainAttention
from rlx_jax.lowering.contract import Launch, Lowering
from rlx_jax.lowering.cudnn.batching import LARGEST_BATCH, folding_vmap

_LARGE_BIAS = 2**10  # A logsumexp beyond this has lost digits that the backward needs.
_DETERMINISTIC = r"xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1|\s|$)"


def unsupported_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    call = Operands(*operands)
    sizes, dtype, capability = call.sizes, call.query.dtype, launch.target.compute_capability
    largest = 256 if capability == 90 else 128
    is_dense, source = call.bias is not None or call.mask is not None, launch.source
    objections = {
        f"takes float16 and bfloat16, not {dtype}": dtype.itemsize != 2,
        "cannot give masked keys the score that the plain code does": isinstance(
            source, PlainAttention
        )
        and not source.is_harmless(call, options),
        "has no soft cap": options.softcap is not None,
        "draws a dropout mask of its own, and not the given one": call.kept is not None,
        "takes no segment ids": call.key_segments is not None,
        "takes no query offset, and only a window that ends at the query": call.offset is not None
        or options.after not in (None, 0)
        or (options.before or 0) < 0,
        "takes a window only with as many queries as keys": options.before is not None
        and sizes["t"] != sizes["s"],
        f"takes one head size, a multiple of 8 up to {largest}": sizes["h"] != sizes["e"]
        or sizes["h"] % 8
        or sizes["h"] > largest,
        "takes a bias only of the query's dtype": call.bias is not None
        and call.bias.dtype != dtype,
        "trains with a bias or a mask only at even lengths": is_dense
        and passes.needs_statistics(launch, options)
        and (sizes["t"] % 2 or sizes["s"] % 2),
        "has no backward for a single query": launch.training and sizes["t"] == 1,
        "takes no single key": sizes["s"] == 1,
        f"takes batches of up to {LARGEST_BATCH:,}": sizes["b"] > LARGEST_BATCH,
    }
    found = next((reason for reason, holds in objections.items() if holds), None)
    return found or _version_reason(launch, call, options)


def _version_reason(launch: Launch, call: Operands, options: Options) -> str | None:
    """Says why the installed cuDNN refuses a call that others take, if it does."""
    version, capability = compat.cudnn_version(), launch.target.compute_capability
    # With no cuDNN, as when explaining for an absent GPU, a current one is assumed.
    name, version = ".".join(map(str, version or ())), version or (9, 99, 0)
    is_deterministic = re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", ""))
    objections = {
        f"has faults in its attention in version {name}": version in ((9, 10, 0), (9, 10, 1)),
        f"needs version 9.11 for this GPU, not {name}": capability == 103 and version < (9, 11),
        f"takes only a causal window in version {name}": version == (9, 14, 0)
        and options.before is not None
        and options.after is None,
        "has no deterministic backward for this GPU, except from 9.18.1 on with no bias or mask": (
            is_deterministic and capability >= 100 and launch.training
        )
        and (version < (9, 18, 1) or call.bias is not None or call.mask is not None),
    }
    return next((reason for reason, holds in objections.items() if holds), None)


def _is_dense(call: Operands, array: ShapeDtypeStruct) -> bool:
    """Returns whether a bias or a mask has an entry for every query and key."""
    return array.shape[3:] == (call.sizes["t"], call.sizes["s"])


def slower_reason(
    launch: Launch, *operands: ShapeDtypeStruct | None, options: Options
) -> str | None:
    call = Operands(*operands)
    if call.mask is not None:
        return "it would turn the mask into a dense bias, and skip no tile"
    if call.bias is not None and not _is_dense(call, call.bias):
        return "it would expand the bias to every query and key"
    if call.bias is not None and (call.query_lengths, call.key_lengths) != (None, None):
        return "it would need a copy of the bias for each sequence's length"
    if call.key_lengths is not None and call.sizes["t"] <= FEW_QUERIES:
        return "clearing the cache's padding for it costs more than a few queries do"
    if options.with_logsumexp and launch.training:
        return "the gradient of the logsumexp would cost it a second backward"
    return None


class _Call:
    """An attention call in cuDNN's terms.

    cuDNN takes a mask only as a bias. So if the call has either, everything that hides a key goes
    into one dense bias, and `hidden` marks those scores.

    A query that sees no key, which `is_empty` marks, is given some, and its results are ignored.
    """

    def __init__(self, call: Operands, options: Options) -> None:
        self.call, self.options = call, options
        self.hidden = None if call.bias is None and call.mask is None else self._find_hidden()
        self.shift: Array | float = 0.0
        if self.hidden is None:
            self.is_empty = self._find_empty_rows()
            return
        bias = 0.0 if call.bias is None else lax.stop_gradient(call.bias).astype(jnp.float32)
        top = jnp.where(self.hidden, -jnp.inf, bias).max(-1)
        self.is_empty = top == -jnp.inf
        # A softmax does not change if a constant is taken from a row. So where a row's largest bias
        # is far from 0, as with an additive mask of -1e9, that is taken off before cuDNN sees it.
        self.shift = jnp.where(self.is_empty | (abs(top) < _LARGE_BIAS), 0.0, top)

    def _over_scores(self) -> tuple[Operands, Array, Array]:
        """Returns the operands and the query and key positions, arranged like the scores."""
        rows, columns = (arrange(jnp.arange(self.call.sizes[d]), d, SCORES) for d in "ts")
        return self.call.over_scores(), rows, columns

    def _find_hidden(self) -> Array:
        """Returns which scores the mask, the window or the lengths hide."""
        placed, rows, columns = self._over_scores()
        visible = masking.visible(placed, self.options, rows, columns)
        # The first term is always false. It broadcasts the result over every query and key.
        return ((rows < 0) | (columns < 0)) | (False if visible is None else ~visible)

    def _find_empty_rows(self) -> Array:
        """Returns which queries the window and the lengths leave with no key."""
        placed, rows, _ = self._over_scores()
        first, stop = masking.key_range(placed, self.options, rows)
        first = 0 if first is None else jnp.maximum(first, 0)
        return ((rows < 0) | (False if stop is None else stop <= first))[..., 0]

    def _dense_mask(self) -> Array | None:
        """Returns cuDNN's mask, for a call with no bias. Unlike a bias, it has no gradient."""
        if self.hidden is None or self.call.bias is not None:
            return None
        return lax.collapse(~self.hidden | self.is_empty[..., None], 1, 3)

    def _dense_bias(self, bias: Array | None) -> Array | None:
        """Returns the `[b, heads, t, s]` bias that cuDNN gets, or None if it needs none."""
        if self.hidden is None or bias is None:
            return None
        dtype = self.call.query.dtype
        # As in JAX's own masks for cuDNN, bfloat16 stays far from its lowest value, because cuDNN
        # goes wrong when it subtracts two such numbers.
        lowest = -(2.0**40) if dtype == jnp.bfloat16 else float(jnp.finfo(dtype).min)
        shifted = bias.astype(jnp.float32) - jnp.asarray(self.shift)[..., None]
        dense = jnp.where(self.hidden, lowest, jnp.maximum(shifted, lowest))
        return lax.collapse(jnp.where(self.is_empty[..., None], 0.0, dense).astype(dtype), 1, 3)

    def attend(self, query: Array, key: Array, value: Array, bias: Array | None) -> Array:
        """Returns the `[b, t, heads, e]` output, which may hold anything in the empty rows."""
        call = self.call._replace(query=query, key=key, value=value).clear_padding()
        options, lengths = self.options, [call.query_lengths, call.key_lengths]
        if self.hidden is not None:  # The bias holds the lengths and the window.
            options, lengths = dataclasses.replace(options, before=None), [None, None]
        elif options.before is not None and call.key_lengths is not None:
            reach = call.key_lengths + options.before  # The queries from here on see nothing.
            own = call.sizes["t"] if call.query_lengths is None else call.query_lengths
            lengths[0] = jnp.minimum(own, reach)
        # No length may be 0, so that cuDNN never sees a sequence with nothing in it.
        lengths = [None if array is None else jnp.maximum(array, 1) for array in lengths]
        return jax.nn.dot_product_attention(
            lax.collapse(call.query, 2, 4),
            call.key,
            call.value,
            self._dense_bias(bias),
            self._dense_mask(),
            scale=options.scale,
            is_causal=options.after == 0,
            query_seq_lengths=lengths[0],
            key_value_seq_lengths=lengths[1],
            local_window_size=None if options.before is None else (options.before, 0),
            implementation="cudnn",
        )

    def linearize(self, with_bias: bool) -> Linearized:
        call, sizes = self.call, self.call.sizes
        attend = self.attend if with_bias else functools.partial(self.attend, bias=call.bias)
        rows = sizes["b"], sizes["k"] * sizes["g"], sizes["t"]
        return Linearized.of(attend, *call[: 3 + with_bias], rows=rows)

    def zero_empty_rows(self, array: Array) -> Array:
        """Clears the queries that see no key, in an array with dimensions `OUTPUT`."""
        if self.call.query_lengths is None and not masking.may_see_nothing(self.call, self.options):
            return array
        return jnp.where(arrange(self.is_empty, ROWS, OUTPUT), 0, array)


def _forward(launch: Launch, options: Options, call: Operands) -> passes.Results:
    cudnn, rows = _Call(call, options), [call.sizes[dim] for dim in ROWS]
    if passes.needs_statistics(launch, options):
        linearized = cudnn.linearize(with_bias=False)
        output, logsumexp = linearized.output, linearized.logsumexp.reshape(rows)
    else:
        output, logsumexp = cudnn.attend(*call[:4]), jnp.zeros(rows, jnp.float32)
    # The residuals must satisfy `logsumexp = top + log(total)`, with a total of 0 for an empty row.
    # A shift stays apart in `top`, since adding it would round away cuDNN's logsumexp.
    is_shifted = cudnn.shift != 0
    top = jnp.where(cudnn.is_empty, 0.0, jnp.where(is_shifted, cudnn.shift, logsumexp))
    total = jnp.where(cudnn.is_empty, 0.0, jnp.exp(jnp.where(is_shifted, logsumexp, 0.0)))
    output = cudnn.zero_empty_rows(output.reshape(call.query.shape))
    total = jnp.broadcast_to(total, rows)
    return passes.forward_results(
        options, passes.average_empty_rows(call, options, (output, top, total))
    )


def _differentiate(
    with_bias: bool, options: Options, call: Operands, output: Array, saved: Saved, cotangent: Array
) -> passes.Gradients:
    """Runs cuDNN's backward on the saved output and logsumexp."""
    cudnn = _Call(call, options)
    linearized = cudnn.linearize(with_bias)
    # An empty row has no cotangent, and a logsumexp that keeps its weights at 0.
    logsumexp = jnp.where(cudnn.is_empty, 1e30, saved.top - cudnn.shift + saved.log_total)
    output, seed = (lax.collapse(a, 2, 4) for a in (output, cudnn.zero_empty_rows(cotangent)))
    dquery, dkey, dvalue, *dbias = linearized.pull_back(output, lax.collapse(logsumexp, 1, 3), seed)
    return cudnn.zero_empty_rows(dquery), dkey, dvalue, dbias[0] if dbias else None


def _backward(launch: Launch, options: Options, call: Operands, *others: Any) -> Operands:
    inputs, (output, _, _) = (*call, *others), others[0]

    def differentiate(
        call: Operands, options: Options, saved: Saved, cotangent: Array
    ) -> passes.Gradients:
        f = functools.partial(_differentiate, launch.wanted[3], options)
        gradients = without_dead_code(f, call, output, saved, cotangent)
        if not options.with_logsumexp:
            return gradients
        # cuDNN's backward takes no cotangent for the logsumexp. But with values of 0, a score's
        # gradient is its weight times `-output · cotangent`, and those two can be anything.
        first = jnp.zeros_like(output).at[..., 0].set(1)
        no_values = call._replace(value=jnp.zeros_like(call.value))
        more = without_dead_code(f, no_values, -first, saved, first * inputs[-1][..., None])
        dquery, dkey, _, dbias = jax.tree.map(jnp.add, gradients, more)
        return dquery, dkey, gradients[2], dbias

    return Operands(*passes.backward_with(differentiate, *inputs, options=options))


def forward(launch: Launch, *operands: Array | None, options: Options) -> passes.Results:
    return folding_vmap(functools.partial(_forward, launch, options))(Operands(*operands))


def backward(launch: Launch, *inputs: Any, options: Options) -> tuple[Array | None, ...]:
    count, run = len(Operands._fields), functools.partial(_backward, launch, options)
    return folding_vmap(run, has_dbias=launch.wanted[3])(Operands(*inputs[:count]), *inputs[count:])


LOWERING = Lowering(
    forward, backward, unsupported_reason=unsupported_reason, slower_reason=slower_reason
)
