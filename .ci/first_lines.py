"""Runs the README's first lines on an NNX model, with whatever a plain install has brought."""

import re
from pathlib import Path

import jax
import numpy as np
from flax import nnx

readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
rngs, batch = nnx.Rngs(0), jax.random.normal(jax.random.key(0), (2, 8, 16))
stock = nnx.Sequential(
    nnx.LayerNorm(16, rngs=rngs), nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
)
train_step = nnx.jit(nnx.value_and_grad(lambda model, batch: (model(batch) ** 2).sum()))

names = {"model": stock, "batch": batch, "train_step": train_step}
exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], names)

assert len(names["rlx"].explain(train_step, names["model"], batch)) == 4
np.testing.assert_allclose(train_step(names["model"], batch)[0], train_step(stock, batch)[0], 1e-5)
print(f"The README's first lines work on JAX {jax.__version__}.")
