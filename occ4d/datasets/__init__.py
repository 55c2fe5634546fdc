"""Readers, windows, transforms and samplers."""
