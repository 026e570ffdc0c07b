"""The ops on symmetric positive-definite matrices, which `rlx_jax.spd` exports."""
