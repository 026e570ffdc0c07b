"""Natives that call NVIDIA's cuDNN, as far as `jax.nn` exposes it."""
