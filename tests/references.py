"""Each op's reference, under the op's name, so that this module can stand in for `rlx_jax`."""

from rlx_jax.bench.specs import SPECS

globals().update({name: spec.reference for name, spec in SPECS.items()})
