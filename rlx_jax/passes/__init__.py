"""Analyses and rewrites of traced programs."""
