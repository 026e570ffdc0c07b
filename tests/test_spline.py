"""What the conformance tests leave out of `spline_activation`."""

import jax
import numpy as np
import pytest
from support import normal, run_once

import rlx_jax as rlx


@pytest.mark.parametrize("policy", ["prefer_native", "force_common"])
def test_an_infinity_is_far_from_every_bump_and_a_nan_is_not(policy):
    x = np.float32([[np.inf, -np.inf, 3e38, np.nan] * 2])

    def with_slope(x):
        y, pull = jax.vjp(lambda x: rlx.spline_activation(x, normal(8, 5)), x)
        return y, *pull(normal(1, 8))

    with rlx.dispatch(policy):
        for got in run_once(with_slope, x):
            np.testing.assert_array_equal(got, np.where(np.isnan(x), np.nan, 0))
