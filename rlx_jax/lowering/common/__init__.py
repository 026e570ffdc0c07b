"""Portable jnp: the meaning of every kernel."""
