"""Judges whether the two sides of a comparison differ by more than rounding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlx_jax.api.contenders import Contender, Contenders, Results

# By default these devices round a float32 matmul's operands, to TF32 and to bfloat16.
_MATMUL_EPSILON = {"gpu": 2.0**-10, "tpu": 2.0**-7}
_MASK = 1e9  # A value this large that both sides share is a mask, which must not set the scale.
_NOISE_FACTOR = 3  # How many times the stock side's own noise a difference may be.
_MOST_NOISE = 0.25  # Noise excuses no difference above this part of the largest array's scale.


class Verdict(NamedTuple):
    """Whether the results match, the largest relative error, and the array that has it."""

    matches: bool
    error: float
    where: str


class _Difference(NamedTuple):
    """How two versions of an array differ. Each number is a root mean square."""

    where: str
    distance: float
    scale: float
    largest_scale: float


def judge(contenders: Contenders) -> Verdict:
    """Runs both sides, and compares every array that they return."""
    stock, fused, epsilon = contenders
    want = stock.results()
    platform = next(iter(want.outputs[0].devices())).platform
    if jax.config.values["jax_default_matmul_precision"] not in ("highest", "float32"):
        epsilon = max(epsilon, _MATMUL_EPSILON.get(platform, 0.0))
    # This is 7e-5 for float32 and 0.05 for bfloat16: many roundings, but far less than a mistake.
    tolerance = epsilon**0.6
    floor = 2 * epsilon / tolerance
    differences = list(_differences(fused.results(), want, floor))
    limits = [tolerance * each.scale for each in differences]
    errors = [_ratio(each.distance, each.scale) for each in differences]
    if tolerance < max(errors) < math.inf:
        # Some programs magnify rounding: a ReLU's gradient jumps when its input crosses zero. So
        # the stock side is asked how far its own results move when its inputs are rounded anew.
        noise = _differences(_run_jittered(stock, epsilon), want, floor)
        limits = [
            max(limit, min(_NOISE_FACTOR * each.distance, _MOST_NOISE * each.largest_scale))
            for limit, each in zip(limits, noise, strict=True)
        ]
    failed = [i for i, each in enumerate(differences) if not each.distance <= limits[i]]
    worst = max(failed or range(len(errors)), key=errors.__getitem__)
    return Verdict(not failed, errors[worst], differences[worst].where)


def _differences(got: Results, want: Results, floor: float) -> Iterator[_Difference]:
    """Yields the difference of each array.

    A gradient that is zero in exact arithmetic, like a key bias's, is all rounding error. So an
    array's scale includes `floor` times that of all the arrays of its kind.
    """
    for kind, ours, theirs in zip(("output", "state", "gradient"), got, want, strict=True):
        if len(ours) != len(theirs):
            yield _Difference(f"the number of {kind} arrays", math.inf, 0.0, 0.0)
            continue
        measures = list(map(_measure, ours, theirs))
        count = sum(size for _, _, size in measures)
        overall = math.sqrt(sum(scale * scale * size for _, scale, size in measures) / (count or 1))
        largest = max((scale for _, scale, _ in measures), default=0.0)
        for index, (array, (distance, scale, _)) in enumerate(zip(theirs, measures, strict=True)):
            where = f"{kind} {index}, {array.dtype}{list(array.shape)}"
            yield _Difference(where, distance, scale + floor * overall, largest)


def _measure(got: jax.Array, want: jax.Array) -> tuple[float, float, int]:
    """Returns the root mean squares of `got - want` and of `want`, and how many floats they cover.

    The first is infinite if the arrays differ in type, or in any integer, NaN or infinity.
    """
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf, 0.0, 0
    if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    ours, theirs = np.asarray(got).ravel(), np.asarray(want).ravel()
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return (0.0 if np.array_equal(ours, theirs) else math.inf), 0.0, 0
    wide = np.complex128 if jnp.issubdtype(want.dtype, jnp.complexfloating) else np.float64
    error, total, count, chunk = 0.0, 0.0, 0, 2**20  # Whole, an embedding would take gigabytes.
    for start in range(0, theirs.size, chunk):
        a, b = (side[start : start + chunk].astype(wide) for side in (ours, theirs))
        is_shared = ((a == b) & (np.abs(b) >= _MASK)) | (np.isnan(a) & np.isnan(b))
        a, b = a[~is_shared], b[~is_shared]
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            return math.inf, 0.0, 0
        error += float(np.vdot(a - b, a - b).real)
        total += float(np.vdot(b, b).real)
        count += b.size
    return math.sqrt(error / (count or 1)), math.sqrt(total / (count or 1)), count


def _ratio(distance: float, scale: float) -> float:
    return distance / scale if scale else (math.inf if distance else 0.0)


def _run_jittered(side: Contender, epsilon: float) -> Results:
    """Runs a side with each float input moved at random, by about as much as rounding moves it."""
    # In float32, a kernel's reordered sums move a value by several units in the last place.
    size = epsilon if epsilon > 1e-4 else 8 * epsilon
    generator = np.random.default_rng(0)

    def jitter(array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.floating) or array.weak_type:
            return array
        values = np.asarray(array)
        steps = generator.integers(-1, 2, array.shape, np.int8)
        wide = np.float64 if array.dtype == np.float64 else np.float32
        with np.errstate(over="ignore", invalid="ignore"):
            moved = (values.astype(wide) * (1 + wide(size) * steps)).astype(array.dtype)
        return jax.device_put(np.where(np.isfinite(moved), moved, values), array.sharding)

    return side.compiled(list(map(jitter, side.arrays)), side.cotangents)
