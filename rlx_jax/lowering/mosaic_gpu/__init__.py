"""Pallas Mosaic GPU kernels. They need no tensor cores, so they run on a T4 and anything newer."""
