"""Rendered images against manually computed pixels, and the commands that draw them."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from imageio_ffmpeg import read_frames
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import occ4d as api
from occ4d.datasets.labels.colours import get_colour
from occ4d.engine.visualization_hook import VisualizationHook
from occ4d.evaluation.semantic import rays
from occ4d.geometry.cameras import Cameras
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances, Masks
from occ4d.structures import InstanceSample, OccupancySample
from occ4d.visualization.clips import OUTCOMES, PATHS, build_clip
from occ4d.visualization.perspective import PerspectiveView
from occ4d.visualization.queries import draw_queries
from occ4d.visualization.tracing import find_first_hit
from occ4d.visualization.visualizer import draw_forecast
from tests.commands.test_commands import run_occ4d
from tests.datasets.test_recordings import BLACK, EGO_FROM_CAMERA, create_writer
from tests.support.small import build_pose, build_small_model, generate_drive, write_config
from tests.support.small_cameras import build_batch, build_model_and_windows

GRID = dict(shape=(40, 30, 6), voxel_size=1.0, origin=(-20.0, -15.0, -1.0))
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
META = dict(grid=GRID, classes=("a", "b", "free"), palette=(RED, BLUE, WHITE), frame_period=0.5)
PANEL = np.s_[28:, 6:]  # the first on a sheet, under its caption


def make_empty_labels(frames=1):
    return np.full((frames, *GRID["shape"]), 2, np.uint8)


def locate_colour(image, channel):
    """Return the mean column and row of the pixels in which `channel` dominates."""
    others = np.delete(image, channel, -1).max(-1)
    return np.argwhere(image[..., channel] > 2.0 * others + 20).mean(0)[::-1]


def make_instance(cells, grid=GRID):
    flat = np.ravel_multi_index(np.transpose(cells), grid["shape"])
    centres = Grid(**grid).compute_voxel_centres(flat)[None].astype(np.float32)
    return Instances(
        np.array([7]), np.ones(1), centres, Masks.from_voxel_lists([flat[:, None]], len(flat))
    )


def test_rays_meet_the_voxels_that_ray_ious_do():
    labels, grid = generate_drive(1, 0)[0][0], Grid((24, 16, 4), 1.0, (0, 0, 0))
    start = (-3.2, 7.1, 6.3)
    classes, leaving = (
        values[::7] for values in rays.cast_rays(labels, np.array([start]), grid, 17)
    )
    hits = [find_first_hit(labels, 17, start, tuple(ray + 1e-12)) for ray in rays.DIRECTIONS[::7]]
    lengths, _, found = np.transpose(hits)
    assert (found == classes).all() and (found != 17).sum() > 50
    assert (abs((leaving - lengths)[found != 17] - 0.87) < 0.87).all()  # within a diagonal


def test_in_3d_a_voxel_is_where_a_pinhole_puts_it_and_casts_a_shadow():
    (labels,) = make_empty_labels()
    labels[32, 24, 1], labels[8, 5, 1:5] = 0, 1  # ahead and left; a post behind and right
    view = PerspectiveView(Grid(**GRID), 400, azimuth=0, elevation=90, zoom=1)
    image = view.draw(labels, palette := [(0, 255, 0), BLUE, WHITE])  # the ego has red lamps
    # From straight above, the grid's top face fills 97 % of the 250 rows.
    height = 2 + 1.25 * np.linalg.norm([40, 30, 6])
    focal = 0.97 * 250 / 40 * (height - 5)
    expected = (199.5, 124.5) - focal * np.array([9.5, 12.5]) / (height - 0.5)
    np.testing.assert_allclose(locate_colour(image, 1), expected, atol=0.6)
    np.testing.assert_allclose(view.project(np.array([12.5, 9.5, 0.5])), expected)

    def get_brightness(x, y):
        column, row = view.project(np.array([x, y, 0])).round().astype(int)
        return image[row, column].mean()

    # The sun is behind and left.
    assert get_brightness(-10.5, -11.5) < 0.9 * get_brightness(-12.5, -7.5)
    assert get_brightness(1.8, 0) < 100  # the ego's windscreen
    from_left = PerspectiveView(Grid(**GRID), 200, 90, 30, 1).draw(labels, palette)
    # Forward is to the left.
    assert locate_colour(from_left, 1)[0] < 90 and locate_colour(from_left, 2)[0] > 110


def test_an_error_map_tells_four_outcomes_apart():
    truth, forecast = make_empty_labels(), make_empty_labels()
    truth[0, 35, [25, 20, 15, 5], 0], forecast[0, 35, [25, 20, 10], 0] = 0, [0, 1, 0]
    observed = np.ones(truth.shape, bool)
    observed[0, 35, 5] = False
    sample = OccupancySample(pred_future=forecast, gt_future=truth, gt_observed=observed)
    pixels = draw_forecast(sample, META, view="error", size=80)[PANEL]
    found = [tuple(pixels[2 * (39 - 35), 2 * (29 - y)]) for y in (25, 20, 15, 10, 5)]
    assert found == [*OUTCOMES.values(), WHITE]
    with pytest.raises(api.Occ4dError, match="true future"):
        draw_forecast(OccupancySample(pred_future=forecast), META, view="error")


def test_paths_are_in_the_ego_frame_of_the_forecast():
    true = np.stack([build_pose(10, 0, yaw=90), build_pose(10, 8, yaw=90)])
    predicted = np.stack([build_pose(5), build_pose(14)])
    sample = OccupancySample(
        gt_past=make_empty_labels(),
        pred_future=make_empty_labels(2),
        gt_poses=true,
        pred_poses=predicted,
    )
    sample.pred_paths, sample.pred_path_probabilities = np.stack([predicted, true]), [0.99, 0.01]

    def get_endpoints(trajectory):
        frame = build_clip(sample, META | dict(trajectory=trajectory)).rows["forecast"][0]
        return [(path.label, *path.points[-1, :2].round(6)) for path in frame.trajectories]

    assert get_endpoints("true") == [("99%", 0, -4), ("", 8, 0), ("", 0, -4)]
    assert get_endpoints("predicted") == [("99%", 9, 0), ("", 5, 8), ("", 9, 0)]
    present = draw_forecast(sample, META, size=400)[PANEL]
    assert tuple(present[10 * (20 - 12), 150]) == PATHS["predicted path"]
    sample.gt_poses = true[:0]  # a drive's last frame
    assert get_endpoints("predicted") == [("99%", 9, 0), ("", 9, 0)]


@pytest.mark.parametrize("ego_frame", [True, False])
def test_instances_are_upright_and_later_is_paler(ego_frame):
    cells = [(30, 5, 1), (36, 5, 1)] if ego_frame else [(30, 22, 1), (30, 28, 1)]  # ahead, right
    sample = InstanceSample(pred_instances=make_instance(cells))
    meta = dict(META, ego_frame=ego_frame)
    pixels = draw_forecast(sample, meta, size=800)[PANEL]
    now, later, column = (9, 3, 24) if ego_frame else (7, 1, 30)
    assert tuple(pixels[20 * now + 17, 20 * column + 2]) == get_colour(7)
    paler = np.add(0.3 * np.array(get_colour(7)), 0.7 * 255)
    np.testing.assert_allclose(pixels[20 * later + 17, 20 * column + 2], paler, atol=0.51)
    assert pixels[20 * now + 10, 20 * column + 10].sum() < 500  # its path starts on it
    assert draw_forecast(sample, meta, view="3d", size=64).ndim == 3


def test_animations_keep_uneven_times(tmp_path):
    labels = make_empty_labels(3)
    labels[0, :20], labels[1, :20] = 0, 1
    sample = OccupancySample(pred_future=labels, pred_times=torch.tensor([0.2, 0.5, 1.5]))
    meta = dict(META, palette=())  # any classes get colours
    for name in "a.gif", "a.mp4":
        draw_forecast(sample, meta, name, size=40)
    frames = ImageSequence.all_frames(Image.open("a.gif"))
    assert [frame.info["duration"] for frame in frames] == [300, 1000, 1000]
    assert frames[0].convert("RGB").getpixel((0, 0)) == WHITE
    video = read_frames("a.mp4")
    columns, rows = next(video)["size"]
    reds = [
        np.frombuffer(frame_bytes, np.uint8).reshape(rows, columns, 3)[60, 20, 0]
        for frame_bytes in video
    ]
    assert len(reds) == 46 and np.flatnonzero(abs(np.diff(np.int64(reds))) > 50).tolist() == [5, 25]


def test_attention_and_gaussians_are_drawn_at_their_projections():
    lens = torch.tensor([[[100.0, 0, 119.5], [0, 100, 39.5], [0, 0, 1]]])
    cameras = Cameras(
        lens, torch.tensor(EGO_FROM_CAMERA[None]).float(), torch.ones(1) > 0, (80, 240)
    )
    maps = np.zeros((1, 1, 4, 12), np.float32)
    maps[0, 0, 3, 10] = 0.3
    sample = InstanceSample(
        pred_instances=make_instance([(29, 19, 1)] * 2),  # at 9.5, 4.5, 0.5
        pred_attention=dict(images=np.zeros((1, 80, 240, 3), np.uint8), cameras=cameras, maps=maps),
        pred_queries=dict(centres=np.zeros((1, 3))),
        pred_gaussians=dict(
            means=np.array([[[0.5, -0.5, -0.5]]]),
            scales=np.array([[[2, 0.01, 1]]]),
            rotations=build_pose(yaw=90)[None, None, :3, :3],
            opacities=np.ones((1, 1)),
        ),
    )
    page = np.array(draw_queries(sample, dict(META, ego_frame=True, cameras=["nose"])))[:, 12:492]
    attention, shapes = page[28:188], page[222:382]  # at twice the size
    np.testing.assert_allclose(attention[140, 420], get_colour(7), atol=10)
    assert tuple(attention[69, 145]) == get_colour(7) and not attention[100, 300].any()
    drawn = np.argwhere(shapes[2:-2, 2:-2].max(-1) > 100) + 2
    np.testing.assert_allclose([drawn.min(0), drawn.max(0)], [(60, 120), (100, 200)], atol=1.1)


def test_lightrocc_returns_attention_only_if_explain_is_set(camera_world):
    model, windows = build_model_and_windows(camera_world, max_instances=2)
    (plain,) = model.test_step(build_batch(windows, 0))
    model.explain = True
    (explained,) = model.test_step(batch := build_batch(windows, 0))
    assert set(explained.keys()) - set(plain.keys()) == {"pred_attention"}
    assert np.array_equal(explained.pred_instances.masks.voxels, plain.pred_instances.masks.voxels)
    assert np.array_equal(explained.pred_attention["images"], batch["inputs"]["images"][0][-1])
    with torch.no_grad():
        attention = model.compute_queries(model.data_preprocessor(batch)["inputs"]).attention[0]
    np.testing.assert_allclose(
        explained.pred_attention["maps"], attention[explained.pred_instances.ids], rtol=1e-4
    )


def read_pixels(path):
    return np.array(Image.open(path))


def test_show_finds_the_window_that_a_test_drew(root, quick_runner, fails):
    config = write_config(Path("copy.py"), "copy-last")
    config.write_text(f"{config.read_text()}\nvisualizer = None")  # as in an older saved config
    data = "--data-root", root
    run_occ4d("test", config, *data, "--show-dir", "drawn", "--save-predictions", "saved")
    assert sorted(path.name for path in Path("drawn/b").iterdir()) == ["b3.png", "b4.png", "b5.png"]
    above = "--cfg-options", "visualizer.view=bev"
    run_occ4d("show", "saved/b/b4.npz", *data, *above, "--out", "again.png")
    assert np.array_equal(read_pixels("again.png"), read_pixels("drawn/b/b4.png"))

    labels, poses = generate_drive(12, 2)
    api.Inferencer(config).forecast(occupancy=labels[1:5], poses=poses[1:5]).save("api.npz")
    window, errors = ("--scene", "b", "--frame", 4), ("--view", "error", "--out")
    run_occ4d("show", "api.npz", *data, *window, "--config", config, *errors, "api.png")
    run_occ4d("show", "saved/b/b4.npz", *data, *errors, "saved.png")
    assert np.array_equal(read_pixels("api.png"), read_pixels("saved.png"))
    fails("--scene and --frame", "show", "api.npz", *data, "--out", "x.png")
    fails("--data-root", "show", "saved/b/b4.npz", *errors, "x.png")
    fails(r"\.gif", "show", "api.npz", "--out", "x.svg")
    fails("zoom is 0", "show", "api.npz", "--zoom", 0, "--out", "x.png")
    fails("absent.npz is missing", "show", "absent.npz", "--out", "x.png")
    fails("nothing to draw", "show", "--out", "x.png")


def test_show_draws_occupancy_and_instance_recordings(fails):
    box = dict(track=1, label="cart", centre=(8, 3, 1), size=(3, 2, 1), yaw=0)
    for name, grids in ("yard", True), ("rig", False):
        with create_writer(name).scene("b", "val") as scene:
            for frame in range(3):
                labels = np.full((120, 80, 12), 4)
                labels[100 + frame, 60, 0] = 3
                scene.add(build_pose(), None, labels if grids else None, BLACK, [box])
    above = "--view", "bev", "--size", 120, "--out"
    run_occ4d("show", "yard/val/b/labels/000002.npz", *above, "file.png")
    run_occ4d("show", "--data-root", "yard", "--scene", "b", "--frame", 2, *above, "frame.png")
    pixels = read_pixels("file.png")
    assert (
        np.array_equal(pixels, read_pixels("frame.png")) and pixels[119 - 102, 6 + 19].sum() < 700
    )
    run_occ4d("show", "--data-root", "yard", "--scene", "b", *above, "drive.gif")
    assert Image.open("drive.gif").n_frames == 3
    fails("0 to 2", "show", "--data-root", "yard", "--scene", "b", "--frame", 3, *above, "x.png")

    short = "--cfg-options", "model.layout.history=2", "model.layout.future=1"
    run_occ4d("show", "--data-root", "rig", "--scene", "b", *short, *above, "boxes.png")
    assert read_pixels("boxes.png")[PANEL][119 - 68, 79 - 46].sum() < 600  # at x = 7.1, y = 3.6


def test_show_finds_the_parent_directories_of_a_relative_path(monkeypatch):
    with create_writer("yard").scene("b") as scene:
        scene.add(build_pose(), None, np.full((120, 80, 12), 4), BLACK)
    monkeypatch.chdir("yard/train/b/images")
    run_occ4d("show", "../labels/000000.npz", "--view", "bev", "--out", "file.png")


@pytest.mark.parametrize("option", [dict(size=(640, 480)), dict(columns=2.5), dict(zoom="2x")])
def test_an_option_of_another_type_is_named(option):
    with pytest.raises(api.Occ4dError, match=f"visualizer's {next(iter(option))} is"):
        draw_forecast(OccupancySample(pred_future=make_empty_labels(6)), META, **option)


def test_validation_reaches_tensorboard(root, config, quick_runner):
    Path("board.py").write_text(
        f"{config.read_text()}\n"
        "visualizer = dict(size=48, vis_backends=[dict(type='TensorboardVisBackend')])\n"
        "custom_hooks = [dict(type='VisualizationHook', interval=2)]"
    )
    short = "--cfg-options", "train_cfg.max_epochs=1", "param_scheduler=None"
    run_occ4d("train", "board.py", "--data-root", root, "--work-dir", "run", *short)
    events = EventAccumulator(str(next(Path("run").glob("*/vis_data")))).Reload()
    assert sorted(events.Tags()["images"]) == ["b_3", "b_5"]
    assert events.Images("b_3")[0].step == 2


def test_non_zero_ranks_draw_their_windows(monkeypatch):
    monkeypatch.setattr("mmengine.dist.utils.is_main_process", lambda group=None: False)
    runner = SimpleNamespace(
        rank=1,
        iter=9,
        cfg={},
        model=build_small_model("rigid-warp"),
        visualizer=SimpleNamespace(_vis_backends={}),
        val_dataloader=SimpleNamespace(dataset=SimpleNamespace(metainfo=META)),
    )
    sample = OccupancySample(
        metainfo=dict(scene="s", token="t", frame=0), pred_future=make_empty_labels()
    )
    hook = VisualizationHook("drawn")
    hook.before_val(runner)
    hook.after_val_iter(runner, 0, None, [sample])
    assert Path("drawn/iter_9/s/t.png").exists()


@pytest.mark.filterwarnings("error")  # which is how Rerun reports data that it drops
def test_a_rerun_recording_has_each_class_on_the_timeline():
    chunks = pytest.importorskip("rerun.chunk")
    labels = make_empty_labels(2)
    labels[0, 30, 5, 1] = labels[1, 31, 5, 1] = 1
    draw_forecast(
        OccupancySample(pred_future=labels, gt_future=make_empty_labels(2)), META, "a.rrd"
    )
    stream = chunks.RrdReader("a.rrd").stream()
    batches = [c.to_record_batch() for c in stream if c.entity_path == "/forecast/voxels/b"]
    rows = [row for batch in batches for row in batch.to_pylist()]
    assert {row["time"].total_seconds(): row["Boxes3D:centers"] for row in rows} == {
        0.5: [[10.5, -9.5, 0.5]],
        1.0: [[11.5, -9.5, 0.5]],
    }
    assert [row["Boxes3D:colors"] for row in rows] == [[0x0000FFFF]] * 2


def test_without_rerun_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rerun", None)
    with pytest.raises(api.Occ4dError, match=r"extra `rerun`.*pip install rerun-sdk"):
        draw_forecast(OccupancySample(pred_future=make_empty_labels()), META, "a.rrd")


def test_a_real_frame_is_drawn(samples):
    run_occ4d("show", samples / "occ3d_frames/labels.npz", "--size", 320, "--out", "real.png")
    red, green, blue = read_pixels("real.png")[:200].astype(int).transpose(2, 0, 1)
    assert 0.05 < ((red > green + 100) & (blue > green + 100)).mean() < 0.3  # the road
