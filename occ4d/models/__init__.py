"""The base forecaster, shared layers, losses and baselines."""
