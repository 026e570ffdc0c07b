"""jnp formulations that pay on XLA:CPU only."""
