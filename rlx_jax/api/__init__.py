"""The functions that take a user's own function or model: `fuse`, `accelerate` and `compare`."""
