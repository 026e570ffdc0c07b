"""Checking a program against a backend's claim, and rewriting it to fit that claim."""
