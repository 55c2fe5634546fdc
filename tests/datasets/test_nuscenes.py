import json
import multiprocessing
import os
import pickle
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from nuscenes.nuscenes import NuScenes
from nuscenes.utils.geometry_utils import points_in_box, view_points
from PIL import Image

from occ4d.datasets.camera_dataset import NuScenesCameraDataset
from occ4d.datasets.labels import observed
from occ4d.datasets.labels.tracks import CLASS_OF_CATEGORY, read_tracks
from occ4d.datasets.readers import nuscenes_index
from occ4d.datasets.readers.nuscenes import CAMERAS, read_split
from occ4d.datasets.readers.nuscenes_index import open_index
from occ4d.datasets.transforms.cameras import LoadImages, LoadInstances, PackCameraInputs
from occ4d.errors import Occ4dError
from occ4d.models.data_preprocessor import CameraPreprocessor
from tests.support.small_nuscenes import (
    INTRINSICS,
    RELEASE,
    build_parked_object,
    get_window_arguments,
    open_root,
    write_root,
)

PAIR = ("CAM_FRONT", "CAM_BACK")
IMAGE = "samples/CAM_BACK/a1.jpg"
SWEEP = "samples/LIDAR_TOP/a5.bin"
VOXELS = "nuScenes-Occupancy/scene_a/occupancy/LIDAR_TOP-a5.npy"


@pytest.fixture(scope="module")
def devkit(samples):
    return NuScenes("v1.0-mini", str(samples / "nuscenes"), verbose=False)


@pytest.fixture(scope="module")
def real(samples):
    steps = [LoadImages((1600, 896)), PackCameraInputs()]
    return NuScenesCameraDataset(samples / "nuscenes", split="mini_val", pipeline=steps)


@pytest.fixture(scope="module")
def complete_root(tmp_path_factory):
    files = dict(points=[[2, 0, 0]] * 7, voxels=[[[25, 256, 266, 4]]] * 7, cameras=PAIR)
    return write_root(
        tmp_path_factory.mktemp("complete"), [build_parked_object(2)], scenes="ab", **files
    )


@pytest.fixture
def root(complete_root, tmp_path):
    return shutil.copytree(complete_root, tmp_path / "root")


def get_views(dataset, index=0):
    return CameraPreprocessor()(pseudo_collate([dataset[index]]))["inputs"]


def load_dataset(root, source="boxes", cameras=PAIR, **options):
    steps = [LoadImages((64, 32)), LoadInstances(), PackCameraInputs()]
    return open_root(root, cameras=cameras, pipeline=steps, labels=dict(source=source), **options)


def edit_table(root, table, change):
    path = root / RELEASE / f"{table}.json"
    rows = json.loads(path.read_text())
    change(rows)
    path.write_text(json.dumps(rows))


def assert_rejected(name, action):
    with pytest.raises(Occ4dError, match=re.escape(name)) as caught:
        action()
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 450


@pytest.mark.parametrize("index", [0, 34])
def test_projections_equal_the_devkits(real, devkit, index):
    assert len(real) == 35
    scene, frames, _ = get_window_arguments(real, index)
    cameras, errors = get_views(real, index).cameras, []
    present = devkit.get("sample", scene.tokens[frames.start + 2])["data"]["LIDAR_TOP"]
    for step, token in enumerate(scene.tokens[frames][:3]):
        for number, channel in enumerate(CAMERAS):
            _, boxes, intrinsics = devkit.get_sample_data(
                devkit.get("sample", token)["data"][channel]
            )
            _, in_lidar, _ = devkit.get_sample_data(present, 0, [box.token for box in boxes])
            for camera_box, box in zip(boxes, in_lidar, strict=True):
                camera, corners = cameras[0, step, number], torch.tensor(box.corners().T).float()
                pixels, depth = camera.project(corners)
                expected = view_points(camera_box.corners(), intrinsics, True)[:2].T - (0, 4)
                inside = (abs(expected - (799.5, 447.5)) < (800, 448)).all(1)
                assert camera.is_visible(pixels, depth).tolist() == inside.tolist()
                assert np.allclose(depth, camera_box.corners()[2], atol=1e-3)
                assert torch.allclose(camera.unproject(pixels, depth), corners, atol=1e-3)
                errors += np.linalg.norm(pixels.numpy() - expected, axis=1)[inside].tolist()
    assert len(errors) > 500 and max(errors) < 0.1


def test_poses_and_boxes_match_another_code_base(real, samples):
    infos = pickle.loads((samples / "infos/world-nuscenes_mini_infos_val.pkl").read_bytes())
    infos, scene = {info["token"]: info for info in infos["infos"]}, real.scenes[0]
    errors = dict(lidar=[], camera=[], centre=[], size=[], yaw=[])
    for frame, token in enumerate(scene.tokens):
        info, lidar_from_world = infos[token], np.linalg.inv(scene.world_from_ego[frame])
        errors["lidar"].append(scene.world_from_ego[frame] - info["pose_mat"])
        for channel, camera in info["cams"].items():
            actual = lidar_from_world @ scene.get_sensor_field(channel, "world_from_sensor")[frame]
            reference = np.c_[camera["sensor2lidar_rotation"], camera["sensor2lidar_translation"]]
            errors["camera"].append(actual[:3] - reference)
        tracks = read_tracks(scene, slice(frame, frame + 1), list(CLASS_OF_CATEGORY.values()))
        tracks, boxes = tracks.transform(lidar_from_world), info["gt_boxes"]
        assert (tracks.classes == "car").sum() == (info["gt_names"] == "car").sum()
        for box_pose, size in zip(tracks.poses[:, 0], tracks.sizes, strict=True):
            box = boxes[np.linalg.norm(boxes[:, :3] - box_pose[:3, 3], axis=1).argmin()]
            errors["centre"].append(np.linalg.norm(box[:3] - box_pose[:3, 3]))
            errors["size"].append(box[[4, 3, 5]] - size)
            # Their yaw is pyquaternion's, which turns about z last of all.
            yaw = np.arctan2(-box_pose[0, 1], box_pose[0, 0])
            errors["yaw"].append(np.angle(np.exp(1j * (yaw + box[6] + np.pi / 2))))
    for name, values in errors.items():
        assert np.abs(values).max() < (0.002 if name == "yaw" else 0.01), name


def test_gathered_points_are_the_devkits(real, devkit):
    scene, expected = real.scenes[0], {}
    numbers = {row["token"]: number for number, row in enumerate(devkit.instance)}
    for token in scene.tokens:
        path, boxes, _ = devkit.get_sample_data(devkit.get("sample", token)["data"]["LIDAR_TOP"])
        points = np.fromfile(path, np.float32).reshape(-1, 5)[:, :3].astype(float)
        points = points[points[:, 0].argsort()]
        free = np.ones(len(points), bool)
        for box in boxes:
            x = box.corners()[0]
            near = np.arange(*points[:, 0].searchsorted([x.min(), x.max()]))
            inside = near[points_in_box(box, points[near].T) & free[near]]
            free[inside] = False
            track = numbers[devkit.get("sample_annotation", box.token)["instance_token"]]
            expected.setdefault(track, []).append(
                (points[inside] - box.center) @ box.rotation_matrix
            )

    def to_cells(track, points):
        return {(track, *cell) for cell in (points // observed.MERGE_CELL).tolist()}

    ids, points = observed.gather_points(scene)
    actual = set().union(
        *(to_cells(track, points[ids == track].astype(float)) for track in expected)
    )
    reference = set().union(
        *(to_cells(track, np.vstack(parts)) for track, parts in expected.items())
    )
    assert len(actual ^ reference) < 1e-3 * len(reference)  # rounding, at the cells' borders


@pytest.mark.parametrize(
    ("options", "top"),
    [
        (dict(size=(1600, 896)), 4),
        (dict(size=(704, 256)), 140),
        (dict(size=(480, 96), bottom=0.28), 98),
        (dict(size=(1600, 896), extra_width=(-96, 176)), None),
        (dict(size=(480, 96), bottom=0.28, extra_width=(-16, 32)), None),
        (dict(size=(176, 64), extra_width=(-40, 40)), None),
    ],
)
def test_a_marker_is_projected_as_the_intrinsics_specify(root, options, top):
    mark = np.array([1011.3, 520.6])
    column, row = np.meshgrid(np.arange(1600), np.arange(900))
    blob = 250 * np.exp(-((column - mark[0]) ** 2 + (row - mark[1]) ** 2) / (2 * 18**2))
    Image.fromarray(blob.round().astype(np.uint8)).save(root / IMAGE, quality=98)
    dataset = open_root(root, cameras=["CAM_BACK"])
    ray, focal_lengths = np.linalg.solve(INTRINSICS, [*mark, 1]), set()
    for seed in range(4 if top is None else 1):
        rng = np.random.default_rng(seed)
        record = LoadImages(**options)(dataset.get_data_info(0) | dict(rng=rng))
        image, intrinsics = record["images"][1, 0, ..., 0].astype(float), record["intrinsics"][1, 0]
        assert image.shape[::-1] == options["size"] and (record["intrinsics"] == intrinsics).all()
        found = (np.indices(image.shape) * image).sum((1, 2))[::-1] / image.sum()
        assert abs(found - (intrinsics @ ray)[:2]).max() < 0.06
        focal_lengths.add(intrinsics[0, 0])
    if top is None:
        assert len(focal_lengths) == 4
    else:
        assert np.allclose(
            found, (mark + 0.5) * options["size"][0] / 1600 - (0.5, top + 0.5), 0, 0.06
        )


def test_images_are_rgb_and_padded_with_black(root):
    dataset = open_root(root, cameras=PAIR, pipeline=[LoadImages((64, 48)), PackCameraInputs()])
    images = get_views(dataset).images.numpy()
    assert np.allclose(images[..., 12:, :, :], (200, 100, 30), atol=3)
    assert not images[..., :12, :, :].any()


def test_fewer_and_missing_cameras(root):
    shutil.rmtree(root / "samples/CAM_FRONT")
    assert_rejected("CAM_FRONT/a0.jpg is missing, as are 13 more", lambda: load_dataset(root))
    for cameras in (["CAM_BACK"], "CAM_BACK"):
        assert get_views(load_dataset(root, cameras=cameras)).images.shape == (1, 3, 1, 32, 64, 3)
    dataset = load_dataset(root, missing_cameras="CAM_FRONT")
    views = get_views(dataset)
    assert views.cameras.valid.tolist() == [[[False, True]] * 3]
    assert not views.images[:, :, 0].any() and views.images[:, :, 1].min() > 0
    assert dataset.describe()["missing_cameras"] == ["CAM_FRONT"]
    assert_rejected("missing_cameras", lambda: load_dataset(root, missing_cameras=PAIR))
    assert_rejected("missing_cameras", lambda: load_dataset(root, missing_cameras=["CAM_TOP"]))
    assert_rejected("no camera CAM_TOP", lambda: load_dataset(root, cameras=["CAM_TOP"]))


def test_a_partial_download_of_keyframes_without_lidar_or_maps(root):
    between = dict(token="between", is_key_frame=False, filename="sweeps/absent.jpg")
    edit_table(root, "sample_data", lambda rows: rows.append(rows[0] | between))
    shutil.rmtree(root / "samples/LIDAR_TOP")
    for image in root.glob("samples/*/a*.jpg"):
        image.unlink()
    dataset = load_dataset(root)
    assert dataset[0]["data_samples"].scene == "b"
    assert (dataset.describe()["scenes"], dataset.describe()["scenes_listed"]) == (1, 2)
    assert_rejected("LIDAR_TOP/b0.bin", lambda: load_dataset(root, "lidar"))
    shutil.rmtree(root / "samples")
    assert_rejected("is missing, as are", lambda: load_dataset(root))
    assert len(open_root(root)) == 2  # the box baselines need only the tables


def test_occupancy_is_found_next_to_the_root_or_where_specified(root):
    sibling = (root / "nuScenes-Occupancy").rename(root.parent / "nuScenes-Occupancy")
    assert len(load_dataset(root, "occupancy")[0]["data_samples"].gt_instances.masks.voxels) == 7
    labels = dict(source="occupancy", occupancy_root=str(sibling.rename(root / "elsewhere")))
    assert len(open_root(root, labels=labels)) == 2
    assert_rejected("labels.source=boxes", lambda: load_dataset(root, "occupancy"))


DAMAGE = dict(
    missing=lambda path: path.unlink(),
    empty=lambda path: path.write_bytes(b""),
    cut=lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10]),
    garbled=lambda path: path.write_bytes(path.read_bytes()[:30] + b"(\xff" * 101),
    directory=lambda path: (path.unlink(), path.mkdir()),
)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [IMAGE, SWEEP, VOXELS, f"{RELEASE}/sample_annotation.json"])
def test_a_damaged_file_is_named(root, name, damage):
    DAMAGE[damage](root / name)
    assert_rejected(name, lambda: load_dataset(root, "lidar" if name == SWEEP else "occupancy")[0])


@pytest.mark.parametrize("rows", [np.zeros((4, 4, 4)), np.zeros((2, 5)), [[266, 256, 25, 4]]])
def test_occupancy_in_another_format_is_rejected(root, rows):
    np.save(root / VOXELS, rows)
    assert_rejected(VOXELS, lambda: load_dataset(root, "occupancy")[0])


def test_a_resized_image_is_rejected(root):
    Image.new("RGB", (800, 450)).save(root / IMAGE)
    assert_rejected(f"{IMAGE} is 800 x 450", lambda: load_dataset(root)[0])


@pytest.mark.parametrize(
    ("table", "change", "name"),
    [
        ("sample_annotation", dict(size=[1, 0, 1]), "a-0-0 in sample_annotation.json"),
        ("sample_annotation", dict(rotation=[0, 0, 0, 0]), "a-0-0 in sample_annotation.json"),
        ("sample_annotation", dict(visibility_token="0"), "a-0-0 in sample_annotation.json"),
        ("sample_annotation", dict(instance_token="nobody"), "nobody"),
        ("ego_pose", dict(translation=[np.nan, 0, 0]), "a0 in ego_pose.json"),
        ("calibrated_sensor", dict(camera_intrinsic=[]), "CAM_FRONT in calibrated_sensor.json"),
        ("sample_data", dict(is_key_frame=False), "no CAM_FRONT keyframe for sample a0"),
        ("sample_data", dict(width=0), "CAM_FRONT-a0 in sample_data.json"),
        ("sample_data", dict(width=np.inf), "CAM_FRONT-a0 in sample_data.json"),
        ("sample", dict(timestamp="n/a"), "a0 in sample.json"),
    ],
)
def test_an_invalid_row_is_named(root, table, change, name):
    edit_table(root, table, lambda rows: rows[0].update(change))
    assert_rejected(name, lambda: load_dataset(root)[0])


@pytest.mark.parametrize(
    "options", [dict(size=(0, 32)), dict(size=704), dict(bottom=28), dict(extra_width=(-64, 0))]
)
def test_an_impossible_crop_is_rejected(options):
    assert_rejected("LoadImages", lambda: LoadImages(**dict(size=(64, 32)) | options))


@pytest.fixture
def parses(tmp_path, monkeypatch):
    """Gives the test an empty cache, and counts how often the tables are parsed."""
    monkeypatch.setenv("OCC4D_CACHE", str(tmp_path / "cache"))
    count, parse = SimpleNamespace(value=0), nuscenes_index._parse_tables

    def count_parse(tables):
        count.value += 1
        return parse(tables)

    monkeypatch.setattr(nuscenes_index, "_parse_tables", count_parse)
    return count


def test_the_index_is_reused_until_a_table_changes(root, parses):
    first, second = open_index(root / RELEASE), open_index(root / RELEASE)
    assert parses.value == 1 and first.scenes == second.scenes
    edit_table(root, "sample_annotation", lambda rows: rows[0].update(size=[1.0, 9.0, 1.0]))
    assert open_index(root / RELEASE).boxes["size"][0, 0] == 9
    assert first.boxes["size"][0, 0] == 2  # a run in progress keeps the old index


@pytest.mark.parametrize("name", ["index.json", "frames.npy", "boxes.npy"])
def test_a_damaged_index_is_rebuilt(root, parses, tmp_path, name):
    expected = open_index(root / RELEASE).boxes.copy()
    damages = [DAMAGE[kind] for kind in ("missing", "empty", "cut", "garbled")]
    damages.append(lambda path: path.write_text("{}"))
    for damage in damages:
        damage(next(tmp_path.glob(f"cache/*/{name}")))
        assert (open_index(root / RELEASE).boxes == expected).all()
    assert parses.value == 1 + len(damages)


def open_index_after_barrier(tables, cache_directory, barrier, parse_count):
    parse = nuscenes_index._parse_tables

    def count_parse(tables):
        with parse_count.get_lock():
            parse_count.value += 1
        return parse(tables)

    os.environ["OCC4D_CACHE"], nuscenes_index._parse_tables = str(cache_directory), count_parse
    barrier.wait(120)
    assert len(open_index(tables).boxes) == 14


def test_processes_that_start_together_parse_once(root, tmp_path):
    context = multiprocessing.get_context("forkserver")
    parse_count = context.Value("i")
    arguments = root / RELEASE, tmp_path / "cache", context.Barrier(4), parse_count
    ranks = [context.Process(target=open_index_after_barrier, args=arguments) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(150)
    assert [rank.exitcode for rank in ranks] == [0] * 4 and parse_count.value == 1


def test_a_pickled_scene_maps_the_index_until_the_cache_is_rebuilt(root, parses):
    (scene, _) = read_split(root, None, None, PAIR).scenes
    mapped = pickle.loads(pickle.dumps(scene))
    assert isinstance(mapped.index.boxes.base, np.memmap)
    assert np.shares_memory(mapped.boxes, mapped.index.boxes)
    edit_table(root, "sample_annotation", lambda rows: rows[0].update(size=[1.0, 9.0, 1.0]))
    open_index(root / RELEASE)
    for copy in mapped, pickle.loads(pickle.dumps(scene)):
        assert copy.tokens == scene.tokens and (copy.boxes == scene.boxes).all()


def test_a_cache_that_cannot_be_written_is_explained(root, parses, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full)
    assert_rejected("OCC4D_CACHE", lambda: open_index(root / RELEASE))
    monkeypatch.setenv("OCC4D_CACHE", str(root / IMAGE))
    assert_rejected("OCC4D_CACHE", lambda: open_index(root / RELEASE))
