"""Grids, poses and warps, as plain tensor functions."""
