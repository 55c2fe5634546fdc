"""Scores of semantic occupancy forecasts."""
