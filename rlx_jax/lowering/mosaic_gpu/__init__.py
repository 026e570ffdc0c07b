"""Pallas Mosaic GPU kernels.

A program is a warpgroup of 128 threads, or two, and its values are tiles in their registers. The
kernels are built from these parts:

- `launching` starts programs, on a GPU or in the interpreter.
- `registers` spreads a tile over the threads, and reads and writes it.
- `formulas` runs the common lowerings' arithmetic on such tiles.
- `blocks` cuts a matrix of any shape into tiles. What is built on it also runs on a T4.
- `tensor_cores` and `streams` multiply tiles and fetch their operands. They hide the differences
  between Ampere, Hopper and Blackwell, so that each kernel has one body.
"""
