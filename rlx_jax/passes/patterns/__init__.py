"""Patterns that find a kernel in plain code."""
