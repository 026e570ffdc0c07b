"""jnp formulations that are faster than the common ones on XLA:CPU only."""
