"""GAST-VP's geometry against manually computed scenes, and its kernel against the reference."""

import numpy as np
import pytest
import torch

import occ4d as api
from occ4d.apis.loading import build_model
from occ4d.commands.train import train
from occ4d.configuration.resolver import resolve_config
from occ4d.datasets.transforms.augmentations import RandomFrameRate, RandomHorizons, RandomTurn
from occ4d.evaluation.semantic.calibration import compute_calibration, count_probabilities
from occ4d.geometry.warp import warp_voxels
from occ4d.ops.splatting import Points, splat
from occ4d.structures import Layout
from occ4d_gastvp.prior import VoxelPrior
from tests.commands.test_commands import read, run_occ4d
from tests.support.small import (
    FREE,
    GRID,
    LAYOUT,
    build_batch,
    build_pose,
    build_small_model,
    generate_drive,
    get_small_model_overrides,
    write_config,
)

CAR, PEDESTRIAN, ROAD = 4, 7, 11
TIMES = torch.arange(-3, 7) / 2
WIDE = dict(LAYOUT, grid=dict(shape=(64, 24, 4), voxel_size=0.5, origin=(-16, -6, -1)))


def perturb_weights(model):
    """Add noise to the weights. The last layers start at zero, which would mask earlier layers."""
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("tuned", [False, True])
def test_splatting_by_hand(tuned):
    positions = torch.tensor([[1.25, 2, 0], [1, 2, 0], [-0.5, 0, 2], [9, 9, 9]])
    points = Points(
        positions,
        torch.tensor([3, 1, 0, 0]),
        torch.tensor([0, 1, 1, 0]),
        torch.tensor([2.0, 1, 1, 1]),
    )
    found = splat(points, (4, 5, 3), classes=4, channels=2, pooled=1, tuned=tuned)
    rows = {
        (*voxel, label): rest
        for voxel, label, *rest in zip(*(f.tolist() for f in found), strict=True)
    }
    assert rows == {
        (1, 2, 0, 3): [[1.5, 0], [0, 1], [0, 0.5, 0, 0, 0, 0]],
        (2, 2, 0, 3): [[0.5, 0], [0, 0], [1.5, 0, 0, 0, 0, 0]],
        (1, 2, 0, 1): [[0, 1], [1.5, 0], [0] * 6],
        (0, 0, 2, 0): [[0, 0.5], [0, 0], [0] * 6],
    }


@pytest.mark.parametrize("count", [0, 200, 20_000])
def test_the_splatting_kernel_matches_its_reference(count):
    positions = torch.rand(count, 3) * torch.tensor([21, 13, 9]) - 2
    points = Points(
        positions, torch.randint(5, (count,)), torch.randint(3, (count,)), torch.rand(count)
    )
    both = [splat(points, (17, 9, 5), 5, 3, 2, tuned) for tuned in (False, True)]
    orders = [
        (result.voxels @ torch.tensor([1000, 100, 10]) + result.classes).argsort()
        for result in both
    ]
    torch.testing.assert_close(
        *([f[order] for f in result] for result, order in zip(both, orders, strict=True))
    )


def test_the_kernel_grows_its_buffer_for_points_with_distinct_pairs():
    points = Points(torch.full((5, 3), 1.5), torch.arange(5), torch.zeros(5).long(), torch.ones(5))
    found = splat(points, (16, 4, 4), classes=5, channels=1, pooled=1, tuned=True)
    assert found.sums.tolist() == [[1 / 8]] * 40 and found.other_sums.tolist() == [[4 / 8]] * 40


def test_each_frames_voxels_are_transformed_to_the_future_ego_frame():
    """The ego drives 1 m per frame past a post at (2.25, 1.25), absent in the present frame."""
    labels = torch.full((4, *GRID["shape"]), FREE)
    labels[[0, 1, 2], [20, 18, 16], 10, 2] = PEDESTRIAN
    past = torch.tensor(np.stack([build_pose(x=x) for x in range(-3, 1)])).float()
    prior = VoxelPrior(labels, past, Layout.from_config(LAYOUT), torch.zeros(18, dtype=torch.bool))
    evidence = prior.gather(torch.tensor(build_pose(x=1, yaw=90)).float(), [], [], tuned=False)
    assert evidence.voxels.tolist() == [[12, 5, 2]]  # 1.25 m ahead, and as far to the right
    assert evidence.sums[0].tolist() == pytest.approx([1, 1, 1] + 7 * [0], abs=1e-5)


@pytest.mark.parametrize("execution", ["plain", "tuned"])
def test_untrained_and_without_objects_it_is_the_rigid_warp(execution):
    empty = np.full((10, *GRID["shape"]), FREE, np.uint8), generate_drive(10, 3)[1]
    batch = build_batch(generate_drive(10, 1), generate_drive(10, 2), empty)
    actual = [
        s.pred_future
        for s in build_small_model("gast-vp", execution=execution, movable=()).test_step(batch)
    ]
    expected = [s.pred_future for s in build_small_model("rigid-warp").test_step(batch)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("trajectory", ["true", "predicted"])
def test_tuned_equals_plain_and_a_horizon_needs_no_other(trajectory):
    model = perturb_weights(
        build_small_model("gast-vp-tiny", trajectory=trajectory, probabilities=True)
    )
    (tuned,), batch = (
        model.test_step(build_batch(generate_drive(10, 1))),
        build_batch(generate_drive(10, 1)),
    )
    model.set_execution("plain")
    kept = [0, 1, 2, 3, 7]
    batch["inputs"] |= {key: [batch["inputs"][key][0][kept]] for key in ("times", "world_from_ego")}
    (plain,) = model.test_step(batch)
    torch.testing.assert_close(
        plain.pred_probabilities[0], tuned.pred_probabilities[3], atol=1e-4, rtol=0
    )
    assert tuned.pred_paths.shape == (6, 6, 4, 4)
    assert tuned.pred_path_probabilities.sum() == pytest.approx(1)


def test_it_learns_to_move_a_car_to_any_time():
    def make_street(speed, lane):
        labels = np.full((10, 64, 24, 4), FREE, np.uint8)
        labels[..., 0] = ROAD
        for time in range(10):
            x = 28 + speed * (time - 3)
            labels[time, x : x + 7, lane : lane + 3, 1:3] = CAR
        return labels, np.stack([build_pose()] * 10)

    model = build_small_model("gast-vp-tiny", layout=WIDE, encoder=None, context=None).train()
    optimiser, rng = torch.optim.Adam(model.parameters(), 0.02), np.random.default_rng(0)
    for _ in range(40):
        inputs = model.data_preprocessor(
            build_batch(make_street(rng.integers(-3, 4), rng.integers(20))), True
        )
        sum(model(**inputs, mode="loss").values()).backward()
        optimiser.step()
        optimiser.zero_grad()
    labels, poses = make_street(4, 9)
    batch = build_batch((labels, poses))
    batch["inputs"]["times"] = [torch.cat([TIMES[:4], torch.tensor([0.25, 0.5, 1, 1.25, 2, 3])])]
    for frame, shift in zip(
        model.eval().test_step(batch)[0].pred_future, [2, 4, 8, 10, 16, 24], strict=True
    ):
        assert (frame == CAR).nonzero()[:, 0].float().mean() == pytest.approx(31 + shift, abs=1.5)


def test_a_window_without_objects_trains_every_weight():
    labels, poses = generate_drive(10, 1)
    model = build_small_model("gast-vp-tiny").train()
    batch = build_batch((np.where(labels == FREE, FREE, ROAD).astype(np.uint8), poses))
    sum(model(**model.data_preprocessor(batch, True), mode="loss").values()).backward()
    assert all(
        weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters()
    )


def test_its_size():
    model = build_model(resolve_config("gast-vp"))
    assert sum(weight.numel() for weight in model.parameters()) <= 3.4e6


def test_what_if_and_a_stream_at_any_horizon(root):
    path = write_config(root / "vp.py", "gast-vp-tiny")
    train(
        resolve_config(
            path,
            get_small_model_overrides(resolve_config(path)) | {"train_cfg.max_iters": 2},
            root,
            work_dir=".",
        )
    )
    model, (labels, poses) = api.Inferencer("iter_2.pth"), generate_drive(6, 1)
    paths = [[(1, 0, 0), (8, 1, 0.2)], [(0, 0, 0)] * 2]
    window = dict(occupancy=labels[:4], poses=poses[:4], horizons=[0.1, 8])
    first, second = model.what_if(paths, **window)
    single = model.forecast(**window, future_poses=poses[3] @ first.poses)
    assert np.array_equal(first.labels, single.labels) and first.times.tolist() == [0.1, 8]
    is_static = (labels[3] > 10) & (second.labels[0] > 10)  # random objects may seem to move
    np.testing.assert_array_equal(second.labels[0][is_static], labels[3][is_static])
    stream = model.stream()
    for frame in 0, 1, 3, 4:
        forecast = stream(time=frame / 2, pose=poses[frame], occupancy=labels[frame])
        assert forecast.labels.shape == (6, *GRID["shape"]) and np.isfinite(forecast.paths).all()


def make_record(seed):
    labels, poses = generate_drive(10, 1)
    square = dict(LAYOUT, grid=dict(shape=(16, 16, 4), voxel_size=0.5, origin=(-4, -4, -1)))
    return dict(
        layout=Layout.from_config(square),
        occupancy=labels[:, :16],
        world_from_ego=poses,
        times=TIMES.numpy().clip(max=2),
        label_paths=list(range(10)),
        commands=np.arange(6),
        rng=np.random.default_rng(seed),
    )


@pytest.mark.parametrize("seed", range(4))
def test_turning_a_window_commutes_with_warping_it(seed):
    def warp_record(record):
        poses, labels = (
            torch.from_numpy(record["world_from_ego"]),
            torch.from_numpy(record["occupancy"]),
        )
        return warp_voxels(
            labels[3], (poses[3].inverse() @ poses[6]).float(), record["layout"].grid, FREE
        )

    before, after = make_record(seed), RandomTurn(1)(make_record(seed))
    (quarters,) = (
        n
        for n in (1, 2, 3)
        if np.array_equal(np.rot90(before["occupancy"], n, (1, 2)), after["occupancy"])
    )
    np.testing.assert_array_equal(np.rot90(warp_record(before), quarters), warp_record(after))


def test_horizons_and_rates_keep_frames_and_times_together():
    for seed in range(20):
        record = RandomFrameRate((0.2, 0.2), 1)(RandomHorizons(2)(make_record(seed)))
        frames = record["label_paths"]
        assert frames[:4] == [0, 1, 2, 3] and 4 <= frames[4] < frames[5] <= 7  # 8 and 9 are padding
        np.testing.assert_allclose(record["times"], 0.2 * TIMES[frames], atol=1e-6)
        np.testing.assert_array_equal(record["world_from_ego"], generate_drive(10, 1)[1][frames])


def test_calibration_by_hand():
    probabilities = np.repeat([0.0, 0.3, 0.9], [1000, 10, 10])
    occupied = np.repeat([0, 1, 0, 1, 0], [1000, 3, 7, 5, 5]) > 0
    brier = (3 * 0.49 + 7 * 0.09 + 5 * 0.01 + 5 * 0.81) / 8
    assert compute_calibration(count_probabilities(probabilities, occupied)) == pytest.approx(
        dict(ECE=20, Brier=100 * brier)
    )


def test_a_sweep_of_pose_noise(root):
    config = write_config(root / "warp.py", "rigid-warp")
    run_occ4d("test", config, "--data-root", root, "--out", "clean.json")
    run_occ4d("test", config, "--data-root", root, "--out", "r.json", "--pose-noise", 0, 0.5)
    assert (
        read("r-0.json")["scores"] == read("clean.json")["scores"] != read("r-0.5.json")["scores"]
    )
    run_occ4d("leaderboard", "r-0.json", "r-0.5.json", "--out", "board.md")
    assert "pose noise 0.5" in (root.parent / "board.md").read_text()

    preprocessor = build_small_model("rigid-warp", pose_noise=0.5).data_preprocessor
    errors = preprocessor.sample_pose_errors(torch.rand(500, 3, 4, 4).double(), present=1)
    assert torch.equal(errors[:, 1], torch.eye(4).double().expand(500, 4, 4))
    assert errors[:, 2, :2, 3].std() == pytest.approx(0.5, rel=0.1)
    assert errors[:, 0, 1, 0].asin().rad2deg().std() == pytest.approx(0.5, rel=0.1)


def test_a_pole_keeps_its_probability_when_the_path_is_predicted():
    labels = np.full((10, *WIDE["grid"]["shape"]), FREE, np.uint8)
    poses = np.stack([build_pose(x=step * WIDE["grid"]["voxel_size"]) for step in range(10)])
    for step in range(10):
        labels[step, 40 - step, 12] = 15
    model = build_small_model(
        "gast-vp-tiny", layout=WIDE, trajectory="predicted", probabilities=True
    )
    torch.nn.init.normal_(model.ego_modes.to_corrections[-1].weight, std=1.0)
    (sample,) = model.test_step(build_batch((labels, poses)))
    assert sample.pred_paths[:, -1, :2, 3].std(0).max() > 1  # the candidates diverge
    grid = model.layout.grid
    position = grid.compute_voxel_centres(np.flatnonzero(labels[3] == 15))[1]
    for probabilities, frame_pose in zip(sample.pred_probabilities, sample.pred_poses, strict=True):
        assert probabilities.max().item() == pytest.approx(1 / (1 + np.exp(-2)), abs=1e-3)
        found = grid.compute_voxel_centres(np.flatnonzero(probabilities > 0.5)).mean(0)
        assert (frame_pose.numpy() @ [*found, 1])[:2] == pytest.approx(position[:2], abs=0.4)


def test_saved_forecasts_keep_their_probabilities_and_candidate_paths(root):
    path = write_config(root / "vp.py", "gast-vp-tiny")
    options = get_small_model_overrides(resolve_config(path)) | {"train_cfg.max_iters": 2}
    train(resolve_config(path, options, root, work_dir="."))
    arguments = "--data-root", root, "--calibration", "--save-predictions", "saved"
    run_occ4d("test", path, "iter_2.pth", *arguments, "--out", "live.json")
    run_occ4d("score", "saved", "--data-root", root, "--out", "rescored.json")
    assert read("rescored.json") == read("live.json")
    assert "calibration" in read("live.json")["scores"]["strict"]
    saved = np.load("saved/b/b3.npz")
    assert saved["paths"].shape == (6, 6, 4, 4)
    assert saved["path_probabilities"].sum() == pytest.approx(1)
