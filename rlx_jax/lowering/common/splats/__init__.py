"""Rendering 3D Gaussian splats (Kerbl et al., 2023).

`projection` turns Gaussians into `footprints` on the screen, `binning` lists those that touch each
tile, and a blender such as `loops` draws the tiles. `stages` joins these steps into kernels.
"""
