import math
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from occ4d.geometry.cameras import Cameras
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances, Masks
from occ4d.ops.rasteriser import rasterise_dense
from occ4d_lightrocc.criterion import LighTROccCriterion
from occ4d_lightrocc.matcher import HungarianMatcher
from occ4d_lightrocc.seeding import Votes, choose_seeds, compute_vote_losses
from occ4d_lightrocc.targets import Queries, Targets
from tests.ops.test_rasteriser import make_mixtures

GRID = Grid((24, 40, 8), 0.5, (-6.0, -10.0, -2.0))
DIAGONAL = math.sqrt(12**2 + 20**2 + 4**2)


def make_two_cameras():
    """Return cameras at the origin, facing +y and -y, with 64 x 32 images and three frames."""
    ahead = torch.tensor([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    poses = torch.stack([ahead, torch.diag(torch.tensor([-1.0, -1, 1, 1])) @ ahead])
    lens = torch.tensor([[40.0, 0, 31.5], [0, 40, 15.5], [0, 0, 1]])
    valid = torch.ones(3, 2, dtype=torch.bool)
    return Cameras(lens.expand(3, 2, 3, 3), poses.expand(3, 2, 4, 4), valid, (32, 64))


def make_targets(*paths):
    """Return targets with one voxel at each point of each seven-frame path; NaN means absent."""
    centres = np.array(paths, np.float32)
    cells = np.floor((np.nan_to_num(centres) - GRID.origin) / 0.5).astype(int)
    voxels = np.ravel_multi_index(np.moveaxis(cells, -1, 0), GRID.shape)
    runs = [
        [[] if np.isnan(c[0]) else [v] for c, v in zip(*track, strict=True)]
        for track in zip(centres, voxels, strict=True)
    ]
    truth = Instances(
        np.arange(len(paths)), np.ones(len(paths)), centres, Masks.from_voxel_lists(runs, 7)
    )
    return Targets.from_instances(truth, make_two_cameras(), torch.Size((4, 8)), GRID)


def make_random_queries(count):
    attention = torch.randn(count, 64).mul(3).softmax(-1).view(count, 2, 4, 8)
    return Queries(
        None, attention, 5 * torch.randn(count, 3, 3), torch.randn(count, 8), torch.randn(count, 2)
    )


AHEAD, BEHIND, ABSENT = [2.25, 8.25, 0.25], [0.25, -5.25, -1.25], [np.nan] * 3


def test_targets_by_hand():
    targets = make_targets([AHEAD] * 7, [AHEAD] * 2 + [ABSENT] * 5, [ABSENT] + [BEHIND] * 6)
    # Pixels (42.4, 14.3) of the first camera and (29.6, 25.0) of the second, in cells of 8.
    assert targets.silhouettes.nonzero().tolist() == [[0, 0, 1, 5], [1, 1, 3, 3]]
    assert targets.depths.nan_to_num(-1).tolist() == [[8.25, -1], [-1, 5.25]]
    assert targets.exists[:, 0].tolist() == [True, False]


@pytest.mark.parametrize("count", [2, 5])
def test_the_matcher_finds_the_cheapest_of_all_pairings(count):
    targets = make_targets([AHEAD] * 7, [ABSENT] + [BEHIND] * 6, [[-3.25, 6.25, 0.25]] * 7)
    for _ in range(20):
        queries = make_random_queries(count)

        def compute_cost(q, n, queries=queries):
            frames = [t for t in range(3) if targets.exists[n, t]]
            error = np.mean(
                [(queries.centres[q, t] - targets.centres[n, t]).abs().sum() for t in frames]
            )
            mass = max(1e-6, queries.attention[q][targets.silhouettes[n] > 0].sum())
            confidence = queries.confidence_logits[q].softmax(0)[1]
            return 10 * error / DIAGONAL - 0.3 * math.log(mass) - 0.2 * math.log(confidence)

        table = np.array([[compute_cost(q, n) for n in range(3)] for q in range(count)])
        wide = table if count < 3 else table.T
        min_cost = min(
            wide[range(len(wide)), p].sum() for p in permutations(range(wide.shape[1]), len(wide))
        )
        ((query, target),) = HungarianMatcher(GRID)([(queries, targets)])
        assert table[query, target].sum() == pytest.approx(min_cost, abs=1e-4)


def test_five_losses_by_hand():
    moving = [[2.25, 6.25, 0.25], [2.25, 7.25, 0.25], AHEAD, [2.25, 9.25, 0.25], [2.75, 9.25, 0.25]]
    targets = make_targets(moving + [ABSENT] * 2)
    attention = torch.zeros(2, 2, 4, 8)
    # Most attention is in the camera without the object.
    attention[1, 0, 1, 5], attention[1, 1, 0, 0] = (0.25, 0.75)
    depth = torch.full((2, 8), 0.5 / 7).index_fill(1, torch.tensor([3]), 0.5).log()
    confidence = torch.tensor([[0.9, 0.1], [0.2, 0.8]]).log()
    centres = torch.tensor(moving[:3]).expand(2, 3, 3) + torch.tensor([1.0, -2, 0])
    queries = Queries(None, attention, centres, depth, confidence)
    criterion, match = LighTROccCriterion(GRID, (2.0, 18.0)), (torch.tensor([1]), torch.tensor([0]))
    losses = criterion(queries, make_mixtures(2), torch.zeros(1, 4, 2), targets, match)
    expected = dict(
        confidence=-(0.05 * math.log(0.9) + math.log(0.8)) / 1.05,
        centre=0.3 * 3,
        attention=-math.log(0.25),
        depth=-math.log(0.5),  # 8.25 m is in the fourth bin of 2 m
        trajectory=(5 * 1.0 + 0.5) / 6,
    )
    for name, value in expected.items():
        assert losses[f"loss_{name}"] == pytest.approx(value, abs=1e-4), name


@pytest.mark.parametrize("stride", [(1, 1, 1), (4, 2, 2)])
def test_the_occupancy_loss_matches_a_dense_reference(stride):
    shapes = make_mixtures(3 * 2)
    shapes = replace(
        shapes, means=shapes.means.requires_grad_(), scales=shapes.scales.requires_grad_()
    )
    with torch.no_grad():  # labels that overlap the shapes in part
        shifted = replace(shapes, means=shapes.means + 0.6)
        labels = torch.stack([rasterise_dense(shifted[m], GRID) > 0.3 for m in range(6)])
    labels[:, 0, 0, 0], labels[3] = True, False  # a voxel far from each, and one absence
    runs = [mask.flatten().nonzero()[:, 0] for mask in labels]
    criterion = LighTROccCriterion(GRID, None, occupancy_stride=stride)
    actual = criterion.compute_occupancy_loss(
        shapes, Masks.from_voxel_lists([runs[0:2], runs[2:4], runs[4:6]], 2)
    )

    expected = 0
    for indices in ([0, 1], [2], [4, 5]):
        p = torch.stack([rasterise_dense(shapes[m], GRID, stride) for m in indices])
        p, label = p * (p >= 1e-3), F.max_pool3d(labels[indices].float(), stride).bool()
        positives = -0.25 * (1 - p[label]) ** 2 * p[label].clamp(min=1e-3).log()
        negatives = -0.75 * p[~label] ** 2 * (1 - p[~label]).clamp(min=1e-3).log()
        hits, false, missed = p[label].sum(), p[~label].sum(), (1 - p[label]).sum()
        tversky = 1 - hits / (hits + 0.7 * false + 0.3 * missed)
        expected = expected + (0.1 * (positives.mean() + negatives.mean()) / 2 + 0.5 * tversky) / 3
    torch.testing.assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(loss, [shapes.means, shapes.scales]) for loss in (actual, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


def make_votes(cameras, point):
    """Return votes that are all for `point`. Only the token that it projects to is confident."""
    shape, (pixel, depth) = (1, 3, 2, 4, 8), cameras[0, 0, 0].project(torch.tensor(point))
    logits = torch.full(shape, -20.0)
    logits[:, :, 0, 1, 5] = 20
    return Votes(
        logits, pixel.expand(*shape, 2), depth.expand(shape), torch.tensor(point).expand(*shape, 3)
    )


def test_true_votes_cost_nothing():
    cameras, centres = make_two_cameras()[None], [np.array([[AHEAD] * 7], np.float32)]
    votes = make_votes(cameras, AHEAD)
    assert sum(compute_vote_losses(votes, cameras, centres).values()) == pytest.approx(0, abs=1e-5)
    wrong = replace(
        votes, logits=votes.logits.roll(1, -1), depths=2 * votes.depths, pixels=votes.pixels + 4
    )
    assert all(loss > 0.1 for loss in compute_vote_losses(wrong, cameras, centres).values())


def test_close_votes_seed_one_query():
    points = torch.tensor([[0.0, 0, 0], [0.5, 0, 0], [9, 0, 0], [20, 0, 0]]).view(1, 1, 1, 1, 4, 3)
    votes = Votes(torch.tensor([2.0, 3, 1, -5]).view(1, 1, 1, 1, 4), None, None, points)
    assert choose_seeds(votes, 3).tolist() == [[1, 2, 3]]
