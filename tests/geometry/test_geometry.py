import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from occ4d.geometry import poses
from occ4d.geometry.grid import Grid
from occ4d.geometry.warp import scatter_mean, warp_voxels
from occ4d_gast.generation import GeometricWarp
from tests.support.small import FREE, GRID, build_pose, generate_drive

# Cell centres are x = -2.5 … 2.5 and y = -1.5 … 1.5.
METRE_GRID = Grid((6, 4, 2), 1.0, (-3.0, -2.0, 0.0))
# A post stands at (1.5, 0.5), cell [4, 2]. Each case: the ego's move, and the post's new cell.
MOVES = {
    "forward 2 m": (build_pose(x=2), (2, 2)),
    "left 1 m": (build_pose(y=1), (4, 1)),
    "left turn puts it on the right": (build_pose(yaw=90), (3, 0)),
    "right turn puts it on the left": (build_pose(yaw=-90), (2, 3)),
    "forward, then a left turn": (build_pose(x=1, yaw=90), (3, 1)),
    "about turn": (build_pose(yaw=180), (1, 1)),
}


def test_quaternions_agree_with_scipy():
    half_turns = Rotation.from_rotvec(np.pi * np.eye(3))
    rotations = Rotation.concatenate([Rotation.random(50, random_state=0), half_turns])
    quaternions = torch.tensor(np.roll(rotations.as_quat(), 1, axis=1))
    matrices = poses.build_pose_matrix(torch.ones(53, 3).double(), -3 * quaternions)
    np.testing.assert_allclose(matrices[:, :3, :3], rotations.as_matrix(), atol=1e-12)
    recovered = poses.extract_quaternion(matrices)
    np.testing.assert_allclose((recovered * quaternions).sum(1).abs(), 1)
    assert (recovered[:, 0] >= 0).all()
    np.testing.assert_allclose(poses.invert(matrices), np.linalg.inv(matrices), atol=1e-12)


def test_steps_are_in_the_frame_that_they_leave():
    square = torch.tensor(
        np.stack([build_pose(2, 0, yaw=90), build_pose(2, 2, yaw=180), build_pose(0, 2, yaw=270)])
    )
    steps = poses.compute_future_steps(square[None])
    np.testing.assert_allclose(steps[0], [[2, 0, 0, 0.5**0.5, 0, 0, 0.5**0.5]] * 3, atol=1e-12)


def test_roll_out_undoes_steps_with_pitch_and_roll():
    path = torch.tensor(generate_drive(7, 0)[1])[None]
    torch.testing.assert_close(poses.accumulate_steps(poses.compute_future_steps(path)), path)


def test_geometry_ignores_autocast():
    path = torch.tensor(generate_drive(7, 0)[1]).float()[None]
    centres = METRE_GRID.compute_cell_centres(6, 4)

    def compute():
        return poses.transform_map(poses.accumulate_steps(poses.compute_steps(path)), centres)

    with torch.autocast("cpu", torch.bfloat16):
        reduced = compute()
    assert torch.equal(reduced, compute())


@pytest.mark.parametrize("move", MOVES)
def test_voxel_warp_on_hand_worked_turns(move):
    present_from_future, cell = MOVES[move]
    labels = torch.full(METRE_GRID.shape, FREE, dtype=torch.uint8)
    labels[4, 2, 1] = 7
    warped = warp_voxels(labels, torch.tensor(present_from_future).float(), METRE_GRID, FREE)
    assert (warped != FREE).nonzero().tolist() == [[*cell, 1]]


def test_voxel_warp_equals_a_loop_under_a_full_3d_pose():
    labels, move = generate_drive(1, 0)[0][0], build_pose(1.3, -0.4, 0.21, yaw=25, pitch=6, roll=-4)
    expected = np.full_like(labels, FREE)
    for index in np.ndindex(labels.shape):
        centre = GRID["origin"] + (np.array(index) + 0.5) * 0.5
        source = np.floor(((move @ [*centre, 1])[:3] - GRID["origin"]) / 0.5).astype(int)
        if (source >= 0).all() and (source < labels.shape).all():
            expected[index] = labels[tuple(source)]
    warped = warp_voxels(torch.tensor(labels), torch.tensor(move).float(), Grid(**GRID), FREE)
    np.testing.assert_array_equal(warped, expected)


def warp_latent(latent, move, tuned, **settings):
    warp = GeometricWarp(**settings)
    warp.tuned = tuned
    cells = poses.transform_map(torch.tensor(move).float(), METRE_GRID.compute_cell_centres(6, 4))
    return warp(latent[None, None], METRE_GRID.to_unit(cells)[None, None])[0, 0, 0]


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("sampling", ["bilinear", "nearest"])
@pytest.mark.parametrize("move", MOVES)
def test_latent_warp_on_hand_worked_turns(move, sampling, tuned):
    latent, expected = torch.zeros(2, 6, 4)
    latent[4, 2] = expected[MOVES[move][1]] = 1
    warped = warp_latent(latent, MOVES[move][0], tuned, sampling=sampling)
    torch.testing.assert_close(warped, expected)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    ("sampling", "padding", "expected"),
    [
        ("bilinear", "zeros", [2.25, 3.25, 4.25, 5.25, 4.5, 0]),
        ("bilinear", "border", [2.25, 3.25, 4.25, 5.25, 6, 6]),
        ("nearest", "zeros", [2, 3, 4, 5, 6, 0]),
        ("nearest", "border", [2, 3, 4, 5, 6, 6]),
    ],
)
def test_latent_warp_between_cells_and_past_the_edge(sampling, padding, expected, tuned):
    ramp = torch.arange(1.0, 7)[:, None].expand(6, 4)
    warped = warp_latent(ramp, build_pose(x=1.25), tuned, sampling=sampling, padding=padding)
    torch.testing.assert_close(warped, torch.tensor(expected).float()[:, None].expand(6, 4))


def test_scatter_averages_within_a_cell_and_a_sample():
    features = torch.tensor([[[1.0], [3.0], [5.0]], [[10.0], [20.0], [30.0]]])
    positions = torch.tensor([[[0.1, 0.1], [0.4, 0.3], [1, 1]], [[0.1, 0.5], [0.9, 0], [0.6, 0.2]]])
    expected = [[[2, 0, 0], [0, 0, 5]], [[0, 10, 0], [25, 0, 0]]]
    assert scatter_mean(features, positions, (2, 3))[:, 0].tolist() == expected
