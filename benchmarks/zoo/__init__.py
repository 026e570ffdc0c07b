"""Other people's models, unmodified, under `rlx.fuse` and against stock JAX and PyTorch."""
