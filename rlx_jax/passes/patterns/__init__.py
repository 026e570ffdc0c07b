"""Patterns that *raise* plain code: they find a kernel's formula in it, and call the kernel.

`passes.matcher` explains the terms, frames and digits in which they are written.
"""
