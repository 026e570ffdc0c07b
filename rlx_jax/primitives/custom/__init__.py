"""Ops that users register. They go through the same factory as the library's own."""
