"""The ops. Each module holds a family's public functions, their checks and their `Kernel`s."""
