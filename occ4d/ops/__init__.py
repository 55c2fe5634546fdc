"""Optimised kernels, each with the reference implementation that it is tested against."""
