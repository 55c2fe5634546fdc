"""Depth error and Chamfer distance, against hand-computed cases."""

import numpy as np
import pytest

from occ4d.evaluation.protocols import Protocol
from occ4d.evaluation.semantic.depth import compute_depth_scores, count_depth_errors
from occ4d.geometry.grid import Grid

GRID = Grid((20, 12, 4), 0.5, (-2.0, -3.0, 0.0))
ORIGIN = 0.25, 0.25, 1.25


def test_scores_of_a_hit_a_miss_and_a_point_outside():
    prediction = np.ones((2, *GRID.shape), np.uint8)
    prediction[:, 14] = 0  # a wall from x = 5 to 5.5, which a ray along x leaves after 5.25 m
    ends = (4.25, 0.25, 1.25), (0.25, 2.25, 1.25), (0.25, -9, 1.25)
    sums = count_depth_errors(prediction, np.array([(0, *ORIGIN, *end) for end in ends]), GRID, 1)
    scores = compute_depth_scores(3 * sums, Protocol("a", 1, 2, [[1], [2]]), ["1s", "2s", "avg"])
    # The ray along y hits nothing, and leaves the grid after 2.75 m. The third is left out.
    expected = dict(
        depth_L1=(1.25 + 0.75) / 2,
        depth_AbsRel=100 * (1.25 / 4 + 0.75 / 2) / 2,
        chamfer=(1.25**2 + 0.75**2) / 2,
    )
    for name, value in expected.items():
        assert scores[name] == {"1s": pytest.approx(value), "2s": None, "avg": pytest.approx(value)}
