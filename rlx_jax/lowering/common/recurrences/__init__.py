"""Recurrences along axis 1 of `[batch, time, ...]` arrays."""
