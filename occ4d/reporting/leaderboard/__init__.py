"""The leaderboard: measured and published results, ranked only where they are comparable.

Nothing here imports PyTorch or Numba, so that the command starts at once.
"""

from occ4d.reporting.leaderboard.writing import write_leaderboard

__all__ = ["write_leaderboard"]
