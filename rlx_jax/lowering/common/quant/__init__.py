"""Quantised numbers and packed weights."""
