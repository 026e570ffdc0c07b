"""What `jax.nn` exposes of cuDNN."""
