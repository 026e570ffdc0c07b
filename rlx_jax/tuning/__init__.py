"""Measuring the lowerings of the calls that a function makes."""
