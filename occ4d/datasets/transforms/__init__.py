"""Transforms from a window's record to a model's input."""
