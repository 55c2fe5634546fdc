"""Paired comparisons of results on the same windows. Nothing here imports PyTorch."""

from occ4d.reporting.comparison.writing import write_comparison

__all__ = ["write_comparison"]
