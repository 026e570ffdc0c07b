"""Checks a program against the kinds that a backend claims, and rewrites it to fit them."""
