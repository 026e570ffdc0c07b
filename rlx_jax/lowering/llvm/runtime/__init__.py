"""Compiling a kernel, and running it as an FFI call on XLA's thread pool."""
