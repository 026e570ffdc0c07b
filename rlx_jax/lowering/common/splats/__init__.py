"""Rendering Gaussian splats."""
