"""Portable jnp bodies, which define what every kernel computes and run on any device."""
