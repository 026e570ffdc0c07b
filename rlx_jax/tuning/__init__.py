"""Measures the lowerings of the kernel calls that a function makes."""
