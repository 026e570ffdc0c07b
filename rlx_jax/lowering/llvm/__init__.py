"""Vector code for CPUs, generated with LLVM for each call's own shapes and options.

`language` is what the kernels are written in, and `runtime` compiles them and runs them inside XLA.
The other modules are the kernels.
"""
