"""Pallas Mosaic GPU kernels. They need no tensor cores, so they run from the T4 on."""
