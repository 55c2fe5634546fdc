"""The tracker of `TrackedLighTROcc`, and the scores of moving objects."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from occ4d.instances import Instances, Masks
from occ4d_lightrocc.motion_metric import InstanceMotionMetric
from occ4d_lightrocc.seeding import Votes, compute_attention_prior
from occ4d_lightrocc.tracking import (
    Tracks,
    VoteTracker,
    compute_evidence,
    compute_tracking_loss,
    propose_velocities,
)
from tests.projects.test_lightrocc import compute_queries
from tests.projects.test_lightrocc_release import set_constant_output
from tests.support.small_cameras import build_batch, build_model_and_windows, compute_losses

# (1, H, K, 2): a vehicle that moves 4 m along y in each frame, and one parked beside its path.
POSITIONS = torch.tensor([[[[0.0, y], [3, 20]] for y in (12, 16, 20)]])


def test_proposals_by_hand():
    logits = torch.full((1, 3, 2), 9.0)
    velocities = propose_velocities(POSITIONS, logits, 16)[0, 0]
    assert velocities.tolist() == [[0, 0], [-1.5, 0], [-3, 0], [0, 4], [0, 4]]
    logits[..., 1] = -9
    assert propose_velocities(POSITIONS, logits, 2)[0, 0].tolist() == [[0, 0], [0, 4]]


def test_evidence_by_hand():
    """The first seed's ray is the y axis, and its errors are 1.5 m along it and 1 m across."""
    velocities = torch.tensor([[0.0, 0], [0, 4], [-3, 0]]).expand(1, 2, 3, 2)
    evidence = compute_evidence(POSITIONS, torch.zeros(1, 3, 2), velocities)[0, 0, 1:]
    densities = [0.5 + 0.5 * (1 + (along / 1.5) ** 2 + 3**2) ** -3 for along in (8, 4)]
    assert evidence[0, :, 0].tolist() == approx(np.log(densities) / 3, abs=1e-6)
    assert evidence[0, :, 1:].flatten().tolist() == approx([0.5, 0, 0, 0] * 2, abs=3e-3)
    # The other hypothesis meets the parked vehicle, and a frame earlier passes it by 3 m.
    assert evidence[1, 1, 1:].tolist() == approx([0.5, 3 * 0.5, 0, 0], abs=3e-3)
    assert evidence[1, 0, 3:].tolist() == approx([0, 3 / 3], abs=0.01)


def test_the_tracking_loss_by_hand():
    """The seeds are near a moving object, near one without a past, and far from both."""
    tracks = Tracks(
        positions=torch.tensor([[[0.0, 21], [10, 0], [0, 24]]]),
        confidences=torch.ones(1, 3),
        velocities=torch.tensor([[0.0, 0], [0, 2.1]]).expand(1, 3, 2, 2),
        logits=torch.tensor([0.25, 0.75]).log().expand(1, 3, 2),
    )
    absent = [np.nan] * 3
    centres = np.float32(
        [[absent, [0, 18.6, 0], [0, 20, 0], [9, 9, 0]], [absent, absent, [10, 0, 0], [9, 9, 0]]]
    )
    expected = -math.log(0.25 * (1 + 2**2) ** -3 + 0.75 * (1 + 1**2) ** -3)
    assert compute_tracking_loss(tracks, [centres], 3).item() == approx(expected, abs=1e-4)
    assert compute_tracking_loss(tracks, [centres[:0]], 3) == 0


def sample_streets(count):
    """Return (count, 3, 4, 2) true paths, in which a vehicle overtakes three parked ones."""
    start = torch.stack([torch.tensor([0.0, 3, 3, 3]), torch.tensor([20.0, 13, 19, 25])], -1)
    velocities = torch.zeros(count, 1, 4, 2)
    velocities[:, 0, 0, 1] = (2 + 3 * torch.rand(count)) * torch.randn(count).sign()
    paths = start + velocities * torch.arange(-2, 1)[:, None, None]
    return paths + 3 * torch.randn(count, 1, 1, 2), velocities[:, 0]


def test_the_tracker_learns_to_separate_moving_from_parked_vehicles():
    torch.manual_seed(0)
    tracker, logits = VoteTracker(history=3), torch.full((4, 3, 4), 2.0)
    optimiser = torch.optim.Adam(tracker.parameters(), 0.02)
    for _ in range(60):
        paths, velocities = sample_streets(4)
        tracks = tracker(paths + 0.1 * torch.randn_like(paths), logits)
        optimiser.zero_grad()
        compute_tracking_loss(tracks, list(paths.transpose(1, 2).numpy()), 3).backward()
        optimiser.step()
    torch.testing.assert_close(tracks.select_velocities(), velocities, atol=0.6, rtol=0)


def test_a_velocity_keeps_the_attention_on_the_moving_vehicle():
    points = torch.nn.functional.pad(POSITIONS, (0, 1)).view(1, 3, 1, 1, 2, 3)
    votes, chosen = Votes(torch.zeros(1, 3, 1, 1, 2), None, None, points), torch.tensor([[0]])
    for velocities, expected in ((None, [1, 1, 0]), (torch.tensor([[[0.0, 4]]]), [0, 0, 0])):
        prior = compute_attention_prior(votes, chosen, velocities)
        assert prior.argmax(-1).flatten().tolist() == expected


def test_the_head_corrects_only_the_velocities_of_moving_queries(camera_world):
    model, windows = build_model_and_windows(camera_world, "lightrocc-tiny")
    queries = compute_queries(model, build_batch(windows, 0))
    assert queries.velocities.shape == (1, 24, 2)
    queries = replace(queries, velocities=torch.tensor([[0.0, 0], [0, 4]]).repeat(1, 12, 1))
    set_constant_output(model.trajectory_head, *[math.atanh(1 / 15), 0] * 4)
    for model.motion, step in {"learned": [1, 4, 0], "constant-velocity": [0, 4, 0]}.items():
        steps = model.predict(queries)["centres"].detach().diff(dim=2)[0, :2]
        np.testing.assert_allclose(steps, [[[0, 0, 0]] * 4, [step] * 4], atol=1e-4)


@pytest.mark.parametrize("history", [1, 2])
def test_short_histories(camera_world, history):
    model, windows = build_model_and_windows(
        camera_world, "lightrocc-tiny", dict(history=history), layout__history=history
    )
    centres = model.test_step(build_batch(windows, 0))[0].pred_instances.centres
    assert np.isfinite(centres).all() and (history > 1 or (centres == centres[:, :1]).all())
    assert sum(compute_losses(model.train(), build_batch(windows, 0)).values()).isfinite()


def build_instances(starts, final_positions, scores=None):
    """Build instances of two frames, whose masks are ten voxels from `starts`; None is absent."""
    masks = [[[] if s is None else range(s, s + 10) for s in track] for track in starts]
    centres = np.zeros((len(starts), 2, 3), np.float32)
    centres[:, 1] = final_positions
    scores = np.float32(scores or [1] * len(starts))
    return Instances(np.arange(len(starts)), scores, centres, Masks.from_voxel_lists(masks, 2))


def test_the_motion_metric_by_hand():
    """Two objects move, of which one is detected twice. One is static, and one leaves the grid."""
    truth = build_instances(
        [(0, 20), (40, 60), (80, 80), (100, None)], [[6, 0, 0], [2, 0, 0], [1, 0, 5], [9, 0, 0]]
    )
    prediction = build_instances(
        [(0, 20), (5, 25), (80, 80), (100, 100)],
        [[6, 0, 0], [3, 4, 0], [0, 0, 0], [0, 0, 0]],
        scores=[0.5, 0.9, 1, 1],
    )
    metric = InstanceMotionMetric()
    metric.process(None, [dict(gt_instances=truth, pred_instances=prediction)])
    assert metric.evaluate(1)["moving/FDE"] == 5
    assert metric.report["instance_motion"] == dict(
        moving=dict(objects=2, recall=50, IoU=approx(100 * 5 / 15), FDE=5),
        static=dict(objects=1, recall=100, IoU=100, FDE=1),
    )
    metric.process(None, [dict(gt_instances=truth, pred_instances=prediction.select(slice(0)))])
    metric.evaluate(1)
    report = json.loads(json.dumps(metric.report, allow_nan=False))["instance_motion"]
    assert report["moving"] == dict(objects=2, recall=0, IoU=None, FDE=None)
