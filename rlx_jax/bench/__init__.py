"""What each op must compute, how fast it runs, and whether it compiles for an absent device.

`specs/` has one `Spec` for each op. The conformance tests and the `rlx-jax` command both read it.
"""
