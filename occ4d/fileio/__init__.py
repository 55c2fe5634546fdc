"""Atomic files, archives, caches, pickles and forecast files."""
