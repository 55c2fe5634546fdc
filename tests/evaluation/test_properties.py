"""Properties of the geometry, the rasteriser and the metrics, on seeded random inputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from occ4d.evaluation.counts import count_voxels
from occ4d.evaluation.instance.average_precision import Ranking, compute_weighted_average_precisions
from occ4d.evaluation.instance.scores import build_instance_counts, compute_window_statistics
from occ4d.evaluation.iou import compute_class_iou
from occ4d.evaluation.scene_counts import Window
from occ4d.geometry import poses
from occ4d.geometry.cameras import Cameras
from occ4d.geometry.grid import Grid
from occ4d.geometry.warp import warp_voxels
from occ4d.instances import Instances, Masks
from occ4d.ops.masks import fill_boxes, voxelise
from occ4d.ops.rasteriser import Gaussians, rasterise


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def generate_grid(rng):
    shape, size = rng.integers(3, 14, 3), rng.uniform(0.1, 1)
    return Grid(shape.tolist(), size, (-shape * size * rng.uniform(0.2, 0.8, 3)).tolist())


def generate_poses(rng, *shape, max_translation=50.0):
    """Generate random poses with SciPy. A third are rotations by 180°, where w = 0."""
    quaternions = rng.normal(size=(int(np.prod(shape)), 4))
    quaternions[::3, 3] = 0
    matrices = np.tile(np.eye(4), (len(quaternions), 1, 1))
    matrices[:, :3, :3] = Rotation.from_quat(quaternions).as_matrix()
    matrices[:, :3, 3] = rng.uniform(-max_translation, max_translation, (len(matrices), 3))
    return torch.from_numpy(matrices.reshape(*shape, 4, 4))


def test_poses_form_a_group_that_acts_on_points(rng):
    (a, b), points = generate_poses(rng, 2, 9), torch.from_numpy(rng.normal(size=(9, 3)))
    torch.testing.assert_close(poses.compose(a, b), a @ b)
    torch.testing.assert_close(poses.invert(a), torch.linalg.inv(a))
    in_turn = poses.transform_points(a, poses.transform_points(b, points))
    torch.testing.assert_close(poses.transform_points(a @ b, points), in_turn)
    for scale in (1, -1, rng.uniform(0.1, 9)):
        quaternions = scale * poses.extract_quaternion(a)
        torch.testing.assert_close(poses.build_pose_matrix(a[:, :3, 3], quaternions), a)


def test_steps_ignore_the_world_frame_and_roll_out_again(rng):
    path, world = generate_poses(rng, 2, 6), generate_poses(rng, 1, max_translation=5e6)
    for world_path in (path, world @ path):
        rolled = poses.accumulate_steps(poses.compute_steps(world_path))
        torch.testing.assert_close(rolled, path[:, :1].inverse() @ path[:, 1:], atol=1e-6, rtol=0)


def test_a_pixel_is_found_again_at_any_depth(rng):
    intrinsics = torch.tensor(
        [[rng.uniform(50, 900), 0, 31], [0, rng.uniform(50, 900), 17], [0, 0, 1]]
    )
    camera = Cameras(intrinsics.double(), generate_poses(rng, 1)[0], torch.tensor(True), (40, 60))
    pixels = torch.from_numpy(rng.uniform(-20, 80, (50, 2)))
    depth = torch.from_numpy(rng.uniform(0.1, 90, 50))
    torch.testing.assert_close(camera.project(camera.unproject(pixels, depth)), (pixels, depth))
    inside = ((pixels >= -0.5) & (pixels < torch.tensor([59.5, 39.5]))).all(-1)
    assert (
        camera.is_visible(pixels, depth).equal(inside)
        and not camera.is_visible(pixels, -depth).any()
    )


def test_a_voxel_contains_its_centre(rng):
    grid, pose = generate_grid(rng), generate_poses(rng, 1, max_translation=5)[0]
    voxels = np.arange(np.prod(grid.shape))
    points = grid.compute_voxel_centres(voxels) + rng.uniform(-0.49, 0.49, 3) * grid.voxel_size
    local_points = poses.transform_points(pose.inverse(), torch.from_numpy(points)).numpy()
    assert (voxelise(grid, local_points, pose.numpy()) == voxels).all()
    assert grid.contains(points).all() and not grid.contains(points + grid.extent).any()


def test_a_warp_by_an_integer_voxel_count_is_a_shift(rng):
    grid, shift, move = generate_grid(rng), rng.integers(-3, 4, 3), torch.eye(4)
    labels = rng.integers(0, 9, grid.shape, dtype=np.uint8)
    move[:3, 3] = torch.from_numpy(shift * grid.voxel_size)
    window = tuple(slice(3 + by, 3 + by + n) for by, n in zip(shift, grid.shape, strict=True))
    expected = np.pad(labels, 3, constant_values=9)[window]
    assert (warp_voxels(torch.from_numpy(labels), move, grid, 9).numpy() == expected).all()


def test_a_box_contains_the_centres_inside_it(rng):
    grid, pose = generate_grid(rng), generate_poses(rng, 1, 1, max_translation=0.3).numpy()
    size = rng.uniform(2, 8, (1, 3)) * grid.voxel_size
    centres = grid.compute_voxel_centres(np.arange(np.prod(grid.shape)))
    inside = (abs((centres - pose[0, 0, :3, 3]) @ pose[0, 0, :3, :3]) < size / 2).all(-1)
    masks = fill_boxes(grid, pose, size, np.ones((1, 1), bool))
    assert masks.voxels.tolist() == np.flatnonzero(inside).tolist()


def generate_mixture(rng, grid, count=5):
    means = grid.compute_voxel_centres(rng.integers(np.prod(grid.shape), size=count))
    scales = rng.uniform(0.3, 2, (count, 3)) * grid.voxel_size
    parts = means, scales, generate_poses(rng, count)[:, :3, :3].numpy(), rng.uniform(0.2, 1, count)
    return Gaussians(*(torch.from_numpy(part[None]).float() for part in parts))


def rasterise_dense(mixture, grid, floor, tuned):
    columns = rasterise(mixture, grid, floor, tuned=tuned)
    dense = np.zeros(np.prod(grid.shape))
    dense[columns.voxels.numpy()] = columns.occupancy.numpy()
    return dense


@pytest.mark.parametrize("tuned", [False, True])
def test_the_rasteriser_is_its_formula_above_any_floor(rng, tuned):
    grid, floor = generate_grid(rng), 10 ** rng.uniform(-3, -0.2)
    mixture, centres = (
        generate_mixture(rng, grid),
        grid.compute_voxel_centres(np.arange(np.prod(grid.shape))),
    )
    free = np.ones(len(centres))
    for mean, scale, axes, opacity in zip(
        *(part[0].numpy() for part in mixture.to_dict().values()), strict=True
    ):
        free *= 1 - opacity * np.exp(-0.5 * (((centres - mean) @ axes / scale) ** 2).sum(-1))
    actual = rasterise_dense(mixture, grid, floor, tuned)
    np.testing.assert_allclose(actual.clip(floor), (1 - free).clip(floor), atol=2e-4)


def test_a_mixture_is_order_and_translation_invariant_and_grows_with_each_component(rng):
    grid, offset = generate_grid(rng), rng.uniform(-9, 9, 3)
    mixture = generate_mixture(rng, grid)

    def compute_occupancy(mixture, grid=grid):
        return rasterise_dense(mixture, grid, 0.01, tuned=True).clip(0.01)

    expected = compute_occupancy(mixture)
    np.testing.assert_allclose(
        compute_occupancy(mixture[:, rng.permutation(5)]), expected, atol=2e-4
    )
    moved = replace(mixture, means=mixture.means + torch.from_numpy(offset).float())
    shifted_grid = replace(grid, origin=(grid.origin + offset).tolist())
    np.testing.assert_allclose(compute_occupancy(moved, shifted_grid), expected, atol=2e-4)
    assert (compute_occupancy(mixture[:, 1:]) <= expected + 2e-4).all() and expected.max() <= 1


def test_iou_is_that_of_sets_however_voxels_are_ordered_or_split(rng):
    classes, shape = rng.integers(2, 20), (2, *rng.integers(3, 12, 3))
    truth, prediction = rng.integers(0, 3 * classes, (2, *shape)).clip(max=classes - 1)
    counts, observed = count_voxels(truth, prediction, classes), rng.random(shape) < 0.5
    pairs = [(truth == label, prediction == label) for label in range(classes - 1)]
    pairs.append((truth < classes - 1, prediction < classes - 1))
    expected = [(a & b).sum() / (a | b).sum() if a.any() else np.nan for a, b in pairs]
    np.testing.assert_allclose(compute_class_iou(counts.sum(0)), expected)
    assert (
        sum(count_voxels(truth, prediction, classes, s) for s in (observed, ~observed)) == counts
    ).all()
    swapped = count_voxels(prediction.swapaxes(1, 3), truth.swapaxes(1, 3), classes)
    assert (swapped[:, [0, 2, 1]] == counts).all()


def test_ap_depends_only_on_rank_and_a_last_false_positive_costs_nothing(rng):
    scores, hits = rng.integers(1, 9, 30).astype(np.float32) / 9, rng.random((30, 1)) < 0.5
    ap, order = compute_average_precision([Ranking(scores, hits, 30)]), rng.permutation(30)
    assert 0 < ap <= hits.mean()
    halves = [Ranking(scores[part] ** 3, hits[part], 15) for part in np.split(order, 2)]
    last_miss = Ranking(np.zeros(1, np.float32), np.zeros((1, 1), bool), 0)
    assert compute_average_precision([*halves, last_miss]) == pytest.approx(ap)


def test_instance_scores_ignore_order_and_ids(rng):
    def generate_instances(count):
        runs = [[np.flatnonzero(rng.random(60) < 0.3) for _ in range(3)] for _ in range(count)]
        centres = rng.normal(size=(count, 3, 3)).astype(np.float32)
        return Instances(
            np.arange(count),
            rng.random(count, np.float32),
            centres,
            Masks.from_voxel_lists(runs, 3),
        )

    def compute_scores(prediction, truth):
        window = Window("a", 0, "", 0), compute_window_statistics(prediction, truth, (5, 4, 3))
        return build_instance_counts([window], ["1s", "2s"], ["all"])[0].compute_total_scores()

    prediction, truth = generate_instances(6), generate_instances(4)
    shuffled = replace(prediction.select(rng.permutation(6)), ids=rng.permutation(99)[:6])
    for key in ("IoU", "AP"):
        assert compute_scores(shuffled, truth)[key] == pytest.approx(
            compute_scores(prediction, truth)[key]
        )
        assert set(compute_scores(truth, truth)[key].values()) == {100}


def compute_average_precision(rankings):
    return compute_weighted_average_precisions(rankings, np.ones((1, len(rankings))))[0]
