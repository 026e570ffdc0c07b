"""A Flax that does not fit its JAX."""

import importlib.metadata
import subprocess
import sys

import jax

from rlx_jax.flax_common.versions import FIX

PROGRAM = """
import sys
sys.modules["flax.nnx.graphlib"] = sys.modules["flax.linen.module"] = None

import rlx_jax as rlx
for api in ("nnx", "linen"):
    try:
        getattr(rlx, api)
    except ImportError as error:
        print(repr(str(error)))
"""


def test_the_error_names_both_versions_and_the_fix():
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).splitlines()
    pair = f"Flax {importlib.metadata.version('flax')} cannot be imported on JAX {jax.__version__}"
    assert [pair in line and FIX in line for line in lines] == [True, True]
