"""Validation of data: limits, poses and labels."""
