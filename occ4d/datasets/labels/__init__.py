"""Semantic grids, instance labels and driving commands."""
