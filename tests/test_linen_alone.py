"""`flax.nnx` lags behind some JAX releases, and Linen models must not need it."""

import subprocess
import sys

PROGRAM = """
import sys
sys.modules["flax.nnx"] = None

import jax, numpy as np
from flax import linen as nn
import rlx_jax as rlx

stock = nn.Sequential([nn.LayerNorm(), nn.MultiHeadAttention(2)])
fast, x = rlx.accelerate(stock), np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
variables = jax.jit(stock.init)(jax.random.key(0), x)
np.testing.assert_allclose(*(jax.jit(m.apply)(variables, x) for m in (fast, stock)), atol=1e-5)
print(*(entry.kind for entry in rlx.explain(fast.apply, variables, x)))
"""


def test_accelerate_and_explain_without_nnx():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert output.split() == ["layer_norm", "attention"]
