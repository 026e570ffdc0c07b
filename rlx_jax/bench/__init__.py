"""Measuring kernels, and compiling them for devices that are absent."""
