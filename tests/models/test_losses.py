import math

import numpy as np
import pytest
import torch

from occ4d.geometry.poses import compute_future_steps
from occ4d.models.losses import OccupancyLoss, TrajectoryLoss, compute_lovasz_softmax
from occ4d.structures import Layout
from tests.support.small import LAYOUT, build_pose


def test_lovasz_of_hard_predictions_is_one_minus_miou_over_present_classes():
    labels, predicted = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 2])
    loss = compute_lovasz_softmax(torch.eye(3)[predicted], labels)
    assert loss.item() == pytest.approx(1 - (2 / 3 + 1 / 3) / 2)


def test_lovasz_by_hand():
    # Both classes have errors 0.6 (voxel 1) and 0.2 (voxel 0). For class 0 the Jaccard loss goes
    # 1/2, then 1; for class 1 it is 1 at once.
    loss = compute_lovasz_softmax(torch.tensor([[0.8, 0.2], [0.6, 0.4]]), torch.tensor([0, 1]))
    assert loss.item() == pytest.approx((0.6 / 2 + 0.2 / 2 + 0.6) / 2)


def test_cross_entropy_is_a_class_weighted_mean():
    layout = Layout.from_config(LAYOUT | dict(num_classes=2))
    loss = OccupancyLoss(layout, class_weights=[3, 1], entropy_weight=2)
    features = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log()
    entropy = loss(features, torch.eye(2), torch.tensor([0, 1], dtype=torch.uint8))["loss_ce"]
    assert entropy.item() == pytest.approx(-2 * (3 * math.log(0.8) + math.log(0.4)) / 4)


def test_trajectory_loss_by_hand():
    truth = torch.tensor(
        np.stack([build_pose(x=2 * k) for k in range(1, 6)] + [build_pose(x=12, yaw=60)])
    )
    steps = torch.tensor([3.0, 0, 0, -1, 0, 0, 0]).expand(1, 6, 7)  # 1 m too far at every step
    losses = TrajectoryLoss()(steps, compute_future_steps(truth.float()[None]))
    weighted = 1 + 0.85 * 4 + 0.7 * 9 + 0.55 * 16 + 0.4 * 25 + 0.25 * 36
    assert losses["loss_translation"].item() == pytest.approx(0.01 * weighted / 6)
    assert losses["loss_rotation"].item() == pytest.approx((1 - math.cos(math.pi / 6)) / 6)
