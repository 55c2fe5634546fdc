"""Scores of instance forecasts."""
