"""Ops that users register. Each becomes a `Kernel`, just as the library's own ops do."""
