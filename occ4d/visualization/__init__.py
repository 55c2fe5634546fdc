"""Headless visualization."""

from occ4d import opencv  # noqa: F401
