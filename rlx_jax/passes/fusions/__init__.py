"""Patterns that join a kernel and its neighbours into one."""
